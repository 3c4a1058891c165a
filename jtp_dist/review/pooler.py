"""Turn cached features into stored vectors, a few seconds of work at a time, while the page is in use."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.scorer import Scorer, where_intact
from jtp_dist.features.store import FeatureStore
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.library.labelling import Library
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.locate import choose_base, identify
from jtp_dist.review.vectors import Vectors, write_vectors
from jtp_dist.runtime.world import LocalRank
from jtp_dist.storage.documents import digest
from jtp_dist.workspace.keys import feature_key
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import last_base

_AT_ONCE = 64
_MOST_IN_A_FILE = 4096
_FILE_SECONDS = 10  # A file is closed at either limit, so that the page soon has images to rank.
_EXTRACTED_AT_ONCE = 512


class Backlog(NamedTuple):
    """The images of a library that can have a vector and have none yet, as sorted numbers."""

    library: Library
    ranked: int  # How many have one.
    cached: np.ndarray
    uncached: np.ndarray


class Pooler:
    """One thread calls the methods. Any thread may read `vectors`, which is replaced and never changed."""

    def __init__(self, manifest: Manifest, local: LocalRank) -> None:
        workspace = Workspace.of(manifest)
        cache = manifest.cache
        self.base = choose_base(manifest.model, workspace.root, last_base(workspace))
        base_id = identify(self.base, workspace.hashes)
        key = feature_key(base_id.trunk, self.base.trunk_heads, base_id.preprocessing(cache.max_seqlen), cache.tag)
        self._manifest = manifest
        self._local = local
        self._scorer = Scorer(self.base, cache.max_seqlen, local, manifest.train)
        self._store = FeatureStore(workspace.features(key), bits=cache.bits, read_only=True)
        self.folder = workspace.review / "vectors" / digest(key, base_id.pool)
        self.vectors = Vectors.empty().updated(self.folder)
        self._passed_over: set[str] = set()  # An image that has failed is not tried again until the next start.

    def backlog(self, library: Library) -> Backlog:
        images = library.catalog.images
        lacking = self.vectors.rows_of(images) < 0
        ranked = len(images) - int(lacking.sum())
        for image in self._passed_over | self._store.rejected.keys():
            if (number := images.number(image)) is not None:
                lacking[number] = False
        numbers = np.flatnonzero(lacking)
        cached = self._store.has(images.hashes[numbers])
        return Backlog(library, ranked, numbers[cached], numbers[~cached])

    def refresh(self) -> None:
        """Take in what a run, a scan or another review has stored meanwhile."""
        self._store.refresh()
        self.vectors = self.vectors.updated(self.folder)

    def extract(self, library: Library, numbers: np.ndarray) -> None:
        """Put the first few of these images into the cache."""
        numbers = numbers[:_EXTRACTED_AT_ONCE]
        images = hex_hashes(library.catalog.images.hashes[numbers])
        paths = {image: str(library.path(number)) for image, number in zip(images, numbers.tolist(), strict=True)}
        cache = FeatureCache(
            store=self._store,
            workspace=Workspace.of(self._manifest),
            settings=self._manifest.cache,
            open_base=lambda: self.base,
            max_seqlen=self._manifest.cache.max_seqlen,
            local=self._local,
            paths=lambda: paths,
        )
        try:
            cache.fill(images)
        finally:
            self._passed_over.update(image for image in images if image not in self._store)

    def pool(self, library: Library, numbers: np.ndarray) -> None:
        """Store the vectors of the first few of these cached images."""
        images = hex_hashes(library.catalog.images.hashes[numbers[:_MOST_IN_A_FILE]])
        deadline = time.monotonic() + _FILE_SECONDS
        pooled: dict[str, Tensor] = {}
        for at in range(0, len(images), _AT_ONCE):
            some = images[at : at + _AT_ONCE]
            pooled |= where_intact(partial(self._scorer.even_vectors, self._store), some)
            self._passed_over.update(image for image in some if image not in pooled)  # A run extracts them again.
            if time.monotonic() > deadline:
                break
        if pooled:
            write_vectors(self.folder, list(pooled), torch.stack(list(pooled.values())))
            self.vectors = self.vectors.updated(self.folder)
