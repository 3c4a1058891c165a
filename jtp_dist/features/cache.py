"""The one way to get images into the cache, and the one loop that repairs it. Only extraction imports torch."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import TypeVar

from jtp_dist.errors import Damaged
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.images.decoder import Rejected
from jtp_dist.library.hashes import Hashes
from jtp_dist.manifest.settings import CacheSettings
from jtp_dist.model.base import Base
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import LocalRank
from jtp_dist.workspace.paths import Workspace

log = logging.getLogger(__name__)
T = TypeVar("T")

_EXTRACTED = "images extracted"
_REPAIR_ATTEMPTS = 3  # A disk that keeps damaging what was just written is beyond repair.


@dataclass(kw_only=True)
class FeatureCache:
    """A store of features, with all that is needed to extract the ones that it lacks."""

    store: FeatureStore
    workspace: Workspace
    settings: CacheSettings
    open_base: Callable[[], Base]
    max_seqlen: int
    local: LocalRank
    paths: Callable[[], Mapping[str, str]]  # Each image's file, by hash.
    check_sources: Callable[[], None] = lambda: None  # Raises if a whole source is gone.
    extracted: list[str] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)  # Why an image's file could not be read, by hash.

    def fill(self, images: Iterable[str], retry_rejected: bool = False) -> None:
        """Extract those of `images` that the store lacks. A file that has failed once is not tried again."""
        distinct = list(dict.fromkeys(images))
        absent = compress(distinct, ~self.store.has(distinct)) if retry_rejected else self.store.missing(distinct)
        if missing := [image for image in absent if image not in self.unavailable]:
            self.check_sources()
            self._extract(missing)
            self.store.refresh()
            if self.unavailable:
                self.check_sources()

    def with_repair(self, images: Sequence[str], read: Callable[[], T]) -> T:
        """Fill the cache with `images` and call `read`. If it meets damaged features, extract them again and retry."""
        for _ in range(_REPAIR_ATTEMPTS):
            self.fill(images)
            try:
                return read()
            except Damaged as error:
                log.warning("%s; making it again", error)
            self.store.drop_damaged(dict.fromkeys(images))
            self.store.refresh()
        self.fill(images)
        return read()

    def _extract(self, images: Sequence[str]) -> None:
        from jtp_dist.features.extraction import Extractor, ImageFile, Oversized, Unavailable
        from jtp_dist.runtime.compute import free_memory

        hashes = Hashes(self.workspace.hashes)

        def record_failure(file: ImageFile, error: Rejected | Unavailable) -> None:
            assert file.hash
            progress.advance(_EXTRACTED)
            log.debug("%s: %s", file.path, error)
            if isinstance(error, Rejected):
                self.store.reject(file.hash, str(error))
                return
            self.unavailable[file.hash] = str(error)
            if isinstance(error, Oversized):
                self.store.reject(file.hash, str(error), oversized=True)
            else:
                hashes.mark_for_rehash(file.hash)

        progress.expect(_EXTRACTED, len(images))
        extractor = Extractor.load(self.open_base(), self.max_seqlen, self.settings, self.local)
        paths = self.paths()
        wanted = (ImageFile(Path(paths[image]), image, self.workspace.hashes) for image in images)
        writer = ShardWriter(self.store.folder, self.store.bits)
        try:
            with writer:
                extractor.write(wanted, writer, record_failure, lambda count: progress.advance(_EXTRACTED, count))
        finally:
            self.extracted += writer.published
        del extractor  # Training needs the trunk's memory.
        free_memory()
