"""A shard's index: where each sample lies in the tar.

index.json is the record. slots.safetensors holds the same as one array, which opens without an object for each image.
It counts only while its checksum, which covers index.json too, holds, so its loss or its age costs nothing but time.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from pydantic import SerializerFunctionWrapHandler, model_serializer

from jtp_dist.features.samples import FULL
from jtp_dist.library.places import raw_hashes
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.documents import Document

log = logging.getLogger(__name__)

INDEX, SLOTS = "index.json", "slots.safetensors"
ROW = np.dtype(
    [("image", "S16"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u8"), ("patches", "<u4"), ("blank", "?")]
)
_SLOTS_FORMAT = "1"

Images = Sequence[str] | np.ndarray  # Hashes in hex, or raw as S16 or as uint8 [images, 16].


class Slot(NamedTuple):
    """Where a sample's tensors lie in the tar."""

    offset: int
    size: int
    checksum: str
    patches: int
    blank: bool


class Index(Document):
    images: dict[str, Slot]
    bits: int = FULL

    @model_serializer(mode="wrap")
    def _without_full_width(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that a version without widths can go on sharing a cache of 16 bits."""
        return {name: value for name, value in serialize(self).items() if (name, value) != ("bits", FULL)}


@dataclass(frozen=True)
class SlotTable:
    rows: np.ndarray  # Of ROW.
    bits: int

    @classmethod
    def of(cls, slots: Mapping[str, Slot], bits: int) -> "SlotTable":
        rows = [(bytes.fromhex(i), s.offset, s.size, int(s.checksum, 16), s.patches, s.blank) for i, s in slots.items()]
        return cls(np.array(rows, ROW), bits)

    @property
    def images(self) -> list[str]:
        digits = self.rows["image"].tobytes().hex()
        return [digits[at : at + 32] for at in range(0, len(digits), 32)]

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
    def read(cls, folder: Path, keep_array: bool = False) -> "SlotTable":
        """Raises FileNotFoundError or Damaged for index.json. With `keep_array`, it is parsed only this once."""
        index = files.read_bytes(folder / INDEX)
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            arrays, metadata = tensorfile.views(files.read_bytes(folder / SLOTS))
            table = cls(arrays["slots"].view(ROW), int(metadata["bits"]))
            if metadata == table._metadata(index):
                return table
        parsed = Index.loads(index, folder / INDEX)
        table = cls.of(parsed.images, parsed.bits)
        if keep_array:
            table._write_array(folder, index)
        return table

    def write(self, folder: Path) -> None:
        index = Index(images={image: self.slot(row) for row, image in enumerate(self.images)}, bits=self.bits).dumps()
        files.write_bytes(folder / INDEX, index)
        self._write_array(folder, index)

    def _write_array(self, folder: Path, index: bytes) -> None:
        """In place and without fsync, since the checksum tells an unfinished file."""
        try:
            (folder / SLOTS).write_bytes(tensorfile.dumps({"slots": self.rows.view(np.uint8)}, self._metadata(index)))
        except OSError as error:  # Such as in another user's shard.
            log.debug("%s is not written (%s), so its index is parsed each time", folder / SLOTS, error.strerror)

    def _metadata(self, index: bytes) -> dict[str, str]:
        checksum = xxhash.xxh3_64_hexdigest(index + self.rows.tobytes(), seed=self.bits)
        return {"format": _SLOTS_FORMAT, "bits": str(self.bits), "checksum": checksum}


def hash_keys(images: Images) -> np.ndarray:
    """Hashes as an index's rows hold them: S16 [images]."""
    raw = images if isinstance(images, np.ndarray) else raw_hashes(images)
    return np.ascontiguousarray(raw).view("S16").ravel()
