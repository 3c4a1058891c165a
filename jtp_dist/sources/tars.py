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
_SCAN_VERSION = "2"  # Raise it when a scan would find other members or other damage.
_MAX_NAME_BYTES = 1024  # An index pads every name to its longest.
_INDEXES_IN_MEMORY = 1 << 14  # Extraction visits all tars at random. An index takes about 30 bytes for each member.
_COMPRESSED_NAME = re.compile(r"\.(tar\.(gz|bz2|xz|zst|lz4)|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_COMPRESSED_CONTENT = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_MAX_PADDING = 2 * tarfile.BLOCKSIZE + tarfile.RECORDSIZE  # A tar ends with two empty blocks, and fills its record.
_MAGIC = b"ustar"
_MAGIC_AT = 257  # Within a header.
_SEARCHED = 2**20  # Bytes at once.

_lock = threading.Lock()  # Otherwise every decoding thread would scan the same tar at once.


class UnreadableTar(InputError):
    """The file is compressed, or no tar at all."""


def is_tar(name: str) -> bool:
    """Whether a file's name is that of a tar, compressed or not."""
    return name.lower().endswith(".tar") or is_compressed(name)


def holds_labels(member: str) -> bool:
    """Whether a member is a sidecar or WebDataset's class number, either of which may be gzipped."""
    name = member.lower().removesuffix(".gz")
    return is_sidecar(name) or name.endswith(".cls")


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
        wanted = {name: min(size, MAX_BYTES + 1) for name, size in self.members() if holds_labels(name)}

        def read() -> arrays.Arrays:
            with self.path.open("rb", buffering=0) as file:
                texts = [os.pread(file.fileno(), size, self.extent(name)[0]) for name, size in wanted.items()]
            return {"texts": np.frombuffer(zlib.compress(b"".join(texts), 1), np.uint8)}

        stored = _remembered(self.path, self.stamp, hashes_folder, ".texts", digest(*wanted), read)
        joined = zlib.decompress(stored["texts"].data)
        ends = np.cumsum(list(wanted.values())).tolist()
        return {name: joined[end - size : end] for (name, size), end in zip(wanted.items(), ends, strict=True)}

    def damage_warning(self) -> str | None:
        if self.damaged_at is None:
            return None
        return (
            f"{self.path} is cut short or damaged at byte {self.damaged_at:,}. Only its whole members are read. "
            "Download or copy it again."
        )


@lru_cache(maxsize=_INDEXES_IN_MEMORY)
def _open(path: Path, stamp: Stamp, hashes_folder: Path | None) -> Tar:
    index = _remembered(path, stamp, hashes_folder, "", _SCAN_VERSION, lambda: _scan(path))
    names = index["names"].view(f"S{index['names'].shape[1]}")[:, 0]
    return Tar(path, stamp, names, index["extents"], next(iter(index["damage"].tolist()), None))


def _remembered(
    path: Path, stamp: Stamp, hashes_folder: Path | None, suffix: str, version: str, read: Callable[[], arrays.Arrays]
) -> arrays.Arrays:
    """Return what `read` found in this very tar under the same `version`, or else call it and store the result."""
    if hashes_folder is None:
        return files.retried(read, path)
    stored_at = hashes_folder / "tars" / f"{digest(os.path.abspath(path))}{suffix}.safetensors"
    key = np.frombuffer(b"%d %b %b" % (*stamp, version.encode()), np.uint8)
    stored = arrays.read_if_intact(stored_at, _FORMAT)
    if stored and "tar" in stored and np.array_equal(stored["stamp"], key):
        return stored
    found = files.retried(read, path)
    try:
        tar = np.frombuffer(os.fsencode(os.path.abspath(path)), np.uint8)
        arrays.write(stored_at, _FORMAT, found | {"stamp": key, "tar": tar})
    except OSError as error:  # Tagging and reviewing work with a workspace that is read-only.
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        log.debug("the index of %s is not stored: %s", path, error)
    return found


def stored_indexes(hashes_folder: Path) -> Iterator[tuple[Path, Path | None]]:
    """Yield each stored index with its tar, or with None if it is damaged or outdated, and so would never be used."""
    for name in files.names_in(hashes_folder / "tars"):
        if re.fullmatch(r"[0-9a-f]{16}(\.texts)?\.safetensors", name):
            index = hashes_folder / "tars" / name
            stored = arrays.read_if_intact(index, _FORMAT) or {}
            yield index, Path(os.fsdecode(stored["tar"].tobytes())) if "tar" in stored else None


def _scan(path: Path) -> arrays.Arrays:
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
        if head.startswith(_COMPRESSED_CONTENT) and not head.startswith(_MAGIC, _MAGIC_AT):
            raise UnreadableTar(
                f"{path} is compressed, and images can be read in place only from a plain tar. "
                "Decompress it to a .tar file, as with gunzip. It need not be unpacked further."
            )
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
    damage = []
    start = 0
    while start < size:  # Another run of members follows damage, and each of the tars that were joined with cat.
        file.seek(start)
        end = start
        name = b""
        with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                stop.check()
                if member.isreg() and member.offset_data + member.size > size:
                    break
                end = tar.offset
                name = _normalised(member.name)
                if name.startswith(b"../") or len(name) > _MAX_NAME_BYTES:
                    continue
                if member.isreg() and not member.issparse():
                    extents[name] = member.offset_data, member.size
                elif member.islnk():
                    links[name] = _normalised(member.linkname)
                elif member.issym():
                    links[name] = _normalised(posixpath.join(posixpath.dirname(member.name), member.linkname))
        start = _next_header(file, end + tarfile.BLOCKSIZE, size)
        gap = os.pread(file.fileno(), min(max(start - end, 0), _MAX_PADDING), end)
        # An unfinished download has its full size, and zeros for what is missing. Those may begin within a member.
        if not tarfile.BLOCKSIZE <= len(gap) < _MAX_PADDING or any(gap):
            damage.append(end)
            if gap[:1] == b"\0" and name in extents and os.pread(file.fileno(), 1, sum(extents[name]) - 1) == b"\0":
                del extents[name]
    extents |= {name: extents[target] for name, target in links.items() if target in extents}
    return extents, damage if size else [0]


def _next_header(file: BinaryIO, start: int, size: int) -> int:
    """Return the offset of the first header from the block at `start` on, or else the file's size."""
    for offset in range(start, size, _SEARCHED):
        stop.check()
        blocks = os.pread(file.fileno(), _SEARCHED, offset)
        at = -1
        while (at := blocks.find(_MAGIC, at + 1)) >= 0:
            if at % tarfile.BLOCKSIZE == _MAGIC_AT:
                return offset + at - _MAGIC_AT
    return size


def _normalised(name: str) -> bytes:
    """Spell a member's name as a Path does, without a leading `./` or `/`."""
    return os.fsencode(posixpath.normpath(name).lstrip("/"))
