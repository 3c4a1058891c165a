"""The features of one feature key: which images the cache has, where, and which it rejected."""

import logging
import re
from collections.abc import Collection, Iterable
from itertools import compress
from pathlib import Path

import numpy as np

from jtp_dist.errors import Damaged
from jtp_dist.features.samples import FULL, Sample
from jtp_dist.features.shards import INDEX, ROW, TAR, Slot, SlotTable, read_sample, rebuild_index
from jtp_dist.images.decoder import decoder_version
from jtp_dist.library.image_table import HashSearch, Images, hash_keys
from jtp_dist.runtime import stop
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document

log = logging.getLogger(__name__)


class Rejection(Document):
    decoder: str
    reason: str
    oversized: bool = False  # The image may be sound, but it did not fit in memory.


def shard_names(folder: Path) -> list[str]:
    return [name for name in files.names_in(folder) if re.fullmatch(r"[0-9a-f]{32}", name)]


class FeatureStore:
    """A view of the cache as it was at the last `refresh`. Any number of processes may read and add to it.

    It has the images that are cached at `bits` or more, and serves them all at `bits`.
    """

    def __init__(self, folder: Path, ignored: Collection[str] = (), bits: int = FULL, read_only: bool = False) -> None:
        """`ignored` names the shards that --rebuild-cache replaces. `read_only` passes over what needs repair."""
        self.folder = folder
        self.bits = bits
        self.rejected: dict[str, str] = {}  # Why an image cannot be decoded, by hash.
        self.oversized: set[str] = set()  # These did not fit in memory. They are missing, so each run tries them again.
        self.recovered: set[str] = set()  # These were once rejected or oversized, and are cached now.
        self._ignored = set(ignored)
        self._read_only = read_only
        self._tables: dict[str, SlotTable] = {}
        self.refresh()

    def __contains__(self, image: str) -> bool:
        return self._directory.search.number(image) is not None

    def has(self, images: Images) -> np.ndarray:
        return self._directory.search.numbers(images) >= 0

    def patches(self, images: Images) -> np.ndarray:
        """Each image's number of patches, or 0 if the store lacks it."""
        return self._directory.column("patches", images).astype(np.int64)

    def blank(self, images: Images) -> np.ndarray:
        return self._directory.column("blank", images)

    def missing(self, images: Iterable[str]) -> list[str]:
        asked = list(images)
        return [image for image in compress(asked, (~self.has(asked)).tolist()) if image not in self.rejected]

    def is_complete(self, images: Iterable[str]) -> bool:
        """Whether a head that was trained on what the store has of `images` is final."""
        return self.oversized.issuperset(self.missing(images))

    @property
    def left_out(self) -> set[str]:
        """The images that a final head may lack."""
        return self.oversized.union(self.rejected)

    def shards(self) -> list[str]:
        return [name for name in shard_names(self.folder) if name not in self._ignored]

    def refresh(self) -> None:
        opened = {name: shard for name in self.shards() if (shard := self._open(name))}
        self._tables = {name: opened[name][1] for name in sorted(opened, key=lambda name: -opened[name][0])}
        self._directory = _Directory({name: table for name, table in self._tables.items() if table.bits >= self.bits})
        rejected = self.folder / "rejected"
        names = [name for name in files.names_in(rejected) if re.fullmatch(r"[0-9a-f]{32}\.json", name)]
        self.recovered = {name[:32] for name in names if name[:32] in self}
        found = {name[:32]: Rejection.read_if_intact(rejected / name) for name in names if name[:32] not in self}
        current = {image: record for image, record in found.items() if record and record.decoder == decoder_version()}
        self.rejected = {image: record.reason for image, record in current.items() if not record.oversized}
        self.oversized = current.keys() - self.rejected.keys()

    def reject(self, image: str, reason: str, oversized: bool = False) -> None:
        rejection = Rejection(decoder=decoder_version(), reason=reason, oversized=oversized)
        rejection.write(self.folder / "rejected" / f"{image}.json")

    def read(self, image: str) -> Sample:
        name, slot = self._directory.find(image)
        try:
            return read_sample(self.folder / name, image, slot, self.bits)
        except FileNotFoundError:
            raise Damaged(f"{self.folder / name / TAR} is gone") from None

    def drop_damaged(self, images: Iterable[str]) -> None:
        """Check these images' samples, and take the damaged ones out of their indexes, so that they are missing."""
        unchecked = list(images)
        while unchecked:
            self.refresh()
            damaged = [image for image in unchecked if image in self and not self._is_intact(image)]
            shard_of = {image: self._directory.find(image)[0] for image in damaged}
            for name in set(shard_of.values()):
                lost = hash_keys([image for image in damaged if shard_of[image] == name])
                table = self._tables.pop(name)
                if (self.folder / name / TAR).exists():
                    table.where(~np.isin(table.rows["image"], lost)).write(self.folder / name)
            unchecked = damaged  # Another shard may hold a second copy.

    def _is_intact(self, image: str) -> bool:
        stop.check()
        try:
            self.read(image)
        except Damaged as error:
            log.warning("%s; making it again", error)
            return False
        return True

    def _open(self, name: str) -> tuple[int, SlotTable] | None:
        """When a shard was written, and its samples. A lost or outdated index is repaired."""
        folder = self.folder / name
        try:
            tar = files.retried((folder / TAR).stat, folder / TAR)
            if self._read_only:
                return tar.st_mtime_ns, SlotTable.read(folder).within(tar.st_size)
            stored = self._tables.get(name) or files.if_intact(lambda at: SlotTable.read(at, upgrade=True), folder)
            if stored is None:
                log.warning("%s is lost; rebuilding it from the shard", folder / INDEX)
            table = stored or rebuild_index(folder)
        except (FileNotFoundError, Damaged):
            if folder.exists() and not self._read_only:
                log.warning("%s is gone; making its images again", folder / TAR)
                files.remove(folder)
            return None
        intact = table.within(tar.st_size)
        if lost := len(table.rows) - len(intact.rows):
            log.warning("%s is truncated; making %d images again", folder / TAR, lost)
        if intact is not stored:
            intact.write(folder)
        return tar.st_mtime_ns, intact


class _Directory:
    """Each image's shard and slot, as arrays in the order of the hashes. Of several copies, the first table's wins."""

    def __init__(self, tables: dict[str, SlotTable]) -> None:
        self._tables = list(tables.items())
        self._starts = np.cumsum([0, *(len(table.rows) for table in tables.values())])
        self.search = HashSearch(self._joined("image"))  # It finds an image's row in the tables end to end.
        # The row -1 of a missing image picks the zero at the end.
        self._columns = {name: np.pad(self._joined(name), (0, 1)) for name in ("patches", "blank")}

    def find(self, image: str) -> tuple[str, Slot]:
        row = self.search.number(image)
        if row is None:
            raise KeyError(image)
        number = self._starts.searchsorted(row, "right") - 1
        name, table = self._tables[number]
        return name, table.slot(row - self._starts[number])

    def column(self, name: str, images: Images) -> np.ndarray:
        return self._columns[name][self.search.numbers(images)]

    def _joined(self, name: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, ROW[name]), *(table.rows[name] for _, table in self._tables)])
