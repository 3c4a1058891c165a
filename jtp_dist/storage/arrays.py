"""Small files of named arrays that can be rebuilt. Like a document, each carries a format number and a checksum."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from jtp_dist.errors import Damaged
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.documents import refuse_newer

Arrays = dict[str, np.ndarray]


def write(path: Path, format: int, arrays: Arrays) -> None:
    files.write_bytes(path, tensorfile.dumps(arrays, {"format": str(format), "checksum": _checksum(arrays)}))


def read_if_intact(path: Path, format: int) -> Arrays | None:
    """Return read-only arrays, or None if the file is missing or damaged."""
    return files.if_intact(partial(_read, format=format), path)


def _read(path: Path, format: int) -> Arrays:
    try:
        arrays, metadata = tensorfile.views(files.read_bytes(path))
        refuse_newer(int(metadata["format"]), format, path)
        if metadata["checksum"] != _checksum(arrays):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{path} is damaged") from None
    return arrays


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    checksum = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} {array.dtype.str} {array.shape}".encode())
        checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()
