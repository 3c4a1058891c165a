"""The gate: a new head is held back only if it is clearly worse than the published one, or the base's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from scipy.special import entr

from jtp_dist import metrics
from jtp_dist.features.cache import FeatureCache
from jtp_dist.release.calibration import Sample
from jtp_dist.storage.documents import Document, digest
from jtp_dist.workspace.checkpoints import BUILT_IN_LOGITS, Checkpoint
from jtp_dist.workspace.paths import Workspace

if TYPE_CHECKING:
    from jtp_dist.features.scorer import Scorer

_BASELINE_FILE = "rival.json"
_CONFIDENCE = 0.95
_LEAST_OF_A_CLASS = 10
# Of the loss of a head that knows only the prevalence. Two nearly perfect heads differ surely, but by nothing of note.
_MARGIN = 0.05


class BaselineScores(Document):
    """A published head's logits on a new head's drawn validation images."""

    match: str  # A digest of the head and the images.
    logits: list[float]


@dataclass(frozen=True)
class Verdict:
    held_because: str | None = None
    warning: str | None = None


def stored_baseline(workspace: Workspace, new: Checkpoint, published: Checkpoint) -> BaselineScores | None:
    """The scores that `score_baselines` saved for this pair of heads, if it has."""
    scores = BaselineScores.read_if_intact(workspace.run(new.record.tag, new.record.key) / _BASELINE_FILE)
    return scores if scores and scores.match == _match(new, published) else None


def score_baselines(pairs: Sequence[tuple[Checkpoint, Checkpoint]], cache: FeatureCache, scorer: "Scorer") -> None:
    """Store the baseline of each new and published head that has none yet, unless one of its images is gone."""
    pairs = [pair for pair in pairs if not stored_baseline(cache.workspace, *pair)]
    images = [new.split("validation").drawn.images for new, _ in pairs]

    def score() -> None:
        whole = [number for number, own in enumerate(images) if cache.store.has(own).all()]
        requests = [(pairs[number][1].head, images[number]) for number in whole]
        for number, logits in zip(whole, scorer.own_logits(requests, cache.store), strict=True):
            new, published = pairs[number]
            scores = BaselineScores(match=_match(new, published), logits=logits.tolist())
            scores.write(cache.workspace.run(new.record.tag, new.record.key) / _BASELINE_FILE)

    cache.with_repair([image for own in images for image in own], score)


def _match(new: Checkpoint, published: Checkpoint) -> str:
    return digest(xxhash.xxh3_128_hexdigest(published.head.tobytes()), new.split("validation").drawn.images)


def judge(new: Checkpoint, published: Checkpoint, baseline: BaselineScores) -> Verdict:
    """A paired, one-sided bootstrap on per-image loss, over the images that neither head was trained on."""
    split = new.split("validation").drawn
    excluded = {*published.split("train").images, *new.record.unfair}
    fair = np.array([image not in excluded for image in split.images], bool)
    labels = split.labels[fair]
    if (least := min(int(labels.sum()), int((1 - labels).sum()))) < _LEAST_OF_A_CLASS:
        return Verdict(warning=f"promoted without the gate: one class has only {least} images to compare the heads on")
    ours, theirs = (metrics.losses(logits[fair], labels) for logits in (split.logits, np.array(baseline.logits)))
    weights = split.weights[fair]
    margin = 0.0
    if (library := new.record.library) and new.candidate.solved_loss is not None:  # It was calibrated for that library.
        weights = metrics.class_weights(labels, library.positive, library.negative, weights)
        prevalence = library.positive / (library.positive + library.negative)
        margin = _MARGIN * (entr(prevalence) + entr(1 - prevalence))
    weights = weights / weights.mean()
    # Differences of rounding alone, as between two runs of one head, are no evidence.
    excess = weights * np.where(abs(ours - theirs) > 1e-4, ours - theirs, 0)
    if metrics.share_of_resamples_above_zero(excess, new.record.seed) < _CONFIDENCE or excess.mean() < margin:
        return Verdict()
    return Verdict(
        f"the new head's loss is {np.mean(weights * ours):.3f} and the published one's "
        f"{np.mean(weights * theirs):.3f}, on {len(labels)} validation images"
    )


def judge_against_built_in(new: Checkpoint) -> Verdict:
    """The same test on how they rank, since the base's own head was calibrated for another library."""
    if BUILT_IN_LOGITS not in new.arrays:
        return Verdict()
    scored = new.calibration
    weight = Sample(scored, new.record.library or scored.counts, smooth=False).negative_weight
    ours, theirs = (
        metrics.precisions_at_positives(logits, scored.labels, weight)
        for logits in (scored.logits, new.arrays[BUILT_IN_LOGITS])
    )
    if len(ours) < 2 or metrics.share_of_resamples_above_zero(theirs - ours, new.record.seed) < _CONFIDENCE:
        return Verdict()
    return Verdict(f"the new head's average precision is {ours.mean():.3f} and the built-in one's {theirs.mean():.3f}")
