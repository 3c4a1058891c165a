"""One shard: a WebDataset tar of samples of one width, with an index that can be rebuilt from it."""

import io
import json
import logging
import re
import tarfile
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash

from jtp_dist.errors import Damaged
from jtp_dist.features.samples import FULL, Sample, narrow
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.runtime import phases
from jtp_dist.storage import arrays, files, tensorfile
from jtp_dist.storage.documents import Document, canonical, refuse_newer

log = logging.getLogger(__name__)

TAR = "shard.tar"
INDEX = "index.safetensors"
ROW = np.dtype(
    [("image", "S16"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u8"), ("patches", "<u4"), ("blank", "?")]
)
_INDEX_FORMAT = 2
SAMPLE_FORMAT = 2  # Format 1 has only samples of 16 bits.
# A shard is closed at either limit, so a kill loses little work.
MAX_BYTES = 512 * 2**20
MAX_SECONDS = 60


class Slot(NamedTuple):
    """Where a sample's tensors lie in the tar."""

    offset: int
    size: int
    checksum: str
    patches: int
    blank: bool


class _JsonIndex(Document):
    """Format 1, in index.json."""

    images: dict[str, Slot]
    bits: int = FULL


@dataclass(frozen=True)
class SlotTable:
    """A shard's index. It is one array, which opens without an object for each image."""

    rows: np.ndarray  # Of ROW.
    bits: int

    @classmethod
    def of(cls, slots: Mapping[str, Slot], bits: int) -> "SlotTable":
        rows = [(bytes.fromhex(i), s.offset, s.size, int(s.checksum, 16), s.patches, s.blank) for i, s in slots.items()]
        return cls(np.array(rows, ROW), bits)

    @property
    def images(self) -> list[str]:
        return hex_hashes(self.rows["image"])

    def slot(self, row: int) -> Slot:
        _, offset, size, checksum, patches, blank = self.rows[row].item()
        return Slot(offset, size, f"{checksum:016x}", patches, blank)

    def where(self, kept: np.ndarray) -> "SlotTable":
        return SlotTable(self.rows[kept], self.bits)

    def within(self, tar_bytes: int) -> "SlotTable":
        """The samples that a tar of this size holds in full."""
        kept = self.rows["offset"] + self.rows["size"] <= tar_bytes
        return self if kept.all() else self.where(kept)

    @classmethod
    def read(cls, folder: Path, upgrade: bool = False) -> "SlotTable":
        """Raises FileNotFoundError or Damaged. With `upgrade`, an index of format 1 is parsed only this once."""
        try:
            stored, _ = arrays.read(folder / INDEX, _INDEX_FORMAT)
            return cls(stored["slots"].view(ROW), int(stored["bits"]))
        except FileNotFoundError:
            old = _JsonIndex.read(folder / "index.json")
        table = cls.of(old.images, old.bits)
        if upgrade:
            try:
                table.write(folder)
            except OSError as error:  # Such as in another user's shard.
                log.debug("%s is not written (%s), so index.json is parsed each time", folder / INDEX, error.strerror)
        return table

    def write(self, folder: Path) -> None:
        arrays.write(folder / INDEX, _INDEX_FORMAT, {"slots": self.rows.view(np.uint8), "bits": np.array(self.bits)})


def read_sample(folder: Path, image: str, slot: Slot, bits: int = FULL) -> Sample:
    """`bits` is the width at which the sample is to be used."""
    content = files.read_range(folder / TAR, slot.offset, slot.size)
    intact = xxhash.xxh3_64_hexdigest(content) == slot.checksum
    sample = Sample(**tensorfile.views(content)[0], bits=bits) if intact else None
    # A rebuilt index has its count of patches from the tar's JSON members, which no checksum covers.
    if sample is None or len(sample.features) != slot.patches:
        raise Damaged(f"{folder / TAR} is damaged at image {image}")
    return sample


def rebuild_index(folder: Path) -> SlotTable:
    """The samples up to the first damaged header. What lies beyond it counts as missing, and is extracted again."""
    path = folder / TAR

    def read() -> SlotTable:
        slots: dict[str, Slot] = {}
        notes = {}
        bits = FULL
        with suppress(tarfile.TarError, ValueError, KeyError, TypeError), tarfile.open(path, "r:") as tar:
            for member in tar:
                image, _, kind = member.name.partition(".")
                if kind == "json" and (file := tar.extractfile(member)):
                    notes[image] = json.load(file)
                    refuse_newer(notes[image]["format"], SAMPLE_FORMAT, path)
                    continue
                note = notes[image]
                slot = Slot(member.offset_data, member.size, note["checksum"], note["patches"], note["blank"])
                if re.fullmatch(r"[0-9a-f]{16}", slot.checksum) and 0 < slot.patches < slot.size:
                    with suppress(Damaged):  # The first sample is read, to learn the shard's width.
                        bits = bits if slots else read_sample(folder, image, slot).stored_bits
                        slots[image] = slot
        return SlotTable.of(slots, bits)

    return files.retried(read, path)


class ShardWriter:
    """Writes samples into new shards under `folder`, rounded to `bits`. A finished shard appears by one rename.

    A full shard is flushed to the disk by another thread while the next is written, so `add` waits only for a disk that
    cannot keep up.
    """

    def __init__(self, folder: Path, bits: int = FULL) -> None:
        self.bits = bits
        self.published: list[str] = []
        self._folder = folder
        self._shard: _DraftShard | None = None
        self._flusher = ThreadPoolExecutor(1)
        self._flushing: Future[list[str]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()  # Also after a signal or a crash elsewhere: the finished samples are good.

    @phases.timed("writing")
    def add(self, image: str, sample: Sample, blank: bool) -> None:
        sample = narrow(sample, self.bits)
        if sample.stored_bits != self.bits:
            raise ValueError(f"a sample of {sample.stored_bits} bits cannot go into a shard of {self.bits}")
        # A shard whose write fails has removed itself.
        shard = self._shard or _DraftShard(self._folder, self.bits)
        self._shard = None
        shard.add(image, sample, blank)
        self._shard = shard
        if shard.is_full:
            self._flush()

    @phases.timed("writing")
    def close(self) -> None:
        """Publish all that was added, and wait until it is on the disk."""
        with self._flusher:
            try:
                self._flush()
            finally:
                self._wait()

    def _flush(self) -> None:
        try:
            self._wait()
        finally:
            if self._shard:
                self._flushing = self._flusher.submit(self._shard.publish)
                self._shard = None

    def _wait(self) -> None:
        flushing = self._flushing
        self._flushing = None
        if flushing:
            self.published += flushing.result()


class _DraftShard:
    """webdataset's TarWriter takes three times the CPU time, and imports torch, which `prune` must not."""

    def __init__(self, folder: Path, bits: int) -> None:
        self._bits = bits
        self._slots: dict[str, Slot] = {}
        self._began = time.monotonic()
        with ExitStack() as opened:
            self._draft = opened.enter_context(files.draft(folder))
            self._draft.mkdir()
            self._file = opened.enter_context((self._draft / TAR).open("wb"))
            self._tar = tarfile.TarFile(mode="w", fileobj=self._file, copybufsize=2**24)
            self._opened = opened.pop_all()

    @property
    def is_full(self) -> bool:
        return self._tar.offset >= MAX_BYTES or time.monotonic() - self._began >= MAX_SECONDS

    def add(self, image: str, sample: Sample, blank: bool) -> None:
        with self._opened:  # After an error the draft is removed, and names its folder in the error.
            content = tensorfile.dumps(sample.arrays, {})
            checksum = xxhash.xxh3_64_hexdigest(content)
            patches = len(sample.features)
            note = {"format": SAMPLE_FORMAT, "patches": patches, "blank": blank, "checksum": checksum}
            self._add_member(f"{image}.json", canonical(note))
            offset = self._add_member(f"{image}.safetensors", content)
            self._slots[image] = Slot(offset, len(content), checksum, patches, blank)
            self._opened = self._opened.pop_all()

    def publish(self) -> list[str]:
        """Returns the shard's images."""
        with self._opened:
            self._tar.close()
            self._file.close()
            SlotTable.of(self._slots, self._bits).write(self._draft)
            files.publish(self._draft, self._draft.with_name(uuid.uuid4().hex))
        return list(self._slots)

    def _add_member(self, name: str, content: bytes) -> int:
        """Returns the offset of the content."""
        member = tarfile.TarInfo(name)
        member.size = len(content)
        self._tar.addfile(member, io.BytesIO(content))
        return self._tar.offset - len(content) - -len(content) % tarfile.BLOCKSIZE
