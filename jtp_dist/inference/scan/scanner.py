"""One rank's share of a scan: heads on cached features, with the cache filled and repaired on the way."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.store import FeatureStore
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scan.findings import Findings
from jtp_dist.inference.scan.label_matrix import LabelMatrix, LabelState
from jtp_dist.model.extension import THRESHOLDS
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.release.calibration import NEVER, choose_threshold
from jtp_dist.runtime import progress, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.packs import PackTrainer
from jtp_dist.training.solved_head import left_out_logits

log = logging.getLogger(__name__)
T = TypeVar("T")

# Chunks are cut before they are dealt out, so the number of ranks changes no batch.
CHUNK = 128
# At the published sizes, an image's keys and values cost as much as 64 folded rounds of attention.
MOST_FOLDED = 32
_LEAST_TO_REFIT = 10  # Training images of each class.
_SCORED, _REFITTED = "images scored", "tags refitted"


class Scanner:
    def __init__(
        self, published: ServedHeads, matrix: LabelMatrix, store: FeatureStore, local: LocalRank, refit: bool
    ) -> None:
        self._published = published
        self._matrix = matrix
        paths = dict(zip(matrix.images, matrix.paths, strict=True))
        self.cache = FeatureCache(
            store=store,
            manifest=published.manifest,
            open_base=lambda: published.base,
            max_seqlen=published.max_seqlen,
            local=local,
            paths=lambda: paths,
        )
        self._trainer = PackTrainer.on(local, published.base, store, published.max_seqlen, published.manifest.train)
        numbers = {image: number for number, image in enumerate(matrix.images)}
        heads, thresholds = [], []
        self._trained_on = np.zeros((len(matrix.tags), -(-len(numbers) // 8)), np.uint8)  # Packed bits.
        for tag, checkpoint in enumerate(map(published.checkpoint, matrix.tags)):
            stop.check()
            heads.append(checkpoint.head)
            thresholds.append(published.calibration(checkpoint).threshold)
            if refit:
                trained_on = np.zeros(len(numbers), bool)
                trained_on[[numbers[image] for image in checkpoint.split("train").images if image in numbers]] = True
                self._trained_on[tag] = np.packbits(trained_on)
        self._heads, self._thresholds = torch.from_numpy(np.stack(heads)).to(self._trainer.device), np.array(thresholds)

    def fill(self, images: Sequence[str]) -> dict[str, str]:
        """Extract what the cache lacks of these images. Returns the files that could not be had so far, with why."""
        self.cache.fill(images)
        return self.cache.unavailable

    def skip(self, unavailable: dict[str, str]) -> None:
        """Leave out the images that another rank could not read."""
        self.cache.unavailable |= unavailable

    @torch.no_grad()
    def scan(self, rank: int, ranks: int, top: int) -> Findings:
        matrix, findings = self._matrix, Findings.empty(len(self._matrix.tags), top)
        self.cache.store.refresh()
        everything = np.arange(len(matrix.images))
        chunks = [everything[at : at + CHUNK] for at in range(0, len(everything), CHUNK)][rank::ranks]
        progress.expect(_SCORED, sum(map(len, chunks)))
        for chunk in chunks:
            self._scan_chunk(chunk, findings)
            progress.advance(_SCORED, len(chunk))
        tags = np.flatnonzero(self._trained_on.any(1))[rank::ranks].tolist()
        progress.expect(_REFITTED, len(tags))
        for tag in tags:
            self._scan_training_images(tag, findings)
            progress.advance(_REFITTED)
        findings.extracted.update(self.cache.extracted)
        return findings

    def _scan_chunk(self, chunk: np.ndarray, findings: Findings) -> None:
        images, logits = self._cached(chunk, self._logits)
        for image in (self._matrix.images[number] for number in np.setdiff1d(chunk, images)):
            findings.unreadable[image] = self.cache.store.rejected.get(image) or self.cache.unavailable[image]
        if logits is None:
            return
        tags, rows = np.arange(len(self._heads)), images[:, None]
        trained_on = (self._trained_on[tags, rows >> 3] >> (7 - (rows & 7))) & 1
        state = np.where(trained_on, LabelState.IGNORED, self._matrix.state(tags, rows))
        findings.judge(tags, rows, state, logits, self._thresholds, refitted=False)
        findings.scored += len(images)

    @cached_property
    def _unfolded(self) -> UnfoldedPool:
        return UnfoldedPool(self._trainer.pool().float32)

    def _logits(self, images: Sequence[str]) -> np.ndarray:
        """[images, tags], in float32 as the published scores are."""
        features = self._trainer.features(images)
        if len(self._heads) <= MOST_FOLDED:
            return features.logits(self._trainer.pool().float32, self._heads, images).cpu().numpy()
        logits = []
        for image in (image for batch in features.batches(features.numbers(images)) for image in batch.images()):
            stop.check()
            logits.append(self._unfolded.logits(self._heads, image))
        return torch.stack(logits).cpu().numpy()

    def _scan_training_images(self, tag: int, findings: Findings) -> None:
        """A head has learnt its training images' wrong labels too, so weights that have not seen one judge it."""
        pool = self._trainer.pool().float32
        head = self._heads[tag]

        def pooled(images: Sequence[str]) -> Tensor:
            features = self._trainer.features(images)
            batches = features.batches(features.numbers(images))
            return torch.cat([pool.pooled(head[None, :1], batch)[0, :, 0] for batch in batches])

        trained_on = np.flatnonzero(np.unpackbits(self._trained_on[tag]))
        images, x = self._cached(trained_on[self._matrix.state(tag, trained_on) != LabelState.IGNORED], pooled)
        if x is None:
            return
        name = self._matrix.tags[tag]
        state = self._matrix.state(tag, images)
        labels = (state == LabelState.POSITIVE).astype(np.uint8)
        if refitted := bool(np.bincount(labels, minlength=2).min() >= _LEAST_TO_REFIT):
            logits = left_out_logits(x, labels)
            table = metrics.soft_confusion(logits, labels, metrics.thresholds(THRESHOLDS))
            threshold = choose_threshold(table) or NEVER
        else:
            log.warning("%s has too few training images to refit, so its head judges labels that it has learnt", name)
            logits = pool.architecture.logit(x @ head[1:].T).cpu().numpy()
            threshold = self._thresholds[tag]
        findings.judge(tag, images, state, logits, threshold, refitted)

    def _cached(self, numbers: np.ndarray, use: Callable[[Sequence[str]], T]) -> tuple[np.ndarray, T | None]:
        """Those of these images that the cache can have, and `use` of them if there are any."""
        images = [self._matrix.images[number] for number in numbers]

        def attempt() -> tuple[np.ndarray, T | None]:
            present = [image for image in images if image in self.cache.store]
            return numbers[np.array([i in self.cache.store for i in images], bool)], use(present) if present else None

        return self.cache.with_repair(images, attempt)
