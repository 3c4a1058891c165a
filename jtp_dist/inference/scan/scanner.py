"""One rank's work in a scan: heads on cached features, with the cache filled and repaired on the way."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from jtp_dist.features.cache import FeatureCache
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scan.findings import FINDING, disagreements
from jtp_dist.runtime import stop
from jtp_dist.runtime.world import LocalRank


@dataclass(frozen=True)
class Chunk:
    paths: dict[str, str]  # Each image's file, by hash.
    numbers: np.ndarray  # The images' numbers in the library.
    states: np.ndarray | None = None  # Their LabelStates [images, tags]. Without these they are only extracted.


@dataclass(frozen=True)
class ChunkResult:
    findings: np.ndarray
    extracted: int
    unreadable: dict[str, str]  # Reasons, by hash.


class Scanner:
    def __init__(self, published: ServedHeads, tags: list[str], local: LocalRank) -> None:
        self._paths: dict[str, str] = {}
        self._cache = FeatureCache(
            store=published.feature_store(published.manifest.cache.bits),
            workspace=published.release.workspace,
            settings=published.manifest.cache,
            open_base=lambda: published.base,
            max_seqlen=published.max_seqlen,
            local=local,
            paths=lambda: self._paths,
        )
        self._scorer = published.scorer(local)
        heads, thresholds = published.heads(tags)
        self._heads = self._scorer.upload(heads)
        self.thresholds = np.array(thresholds)

    def work(self, chunk: Chunk) -> list[ChunkResult]:
        stop.check()
        cache = self._cache
        images = list(chunk.paths)
        self._paths = chunk.paths
        cache.extracted.clear()
        if cache.store.missing(images):  # Another rank may have extracted them.
            cache.store.refresh()
        findings = cache.with_repair(images, lambda: self._findings(chunk))
        lacking = compress(images, ~cache.store.has(images))
        unreadable = {image: cache.store.rejected.get(image) or cache.unavailable[image] for image in lacking}
        return [ChunkResult(findings, len(set(cache.extracted)), unreadable)]

    def _findings(self, chunk: Chunk) -> np.ndarray:
        store = self._cache.store
        present = store.has(list(chunk.paths))
        if chunk.states is None or not present.any():
            return np.zeros(0, FINDING)
        logits = self._scorer.logits(self._heads, store, list(compress(chunk.paths, present)))
        tags = np.arange(len(self._heads))
        return disagreements(tags, chunk.numbers[present, None], chunk.states[present], logits, self.thresholds)
