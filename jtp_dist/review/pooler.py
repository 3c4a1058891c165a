"""Work through a library's cached features, a few seconds at a time, while the page is in use."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.scorer import Scorer, where_intact
from jtp_dist.features.store import FeatureStore
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.locate import choose_base, identify
from jtp_dist.review.library import ReviewedLibrary
from jtp_dist.review.vectors import Vectors, write_vectors
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.pooled import Queries, pooled_vectors
from jtp_dist.workspace.keys import feature_key
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import last_base

T = TypeVar("T")

_AT_ONCE = 128
_MOST_IN_A_TURN = 4096
_TURN_SECONDS = 5  # A turn ends at either limit, so that the page soon has images to rank.
_EXTRACTED_AT_ONCE = 512


class Stock(NamedTuple):
    """What there is of each image. An image that has failed is neither cached nor uncached."""

    x: Tensor  # The even vectors: [rows, components].
    rows: np.ndarray  # Each image's row of `x`, or -1.
    cached: np.ndarray
    uncached: np.ndarray
    rejected: np.ndarray  # Its file cannot be decoded.


class Pooler:
    """One thread calls the methods. Any thread may read `stock`, which is replaced and never changed."""

    def __init__(
        self, manifest: Manifest, reviewed: ReviewedLibrary, local: LocalRank, earlier: "Pooler | None" = None
    ) -> None:
        """Stored vectors are first read by `refresh`, so that the page opens sooner. An `earlier` one's are kept."""
        workspace = Workspace.of(manifest)
        cache = manifest.cache
        self.base = choose_base(manifest.model, workspace.root, last_base(workspace))
        self.base_id = base_id = identify(self.base, workspace.hashes)
        key = feature_key(base_id.trunk, self.base.trunk_heads, base_id.preprocessing(cache.max_seqlen), cache.tag)
        self._manifest = manifest
        self._reviewed = reviewed
        self._local = local
        self.scorer = Scorer(self.base, cache.max_seqlen, local, manifest.train)
        self.store = FeatureStore(workspace.features(key), bits=cache.bits, read_only=True)
        self.folder: Path = workspace.review_vectors(key, base_id.pool)
        self._vectors: Vectors = earlier._vectors if earlier and earlier.folder == self.folder else Vectors.empty()
        self._passed_over: set[str] = set()  # An image that has failed is not tried again until the next run.
        self._take_stock()

    def refresh(self) -> None:
        """Take in what a run, a scan or another review has stored meanwhile."""
        self.store.refresh()
        self._vectors = self._vectors.updated(self.folder)
        self._take_stock()

    def extract(self, numbers: np.ndarray) -> None:
        """Put the first few of these images into the cache."""
        numbers = numbers[:_EXTRACTED_AT_ONCE]
        images = hex_hashes(self._reviewed.images.hashes[numbers])
        paths = dict(zip(images, map(str, map(self._reviewed.library.path, numbers.tolist())), strict=True))
        cache = FeatureCache(
            store=self.store,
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
            self._passed_over.update(image for image in images if image not in self.store)
            self._take_stock()

    def pool(self, numbers: np.ndarray) -> None:
        """Store the even vectors of the first few of these cached images."""
        pool = self.scorer.pool()

        def even(images: Sequence[str]) -> Tensor:
            return pooled_vectors([Queries.of(images, None, pool)], pool, self.scorer.passes(self.store))[0][0].cpu()

        if pooled := self._turn(even, numbers):
            write_vectors(self.folder, list(pooled), torch.stack(list(pooled.values())))
            self._vectors = self._vectors.updated(self.folder)
            self._take_stock()

    def score(self, head: np.ndarray, numbers: np.ndarray) -> dict[str, float]:
        """A head's logits on the first few of these cached images."""
        return self._turn(lambda images: self.scorer.own_logits([(head, images)], self.store)[0].tolist(), numbers)

    def _turn(self, compute: Callable[[Sequence[str]], Iterable[T]], numbers: np.ndarray) -> dict[str, T]:
        images = hex_hashes(self._reviewed.images.hashes[numbers[:_MOST_IN_A_TURN]])
        deadline = time.monotonic() + _TURN_SECONDS
        found: dict[str, T] = {}
        for at in range(0, len(images), _AT_ONCE):
            some = images[at : at + _AT_ONCE]
            found |= where_intact(compute, some)
            if damaged := set(some) - found.keys():  # A run extracts them again.
                self._passed_over |= damaged
                self._take_stock()
            if time.monotonic() > deadline:
                break
        return found

    def _take_stock(self) -> None:
        images = self._reviewed.images
        rejected = self._reviewed.mask(self.store.rejected)
        usable = ~rejected & ~self._reviewed.mask(self._passed_over)
        has = self.store.has(images.hashes)
        self.stock = Stock(self._vectors.x, self._vectors.rows_of(images), usable & has, usable & ~has, rejected)
