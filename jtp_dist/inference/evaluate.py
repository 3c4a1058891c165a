"""Measure the current heads' validation metrics at other resolutions. The cache is neither read nor written."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.inference.published import ServedHeads
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.extension import THRESHOLDS
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import NEVER, choose_threshold
from jtp_dist.runtime import progress
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.checkpoints import Counts, LabelledImages
from jtp_dist.workspace.report import BadImage, Metrics

SEQLENS = range(64, 2049)  # The numbers of patches that the clients allow.


class SeqlenMetrics(Metrics):
    """A tag's metrics at one resolution and the published threshold. They are None if a class has no images left."""

    validation: Counts
    best_threshold: float | None = None  # The threshold that calibration at this resolution would choose.
    best_cti: float | None = None  # The CTI at `best_threshold`.


class Evaluation(FrozenModel):
    release: int
    max_seqlen: int  # The resolution at which the release was trained.
    seqlens: list[int]
    tags: dict[str, dict[int, SeqlenMetrics]]
    gone: list[BadImage]


def evaluate(manifest: Manifest, seqlens: Sequence[int], tags: Sequence[str] = (), device: str = "auto") -> Evaluation:
    if outside := [seqlen for seqlen in seqlens if seqlen not in SEQLENS]:
        raise InputError(f"--seqlen {outside[0]}: the clients allow {SEQLENS[0]} to {SEQLENS[-1]} patches.")
    published = ServedHeads.open(manifest, tags)
    seqlens = sorted(set(seqlens))
    heads = []
    splits = []
    thresholds = []
    for checkpoint in map(published.checkpoint, published.tags):
        heads.append(checkpoint.head)
        splits.append(checkpoint.fair("validation"))
        thresholds.append(published.calibration(checkpoint).threshold)
    logits, gone = _score(published, heads, splits, seqlens, device)
    return Evaluation(
        release=published.release.number,
        max_seqlen=published.max_seqlen,
        seqlens=seqlens,
        tags={
            tag: {n: _measure(published, tag, splits[at], logits[at, n], thresholds[at]) for n in seqlens}
            for at, tag in enumerate(published.tags)
        },
        gone=gone,
    )


def _score(
    published: ServedHeads,
    heads: Sequence[np.ndarray],
    splits: Sequence[LabelledImages],
    seqlens: Sequence[int],
    device: str,
) -> tuple[dict[tuple[int, int], dict[str, float]], list[BadImage]]:
    """Return the logits, by (head number, seqlen) and then by image hash, and the images that cannot be read."""
    from jtp_dist.features.extraction import ImageFile
    from jtp_dist.inference.scorer import Scorer

    heads_by_image = defaultdict[ImageFile, list[int]](list)
    paths = published.release.paths
    for number, split in enumerate(splits):
        for image in split.images:
            heads_by_image[ImageFile(Path(paths.get(image, "")), image)].append(number)
    scorer = Scorer(published, heads, device)
    logits = defaultdict[tuple[int, int], dict[str, float]](dict)
    progress.reset()
    for seqlen in seqlens:
        scored, gone = scorer.score(heads_by_image, partial(scorer.features, max_seqlen=seqlen))
        if not scored:
            raise published.all_gone(gone)
        for (number, file), logit in scored.items():
            logits[number, seqlen][str(file.hash)] = logit
    return logits, gone


def _measure(
    published: ServedHeads, tag: str, split: LabelledImages, logits: dict[str, float], threshold: float
) -> SeqlenMetrics:
    present = split.where([image in logits for image in split.images])
    scored = replace(present, logits=np.array([logits[image] for image in present.images]))
    counts = scored.counts
    if not counts.positive or not counts.negative:
        return SeqlenMetrics(validation=counts)
    sample = head_metrics.in_library(scored, published.checkpoint(tag), published.release.state.tags[tag].prevalence)
    best = choose_threshold(sample.table_at(metrics.thresholds(THRESHOLDS))) or NEVER
    best_cti = head_metrics.measure(sample, best).cti
    measured = head_metrics.measure(sample, threshold)
    return SeqlenMetrics(validation=counts, best_threshold=round(best, 6), best_cti=best_cti, **dict(measured))
