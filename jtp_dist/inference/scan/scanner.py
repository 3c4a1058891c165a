"""One rank's share of a scan: heads on cached features, with the cache filled and repaired on the way."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.features.cache import FeatureCache
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scan.findings import Findings, RankResult
from jtp_dist.inference.scan.work import CHUNK, LabelState, ScanWork
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.model.extension import THRESHOLDS
from jtp_dist.release.calibration import NEVER, choose_threshold
from jtp_dist.runtime import progress, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.solved_head import left_out_logits

log = logging.getLogger(__name__)
T = TypeVar("T")

_LEAST_TO_REFIT = 10  # Training images of each class.
_SCORED, _REFITTED = "images scored", "tags refitted"


class Scanner:
    def __init__(self, published: ServedHeads, work: ScanWork, local: LocalRank) -> None:
        store = published.feature_store(published.manifest.cache.bits)
        self._work = work
        self._unreadable: dict[str, str] = {}
        self.cache = FeatureCache(
            store=store,
            workspace=published.release.workspace,
            settings=published.manifest.cache,
            open_base=lambda: published.base,
            max_seqlen=published.max_seqlen,
            local=local,
            paths=lambda: work,
        )
        self._scorer = published.scorer(local)
        heads = []
        thresholds = []
        for checkpoint in map(published.checkpoint, work.tags):
            stop.check()
            heads.append(checkpoint.head)
            thresholds.append(published.calibration(checkpoint).threshold)
        self._heads = self._scorer.upload(heads)
        self._thresholds = np.array(thresholds)

    def fill(self, rank: int) -> dict[str, str]:
        """Extract this rank's share of what the cache lacks. Returns the files that could not be had, with why."""
        self.cache.fill(self._work.to_extract(rank))
        return self.cache.unavailable

    def skip(self, unavailable: dict[str, str]) -> None:
        """Leave out the images that another rank could not read."""
        self.cache.unavailable |= unavailable

    @torch.no_grad()
    def scan(self, rank: int, ranks: int, top: int) -> RankResult:
        findings = Findings.empty(len(self._work.tags), top)
        self.cache.store.refresh()
        chunks = range(rank, self._work.chunks, ranks)
        progress.expect(_SCORED, sum(min(CHUNK, len(self._work) - chunk * CHUNK) for chunk in chunks))
        scored = sum(self._scan_chunk(chunk, findings) for chunk in chunks)
        tags = self._work.refitted_tags()[rank::ranks]
        progress.expect(_REFITTED, len(tags))
        for tag in tags:
            self._scan_training_images(tag, findings)
            progress.advance(_REFITTED)
        path = self._work.folder / f"findings-{rank}.safetensors"
        findings.write(path)
        return RankResult(path, scored, len(set(self.cache.extracted)), self._unreadable)

    def _scan_chunk(self, chunk: int, findings: Findings) -> int:
        """Returns how many images were scored."""
        numbers, states = self._work.chunk(chunk)
        present, logits = self._cached(numbers, self._logits)
        for image in hex_hashes(self._work.images.hashes[numbers[~present]]):
            self._unreadable[self._work[image]] = self.cache.store.rejected.get(image) or self.cache.unavailable[image]
        if logits is not None:
            tags = np.arange(len(self._heads))
            findings.judge(tags, numbers[present, None], states[present], logits, self._thresholds, refitted=False)
        progress.advance(_SCORED, len(numbers))
        return int(present.sum())

    def _logits(self, images: Sequence[str]) -> np.ndarray:
        """[images, tags], in float32 as the published scores are."""
        return self._scorer.logits(self._heads, self.cache.store, images)

    def _scan_training_images(self, tag: int, findings: Findings) -> None:
        """A head has learnt its training images' wrong labels too, so weights that have not seen one judge it."""
        pool = self._scorer.pool("fp32")
        head = self._heads[tag]

        def pooled(images: Sequence[str]) -> Tensor:
            features = self._scorer.load(self.cache.store, images)
            batches = features.batches(features.numbers(images))
            return torch.cat([pool.pooled(head[None, :1], batch)[0, :, 0] for batch in batches])

        training = self._work.training_images(tag)
        present, x = self._cached(training["image"], pooled)
        if x is None:
            return
        name = self._work.tags[tag]
        training = training[present]
        labels = (training["state"] == LabelState.POSITIVE).astype(np.uint8)
        if refitted := bool(np.bincount(labels, minlength=2).min() >= _LEAST_TO_REFIT):
            logits = left_out_logits(x, labels)
            table = metrics.soft_confusion(logits, labels, metrics.thresholds(THRESHOLDS))
            threshold = choose_threshold(table) or NEVER
        else:
            log.warning("%s has too few training images to refit, so its head judges labels that it has learnt", name)
            logits = pool.architecture.logit(x @ head[1:].T).cpu().numpy()
            threshold = self._thresholds[tag]
        state = np.where(training["corrected"], LabelState.IGNORED, training["state"])
        findings.judge(tag, training["image"], state, logits, threshold, refitted)

    def _cached(self, numbers: np.ndarray, use: Callable[[Sequence[str]], T]) -> tuple[np.ndarray, T | None]:
        """A mask of those of these images that the cache can have, and `use` of them if there are any."""
        hashes = self._work.images.hashes[numbers]

        def attempt() -> tuple[np.ndarray, T | None]:
            present = self.cache.store.has(hashes)
            return present, use(hex_hashes(hashes[present])) if present.any() else None

        return self.cache.with_repair(hex_hashes(hashes), attempt)
