"""The features of one feature key: which images the cache has, where, and which it rejected."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from jtp_dist.data.images.decoder import decoder_version
from jtp_dist.errors import Damaged
from jtp_dist.features import shards
from jtp_dist.features.shards import INDEX, TAR, Index, Sample, Slot
from jtp_dist.runtime import stop
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document

log = logging.getLogger(__name__)


class Rejection(Document):
    decoder: str
    reason: str


class FeatureStore:
    """A view of the cache as it was at the last `refresh`. Any number of processes may read and add to it."""

    def __init__(self, folder: Path, ignored: Collection[str] = ()) -> None:
        """`ignored` names the shards that --rebuild-cache replaces."""
        self.folder, self._ignored = folder, set(ignored)
        self._indexes: dict[str, Index] = {}
        self._places: dict[str, tuple[str, Slot]] = {}
        self.rejected: dict[str, str] = {}
        self.refresh()

    def __contains__(self, image: str) -> bool:
        return image in self._places

    def slot(self, image: str) -> Slot:
        return self._places[image][1]

    def shard_of(self, image: str) -> str:
        return self._places[image][0]

    def missing(self, images: Iterable[str]) -> list[str]:
        return [image for image in images if image not in self._places and image not in self.rejected]

    def shards(self) -> list[str]:
        return [name for name in files.names_in(self.folder) if len(name) == 32 and name not in self._ignored]

    def refresh(self) -> None:
        self._indexes = {name: index for name in self.shards() if (index := self._index(name))}
        self._places = {}
        for name, index in sorted(self._indexes.items(), key=lambda item: self._written(item[0])):  # The newest wins.
            self._places.update((image, (name, slot)) for image, slot in index.images.items())
        rejected = self.folder / "rejected"
        rejections = {Path(name).stem: rejected / name for name in files.names_in(rejected)}
        found = {image: Rejection.read_if_intact(path) for image, path in rejections.items() if image not in self}
        self.rejected = {image: r.reason for image, r in found.items() if r and r.decoder == decoder_version()}

    def reject(self, image: str, reason: str) -> None:
        Rejection(decoder=decoder_version(), reason=reason).write(self.folder / "rejected" / f"{image}.json")

    def read(self, image: str) -> Sample:
        name, slot = self._places[image]
        try:
            return shards.read_sample(self.folder / name, image, slot)
        except FileNotFoundError:
            raise Damaged(f"{self.folder / name / TAR} is gone") from None

    def drop_damaged(self, images: Iterable[str]) -> None:
        """Check these images' samples, and take the damaged ones out of their indexes, so that they are missing."""
        unchecked = list(images)
        while unchecked:
            self.refresh()
            damaged = [image for image in unchecked if image in self and not self._is_intact(image)]
            for name in {self.shard_of(image) for image in damaged}:
                lost = {image for image in damaged if self.shard_of(image) == name}
                intact = {image: slot for image, slot in self._indexes.pop(name).images.items() if image not in lost}
                if (self.folder / name / TAR).exists():
                    Index(images=intact).write(self.folder / name / INDEX)
            unchecked = damaged  # Another shard may hold a second copy.

    def _is_intact(self, image: str) -> bool:
        stop.check()
        try:
            self.read(image)
        except Damaged as error:
            log.warning("%s; making it again", error)
            return False
        return True

    def _written(self, name: str) -> int:
        try:
            return (self.folder / name / TAR).stat().st_mtime_ns
        except FileNotFoundError:  # Pruned just now.
            return 0

    def _index(self, name: str) -> Index | None:
        folder = self.folder / name
        try:
            size = files.retried((folder / TAR).stat, folder / TAR).st_size
            stored = self._indexes.get(name) or Index.read_if_intact(folder / INDEX)
            if stored is None:
                log.warning("%s is lost; rebuilding it from the shard", folder / INDEX)
            index = stored or shards.build_index(folder)
        except FileNotFoundError:
            if folder.exists():
                log.warning("%s is gone; making its images again", folder / TAR)
                files.remove(folder)
            return None
        intact = {image: slot for image, slot in index.images.items() if slot.offset + slot.size <= size}
        if lost := len(index.images) - len(intact):
            log.warning("%s is truncated; making %d images again", folder / TAR, lost)
            index = Index(images=intact)
        if index is not stored:
            index.write(folder / INDEX)
        return index
