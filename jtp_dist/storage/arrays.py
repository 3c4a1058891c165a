"""The files of named arrays that a workspace stores. Like a document, each carries a format number and a checksum."""

import hashlib
import mmap
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

from jtp_dist.errors import Damaged
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.documents import refuse_newer

Arrays = dict[str, np.ndarray]


def content_id(content: bytes | memoryview) -> str:
    """The name of a file that is named after its content."""
    return hashlib.sha256(content).hexdigest()[:16]


def dumps(format: int, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] = {}) -> bytes:
    """The checksum covers the arrays. Further `metadata` needs its own, as a document has."""
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}  # The library ignores strides.
    return safetensors.numpy.save(dense, {**metadata, "format": str(format), "checksum": _checksum(dense)})


def write(path: Path, format: int, arrays: Mapping[str, np.ndarray]) -> None:
    files.write_bytes(path, dumps(format, arrays))


def read(path: Path, format: int, mapped: bool = False) -> tuple[Arrays, dict[str, str]]:
    """Return read-only arrays and the metadata, or raise Damaged. The ranks of a node share a `mapped` file."""
    try:
        content = files.retried(partial(_map, path), path) if mapped else files.read_bytes(path)
        arrays, metadata = tensorfile.views(content)
        if "checksum" in metadata:
            refuse_newer(int(metadata["format"]), format, path)  # A later format may have another checksum.
            is_intact = metadata["checksum"] == _checksum(arrays)
        else:  # A selection's name is its checksum, and so is that of the review's vectors in format 3.
            is_intact = path.stem == content_id(content) or path.stem == xxhash.xxh3_64_hexdigest(content)
        if not is_intact:
            raise ValueError
        refuse_newer(int(metadata["format"]), format, path)
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{path} is damaged") from None
    return arrays, metadata


def read_if_intact(path: Path, format: int) -> Arrays | None:
    """Return read-only arrays, or None if the file is missing or damaged."""
    return files.if_intact(lambda at: read(at, format)[0], path)


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    checksum = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} {array.dtype.str} {array.shape}".encode())
        checksum.update(array.reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()
