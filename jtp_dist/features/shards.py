"""One shard: a WebDataset tar of features, and an index for random access that can be rebuilt from it."""

import json
import tarfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash

from jtp_dist.errors import Damaged
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.documents import Document, canonical, refuse_newer

TAR, INDEX = "shard.tar", "index.json"
SAMPLE_FORMAT = 1
# A shard is closed at either limit, so a kill loses little work.
MAX_BYTES, MAX_SECONDS = 512 * 2**20, 60


@dataclass(frozen=True)
class Sample:
    features: np.ndarray  # The bits of bf16, as uint16 [patches, width].
    key_scale: np.ndarray  # float32 [patches, heads]


class Slot(NamedTuple):
    """Where a sample's tensors lie in the tar."""

    offset: int
    size: int
    checksum: str
    patches: int
    blank: bool


class Index(Document):
    images: dict[str, Slot]


def read_sample(folder: Path, image: str, slot: Slot) -> Sample:
    content = files.read_range(folder / TAR, slot.offset, slot.size)
    sample = Sample(**tensorfile.views(content)[0]) if xxhash.xxh3_64_hexdigest(content) == slot.checksum else None
    # A rebuilt index has its count of patches from the tar's JSON members, which no checksum covers.
    if sample is None or len(sample.features) != slot.patches:
        raise Damaged(f"{folder / TAR} is damaged at image {image}")
    return sample


def _read_slots(path: Path) -> Iterator[tuple[str, Slot]]:
    """The samples up to the first damaged header. What lies beyond it counts as missing, and is extracted again."""
    with suppress(tarfile.TarError, ValueError, KeyError), tarfile.open(path, "r:") as tar:
        notes = {}
        for member in tar:
            image, _, kind = member.name.partition(".")
            if kind == "json" and (file := tar.extractfile(member)):
                notes[image] = json.load(file)
                refuse_newer(notes[image]["format"], SAMPLE_FORMAT, path)
            else:
                note = notes[image]
                yield image, Slot(member.offset_data, member.size, note["checksum"], note["patches"], note["blank"])


def build_index(folder: Path) -> Index:
    return Index(images=files.retried(lambda: dict(_read_slots(folder / TAR)), folder / TAR))


class ShardWriter:
    """Writes samples into new shards under `folder`. A finished shard appears by one rename."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._open = folder, ExitStack()
        self._pending: list[str] = []
        self.published: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close()  # Also after a signal or a crash elsewhere: the finished samples are good.

    def add(self, image: str, sample: Sample, blank: bool) -> None:
        content = tensorfile.dumps({"features": sample.features, "key_scale": sample.key_scale}, {})
        checksum = xxhash.xxh3_64_hexdigest(content)
        note = {"format": SAMPLE_FORMAT, "patches": len(sample.features), "blank": blank, "checksum": checksum}
        try:
            if not self._pending:
                self._begin()
            self._tar.write({"__key__": image, "json": canonical(note), "safetensors": content})
        except BaseException:
            self._pending = []
            with self._open:  # The draft sees the error, and names its folder in it.
                raise
        self._pending.append(image)
        if self._file.tell() >= MAX_BYTES or time.monotonic() - self._began >= MAX_SECONDS:
            self.close()

    def close(self) -> None:
        images, self._pending = self._pending, []
        with self._open:
            if images:
                self._tar.close()
                self._file.close()
                index = build_index(self._draft).dumps()
                (self._draft / INDEX).write_bytes(index)
                # Salted, so that a shard made again never takes the name of its damaged twin.
                files.publish(self._draft, self._folder / xxhash.xxh3_128_hexdigest(index + uuid.uuid4().bytes))
                self.published += images

    def _begin(self) -> None:
        import webdataset  # It imports torch, which planning must not.

        self._draft = self._open.enter_context(files.draft(self._folder))
        self._draft.mkdir()
        self._file = self._open.enter_context((self._draft / TAR).open("wb"))
        self._tar = webdataset.TarWriter(self._file, user="", group="", encoder=False, mtime=0)
        self._open.callback(self._tar.close)
        self._began = time.monotonic()
