"""Tar shards, read in place. A tar's headers are scanned once, and its index is stored until the tar changes."""

import errno
import logging
import os
import posixpath
import re
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources.sidecars import MAX_BYTES, is_sidecar
from jtp_dist.sources.walk import Stamp, stamp_of
from jtp_dist.storage import arrays, files
from jtp_dist.storage.documents import digest

log = logging.getLogger(__name__)

_FORMAT = 1
_MAX_NAME_BYTES = 1024  # An index pads every name to its longest.
_INDEXES_IN_MEMORY = 1 << 14  # Extraction visits all tars at random. An index takes about 30 bytes for each member.
_COMPRESSED_NAME = re.compile(r"\.(tar\.(gz|bz2|xz|zst|lz4)|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_COMPRESSED_CONTENT = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_EMPTY_BLOCK = bytes(tarfile.BLOCKSIZE)

_lock = threading.Lock()  # Otherwise every decoding thread would scan the same tar at once.


class UnreadableTar(InputError):
    """The file is compressed, or no tar at all."""


def is_tar(name: str) -> bool:
    """Whether a file's name is that of a tar, compressed or not."""
    return name.lower().endswith(".tar") or is_compressed(name)


def is_compressed(name: str) -> bool:
    return bool(_COMPRESSED_NAME.search(name))


@dataclass(frozen=True)
class Tar:
    """The files in a tar, and where their bytes lie."""

    path: Path
    stamp: Stamp
    names: np.ndarray  # Sorted byte strings [members].
    extents: np.ndarray  # int64 [members, 2]: offset and size.
    damaged_at: int | None  # The first byte that is neither in a whole member nor padding.

    @classmethod
    def open(cls, path: Path, hashes_folder: Path | None) -> "Tar":
        """`hashes_folder` is where a workspace keeps the index. Without it, each process scans the tar once."""
        stamp = stamp_of(files.retried(path.stat, path))
        with _lock:
            return _open(path, stamp, hashes_folder)

    def members(self) -> Iterator[tuple[str, int]]:
        """Yield each file's name and size, in the order of the names."""
        return zip(map(os.fsdecode, self.names.tolist()), self.extents[:, 1].tolist(), strict=True)

    def extent(self, member: str) -> tuple[int, int]:
        name = os.fsencode(member)
        at = int(self.names.searchsorted(name))
        if at == len(self.names) or self.names[at] != name:
            raise FileNotFoundError(errno.ENOENT, "The tar has no such member", f"{self.path}/{member}")
        offset, size = self.extents[at].tolist()
        return offset, size

    def texts(self, hashes_folder: Path | None) -> dict[str, bytes]:
        """Return the members that may hold labels. One past MAX_BYTES is cut a byte later, and stays too long."""
        wanted = {name: min(size, MAX_BYTES + 1) for name, size in self.members() if is_sidecar(name)}

        def read() -> arrays.Arrays:
            with self.path.open("rb", buffering=0) as file:
                texts = [os.pread(file.fileno(), size, self.extent(name)[0]) for name, size in wanted.items()]
            return {"texts": np.frombuffer(zlib.compress(b"".join(texts), 1), np.uint8)}

        joined = zlib.decompress(_remembered(self.path, self.stamp, hashes_folder, ".texts", read)["texts"].data)
        ends = np.cumsum(list(wanted.values())).tolist()
        return {name: joined[end - size : end] for (name, size), end in zip(wanted.items(), ends, strict=True)}

    def damage_warning(self) -> str | None:
        if self.damaged_at is None:
            return None
        return f"{self.path} is cut short or damaged at byte {self.damaged_at:,}. Only its whole members are read."


@lru_cache(maxsize=_INDEXES_IN_MEMORY)
def _open(path: Path, stamp: Stamp, hashes_folder: Path | None) -> Tar:
    index = _remembered(path, stamp, hashes_folder, "", lambda: _scan(path))
    names = index["names"].view(f"S{index['names'].shape[1]}")[:, 0]
    return Tar(path, stamp, names, index["extents"], next(iter(index["damage"].tolist()), None))


def _remembered(
    path: Path, stamp: Stamp, hashes_folder: Path | None, suffix: str, read: Callable[[], arrays.Arrays]
) -> arrays.Arrays:
    """Return what `read` found in this very tar before, or else call it and store the result."""
    if hashes_folder is None:
        return files.retried(read, path)
    stored_at = hashes_folder / "tars" / f"{digest(os.path.abspath(path))}{suffix}.safetensors"
    key = np.frombuffer(b"%d %b" % stamp, np.uint8)
    stored = arrays.read_if_intact(stored_at, _FORMAT)
    if stored and np.array_equal(stored["stamp"], key):
        return stored
    found = files.retried(read, path)
    try:
        arrays.write(stored_at, _FORMAT, found | {"stamp": key})
    except OSError as error:  # Tagging and reviewing work with a workspace that is read-only.
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        log.debug("the index of %s is not stored: %s", path, error)
    return found


def _scan(path: Path) -> arrays.Arrays:
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
        if head.startswith(_COMPRESSED_CONTENT) and head[257:262] != b"ustar":
            raise UnreadableTar(
                f"{path} is compressed, and images can be read in place only from a plain tar. "
                "Decompress it to a .tar file, as with gunzip. It need not be unpacked further."
            )
        file.seek(0)
        extents, damage = _read_headers(file)
    if damage[:1] == [0] and not extents:
        raise UnreadableTar(f"{path} is not a tar file, or is cut short in its first member. Download it again.")
    names = np.array(sorted(extents), "S")
    return {
        "names": names.view(np.uint8).reshape(len(names), names.itemsize),
        "extents": np.array([extents[name] for name in names.tolist()], np.int64).reshape(-1, 2),
        "damage": np.array(damage[:1], np.int64),
    }


def _read_headers(file: BinaryIO) -> tuple[dict[bytes, tuple[int, int]], list[int]]:
    """Return each whole file's offset and size by name, and the places of damage. Of equal names the last counts."""
    size = os.fstat(file.fileno()).st_size
    extents: dict[bytes, tuple[int, int]] = {}
    links: dict[bytes, bytes] = {}
    gaps = []  # Where something other than a member follows. In a sound tar that is padding.
    end = 0
    # With `ignore_zeros`, tarfile reads on after a damaged header, and through tars that were joined with cat.
    with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar:
        for member in tar:
            stop.check()
            if member.offset != end and not tar.pax_headers:  # A global header, as git writes, is no member.
                gaps.append(end)
            end = member.offset
            if member.isreg() and member.offset_data + member.size > size:
                break
            blocks = -(-member.size // tarfile.BLOCKSIZE) if member.isreg() else 0
            end = member.offset_data + blocks * tarfile.BLOCKSIZE
            name = _normalised(member.name)
            if name.startswith(b"../") or len(name) > _MAX_NAME_BYTES:
                continue
            if member.isreg() and not member.issparse():
                extents[name] = member.offset_data, member.size
            elif member.islnk():
                links[name] = _normalised(member.linkname)
            elif member.issym():
                links[name] = _normalised(posixpath.join(posixpath.dirname(member.name), member.linkname))
    extents |= {name: extents[target] for name, target in links.items() if target in extents}
    return extents, [at for at in (*gaps, end) if os.pread(file.fileno(), tarfile.BLOCKSIZE, at) != _EMPTY_BLOCK]


def _normalised(name: str) -> bytes:
    """Spell a member's name as a Path does, without a leading `./` or `/`."""
    return os.fsencode(posixpath.normpath(name).lstrip("/"))
