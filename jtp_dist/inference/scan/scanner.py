"""One rank's share of a scan: heads on cached features, with the cache filled and mended on the way."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.errors import Damaged
from jtp_dist.features.store import FeatureStore
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scan.findings import Findings
from jtp_dist.inference.scan.label_matrix import LabelMatrix, LabelState
from jtp_dist.model.architecture import Architecture
from jtp_dist.runtime import progress, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages.opened_plan import PartProgress
from jtp_dist.stages.worker import Worker
from jtp_dist.training.loop import score
from jtp_dist.training.solve import solve_outputs

log = logging.getLogger(__name__)
T = TypeVar("T")

# Chunks are cut before they are dealt out, so the number of ranks changes no batch.
CHUNK = 128
# At the published sizes, an image's keys and values cost as much as 64 folded rounds of attention.
MOST_FOLDED = 32
FOLDS = 5
_LEAST_TO_REFIT = 2 * FOLDS  # Training images of each class.
_MENDINGS = 3
_SCORED, _REFITTED = "images scored", "tags refitted"


class Scanner:
    def __init__(
        self, published: ServedHeads, matrix: LabelMatrix, store: FeatureStore, local: LocalRank, refit: bool
    ) -> None:
        self._published, self._matrix, self._store, self._done = published, matrix, store, PartProgress()
        self._worker = Worker(published.manifest, published.base, store, published.max_seqlen, local)
        self._paths = dict(zip(matrix.images, matrix.paths, strict=True))
        numbers = {image: number for number, image in enumerate(matrix.images)}
        heads, thresholds = [], []
        self._trained_on = np.zeros((len(matrix.tags), -(-len(numbers) // 8)), np.uint8)  # Packed bits.
        for tag, checkpoint in enumerate(map(published.checkpoint, matrix.tags)):
            stop.check()
            heads.append(checkpoint.head)
            thresholds.append(published.threshold(checkpoint))
            if refit:
                trained_on = np.zeros(len(numbers), bool)
                trained_on[[numbers[image] for image in checkpoint.split("train").images if image in numbers]] = True
                self._trained_on[tag] = np.packbits(trained_on)
        self._heads, self._thresholds = torch.from_numpy(np.stack(heads)).to(self._worker.device), np.array(thresholds)

    def fill(self, images: Sequence[str]) -> dict[str, str]:
        """Extract what the cache lacks of these images. Returns the files that could not be had so far, with why."""
        missing = [image for image in self._store.missing(images) if image not in self._done.lacking]
        self._worker.extract(missing, self._paths, self._done)
        return self._done.lacking

    def skip(self, lacking: dict[str, str]) -> None:
        """Images that another rank could not read."""
        self._done.lacking |= lacking

    @torch.no_grad()
    def scan(self, rank: int, ranks: int, top: int) -> Findings:
        matrix, findings = self._matrix, Findings.empty(len(self._matrix.tags), top)
        self._store.refresh()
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
        findings.extracted.update(self._done.extracted)
        return findings

    def _scan_chunk(self, chunk: np.ndarray, findings: Findings) -> None:
        images, logits = self._cached(chunk, self._logits)
        for image in (self._matrix.images[number] for number in np.setdiff1d(chunk, images)):
            findings.unreadable[image] = self._store.rejected.get(image) or self._done.lacking[image]
        if logits is None:
            return
        tags, rows = np.arange(len(self._heads)), images[:, None]
        trained_on = (self._trained_on[tags, rows >> 3] >> (7 - (rows & 7))) & 1
        state = np.where(trained_on, LabelState.IGNORED, self._matrix.state(tags, rows))
        findings.judge(tags, rows, state, logits, self._thresholds, refitted=False)
        findings.scored += len(images)

    def _logits(self, images: Sequence[str]) -> np.ndarray:
        """[images, tags], in float32 as the published scores are."""
        trainer = self._worker.trainer
        features = trainer.features(images, trainer.frozen())
        if len(self._heads) <= MOST_FOLDED:
            return score(trainer.frozen().float32_pool, features, self._heads, images).cpu().numpy()
        pool, logits = trainer.frozen("fp32").unfolded, []
        for image in (image for batch in features.batches(features.numbers(images)) for image in batch.images()):
            stop.check()
            logits.append(pool.logits(self._heads, image))
        return torch.stack(logits).cpu().numpy()

    def _scan_training_images(self, tag: int, findings: Findings) -> None:
        """A head has learnt its training images' wrong labels too, so weights that have not seen one judge it."""
        frozen, head = self._worker.trainer.frozen(), self._heads[tag]

        def pooled(images: Sequence[str]) -> Tensor:
            features = self._worker.trainer.features(images, frozen)
            batches = features.batches(features.numbers(images))
            return torch.cat([frozen.float32_pool.pooled(head[None, :1], batch)[0, :, 0] for batch in batches])

        trained_on = np.flatnonzero(np.unpackbits(self._trained_on[tag]))
        images, x = self._cached(trained_on[self._matrix.state(tag, trained_on) != LabelState.IGNORED], pooled)
        if x is None:
            return
        name, state, architecture = (
            self._matrix.tags[tag],
            self._matrix.state(tag, images),
            frozen.float32_pool.architecture,
        )
        labels = (state == LabelState.POSITIVE).astype(np.uint8)
        if refitted := bool(np.bincount(labels, minlength=2).min() >= _LEAST_TO_REFIT):
            logits = _out_of_fold(x, labels, architecture)
            thresholds = self._published.release.state.listed[name].validation_thresholds
            threshold, _ = metrics.best_threshold(logits, labels, thresholds)
        else:
            log.warning("%s has too few training images to refit, so its head judges labels that it has learnt", name)
            logits, threshold = _read_out(x, head[1:], architecture), self._thresholds[tag]
        findings.judge(tag, images, state, logits, threshold, refitted)

    def _cached(self, numbers: np.ndarray, use: Callable[[Sequence[str]], T]) -> tuple[np.ndarray, T | None]:
        """Those of these images that the cache can have, and `use` of them if there are any."""
        images = [self._matrix.images[number] for number in numbers]

        def attempt() -> tuple[np.ndarray, T | None]:
            self.fill(images)
            present = [image for image in images if image in self._store]
            return numbers[np.array([i in self._store for i in images], bool)], use(present) if present else None

        for _ in range(_MENDINGS):
            try:
                return attempt()
            except Damaged as error:
                log.warning("%s; making it again", error)
            self._store.drop_damaged(images)
            self._store.refresh()
        return attempt()


def _out_of_fold(x: Tensor, labels: np.ndarray, architecture: Architecture) -> np.ndarray:
    """Logits of pooled vectors [images, pooled], each from output weights that were solved on the other folds."""
    folds, logits = np.empty(len(labels), np.int64), np.empty(len(labels), np.float32)
    folds[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % FOLDS
    targets = torch.from_numpy(labels).to(x)
    for fold in range(FOLDS):
        stop.check()
        held = torch.from_numpy(folds == fold).to(x.device)
        outputs, _ = solve_outputs(x[~held], targets[~held], architecture)
        logits[folds == fold] = _read_out(x[held], outputs, architecture)
    return logits


def _read_out(x: Tensor, outputs: Tensor, architecture: Architecture) -> np.ndarray:
    return architecture.logit(x @ outputs.T).cpu().numpy()
