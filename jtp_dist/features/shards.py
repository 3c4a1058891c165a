"""One shard: a WebDataset tar of samples of one width, with an index that can be rebuilt from it."""

import io
import json
import re
import tarfile
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import xxhash

from jtp_dist.errors import Damaged
from jtp_dist.features.index import Slot, SlotTable
from jtp_dist.features.samples import FULL, Sample, narrow
from jtp_dist.runtime import phases
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.documents import canonical, refuse_newer

TAR = "shard.tar"
SAMPLE_FORMAT = 2  # Format 1 has only samples of 16 bits.
# A shard is closed at either limit, so a kill loses little work.
MAX_BYTES = 512 * 2**20
MAX_SECONDS = 60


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
