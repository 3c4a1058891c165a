"""A shard's index: where each sample lies in the tar. It is one array, which opens without an object for each image."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtp_dist.features.samples import FULL
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.storage import arrays
from jtp_dist.storage.documents import Document

log = logging.getLogger(__name__)

INDEX = "index.safetensors"
ROW = np.dtype(
    [("image", "S16"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u8"), ("patches", "<u4"), ("blank", "?")]
)
_FORMAT = 2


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
            stored, _ = arrays.read(folder / INDEX, _FORMAT)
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
        arrays.write(folder / INDEX, _FORMAT, {"slots": self.rows.view(np.uint8), "bits": np.array(self.bits)})
