"""The safetensors files that the library cannot serve.

The library orders metadata differently in each process, and extensions, bases and selections must be equal byte for
byte. It also copies what it reads from memory, and gives no metadata there.
"""

import io
import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8", "U8": "u1"}
_NAMES = {np.dtype(code): name for name, code in _DTYPES.items()}
_MAX_HEADER = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class Extent:
    """A tensor's dtype, shape and byte range, counted from the start of the file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Round to float32 and then to the nearest bf16, ties to even, and return the bits as uint16."""
    import ml_dtypes  # Imported late, since --help and status convert nothing.

    return np.ascontiguousarray(values, np.float32).astype(ml_dtypes.bfloat16).view(np.uint16)


def from_bf16(bits: np.ndarray) -> np.ndarray:
    import ml_dtypes

    return bits.view(ml_dtypes.bfloat16).astype(np.float32)


def dumps(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str], bf16: Collection[str] = ()) -> bytes:
    """Serialize `arrays`, rounding those named in `bf16`. An array of uint16 is taken to hold bf16 bits already."""
    stored = {name: to_bf16(array) if name in bf16 else array for name, array in arrays.items()}
    return b"".join(pieces(stored, metadata))


def pieces(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> Iterator[bytes]:
    """Yield a file's header, and then one tensor at a time."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    order = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # Widest first, so all stay aligned.
    offset = 0
    for name in order:
        span = [offset, offset + arrays[name].nbytes]
        header[name] = {"dtype": _NAMES[arrays[name].dtype], "shape": arrays[name].shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from (arrays[name].tobytes() for name in order)


def read_header(file: BinaryIO, size: int) -> tuple[dict[str, Extent], dict[str, str]]:
    """Return the tensors' extents and the metadata. Raises ValueError, with the reason, for an invalid file."""
    start = 8 + int.from_bytes(file.read(8), "little")
    if start > min(size, _MAX_HEADER):
        raise ValueError("it is not a safetensors file")
    try:
        header = json.loads(file.read(start - 8))
        metadata = dict(header.pop("__metadata__", None) or {})
        extents = {
            name: Extent(entry["dtype"], tuple(entry["shape"]), *(start + at for at in entry["data_offsets"]))
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("it is not a safetensors file") from None
    if any(extent.end > size for extent in extents.values()):
        raise ValueError("it is cut short")
    return extents, metadata


def _view(content: bytes | memoryview, extent: Extent) -> np.ndarray:
    if extent.dtype not in _DTYPES:
        raise ValueError(f"it holds a tensor of the unexpected type {extent.dtype}")
    return np.frombuffer(content, _DTYPES[extent.dtype], math.prod(extent.shape), extent.start).reshape(extent.shape)


def views(content: bytes | memoryview) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return views of the stored arrays, with bf16 as uint16, and the metadata."""
    header = io.BytesIO(content[: 8 + int.from_bytes(content[:8], "little")])
    extents, metadata = read_header(header, len(content))
    return {name: _view(content, extent) for name, extent in extents.items()}, metadata


def loads(content: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return copies of the arrays, with bf16 widened to float32, and the metadata."""
    arrays, metadata = views(content)
    return {name: from_bf16(a) if a.dtype == np.uint16 else a.copy() for name, a in arrays.items()}, metadata
