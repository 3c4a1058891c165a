"""From heads and images to logits, on one rank's device. Whatever applies or trains heads takes its pool from here."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from jtp_dist.errors import Damaged
from jtp_dist.features.extraction import Extractor, ImageFile, Unavailable
from jtp_dist.features.loader import FeatureLayout, FeatureLoader
from jtp_dist.features.passes import Asked, Passes
from jtp_dist.features.store import FeatureStore
from jtp_dist.images.decoder import Rejected
from jtp_dist.kernels.backends import choose_backend
from jtp_dist.manifest.settings import CacheSettings, TrainSettings
from jtp_dist.model.base import Base
from jtp_dist.model.pool import Pool
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights
from jtp_dist.runtime import compute, phases
from jtp_dist.runtime.world import LocalRank

log = logging.getLogger(__name__)
T = TypeVar("T")
Failed = Callable[[ImageFile, Rejected | Unavailable], None]

LEAST_BUDGET = 64 * 2**20
_BUDGET_SHARE = 0.6  # Of a rank's memory, after its fixed needs. Steps and the page cache use the rest.
_FIXED_BYTES = 1500 * 2**20  # torch itself, and the published pool in two types.
_SCORED_AT_ONCE = 32


class Scorer:
    """Heads are [count, rows, pooled], on `device`. Logits are float32 unless a `precision` is given."""

    def __init__(self, base: Base, max_seqlen: int, local: LocalRank, settings: TrainSettings) -> None:
        self.base = base
        self.max_seqlen = max_seqlen
        self.settings = settings
        self.device, _ = compute.take_device(local)
        self._local = local
        self._pool: Pool | None = None
        self._unfolded: dict[str, UnfoldedPool] = {}
        self._extractor: Extractor | None = None

    @cached_property
    def budget(self) -> int:
        """The bytes that this rank may spend on features, pooled vectors and solves."""
        if self.settings.memory:
            return self.settings.memory // self._local.local_ranks
        share = compute.memory_share(self._local, self.device)
        return max(int((share - _FIXED_BYTES) * _BUDGET_SHARE), LEAST_BUDGET)

    def pool(self, precision: str = "auto") -> Pool:
        dtype = compute.choose_dtype(self.device, precision)
        with phases.timed("loading"):
            self._pool = self._pool or Pool(Weights(self.base, self.device), dtype)
            return self._pool.in_type(dtype)

    def layout(self, precision: str = "auto") -> FeatureLayout:
        dtype = compute.choose_dtype(self.device, precision)
        sizes = self.base.sizes
        backend = choose_backend(self.settings.backend, self.device, dtype, sizes.width, sizes.attention_heads)
        return FeatureLayout(sizes=sizes, max_seqlen=self.max_seqlen, device=self.device, dtype=dtype, backend=backend)

    def upload(self, heads: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(heads)).to(self.device)

    def passes(self, store: FeatureStore) -> Passes:
        """For images that are read once, and so are not held."""
        return Passes(store.read, self.layout(), budget=0)

    def load(
        self, store: FeatureStore, images: Sequence[str], precision: str = "auto", at_once: int = 0, budget: int = 0
    ) -> FeatureLoader:
        """These images' features, which stream if they exceed `budget`. `at_once` is the most images in one step."""
        distinct = list(dict.fromkeys(images))
        patches = dict(zip(distinct, store.patches(distinct).tolist(), strict=True))
        return FeatureLoader(store.read, patches, self.layout(precision), budget, max(at_once, _SCORED_AT_ONCE))

    def logits(self, heads: Tensor, store: FeatureStore, images: Sequence[str], precision: str = "fp32") -> np.ndarray:
        """Cached images under all the heads: [images, heads]. Each is read once, so only two batches are held."""
        return self.load(store, images).logits(self.pool(precision), heads, images).cpu().numpy()

    def own_logits(self, requests: Sequence[tuple[np.ndarray, Sequence[str]]], store: FeatureStore) -> list[np.ndarray]:
        """Each head on its own cached images."""
        heads = [(compute.upload(head, self.device), images) for head, images in requests]
        return own_logits(heads, self.pool("fp32"), self.passes(store))

    def extract(
        self, files: Iterable[ImageFile], failed: Failed, settings: CacheSettings
    ) -> Iterator[tuple[ImageFile, Tensor]]:
        """Each readable file's features [patches, width], in order. They are not cached."""
        self._extractor = self._extractor or Extractor.load(self.base, self.max_seqlen, settings, self._local)
        for batch, features, _ in self._extractor.features(files, failed):
            for image, own in zip(batch, features.split([image.patches for image in batch]), strict=True):
                if own.isfinite().all():
                    yield image.file, own
                else:
                    failed(image.file, Unavailable("the base gives it features that are not finite"))

    def logits_of_features(self, heads: Tensor, features: Tensor, precision: str = "fp32") -> np.ndarray:
        """One image's features from `extract` under all the heads: [heads]."""
        if precision not in self._unfolded:
            self._unfolded[precision] = UnfoldedPool(self.pool(precision))
        return self._unfolded[precision].logits(heads, features).cpu().numpy()


@phases.timed("validation")
def own_logits(requests: Sequence[tuple[Tensor, Sequence[str]]], pool: Pool, passes: Passes) -> list[np.ndarray]:
    """Each head [rows, pooled] on its own images, in float32 as all published scores are."""
    if not requests:
        return []
    heads = torch.stack([head for head, _ in requests])
    pool = pool.in_type(torch.float32)

    def logits(asked: Asked) -> Tensor:
        own = heads[asked.requests]
        x = pool.pooled(own[:, :, 0], asked.batch)[:, 0]
        return pool.architecture.logit((x[:, :, None] * own[:, :, 1:]).sum(3))

    return [own.cpu().numpy() for own in passes.run([images for _, images in requests], logits, decoded=True)]


def where_intact(score: Callable[[Sequence[str]], Iterable[T]], images: Sequence[str]) -> dict[str, T]:
    """Each image's result by hash, without those whose features are damaged. For commands that only read the cache."""
    try:
        return dict(zip(images, score(images), strict=True)) if images else {}
    except Damaged as error:
        if len(images) == 1:
            log.warning("%s, so the cached features of that image are not used", error)
            return {}
    half = len(images) // 2
    return where_intact(score, images[:half]) | where_intact(score, images[half:])
