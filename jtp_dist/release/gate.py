"""The gate: a new head is held back only if it is clearly worse than the published one, or the base's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from scipy.special import entr

from jtp_dist import metrics
from jtp_dist.features.cache import FeatureCache
from jtp_dist.release.calibration import NEVER, Sample, calibration_sample, choose_threshold
from jtp_dist.storage.documents import Document, digest
from jtp_dist.workspace.checkpoints import BUILT_IN_LOGITS, Checkpoint, LabelledImages
from jtp_dist.workspace.paths import Workspace

if TYPE_CHECKING:
    from jtp_dist.features.scorer import Scorer

_BASELINE_FILE = "rival.json"
_CONFIDENCE = 0.95
_CONFIDENCE_ON_ACCEPTED_LABELS = 0.99
_LEAST_TO_VALIDATE = 10  # Images of a class. With fewer, the heads are compared on their left-out scores.
_LEAST_OF_A_CLASS = 5
# Of the loss of a head that knows only the prevalence. Two nearly perfect heads differ surely, but by nothing of note.
_MARGIN = 0.05
_LEAST_KEPT = 0.8  # Of the published head's precision times recall, on its own labels.
_RESAMPLES = 2000


class BaselineScores(Document):
    """A published head's logits on a new head's compared images."""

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
    images = [_compared(new).images for new, _ in pairs]

    def score() -> None:
        whole = [number for number, own in enumerate(images) if cache.store.has(own).all()]
        requests = [(pairs[number][1].head, images[number]) for number in whole]
        for number, logits in zip(whole, scorer.own_logits(requests, cache.store), strict=True):
            new, published = pairs[number]
            scores = BaselineScores(match=_match(new, published), logits=logits.tolist())
            scores.write(cache.workspace.run(new.record.tag, new.record.key) / _BASELINE_FILE)

    cache.with_repair([image for own in images for image in own], score)


def _match(new: Checkpoint, published: Checkpoint) -> str:
    return digest(xxhash.xxh3_128_hexdigest(published.head.tobytes()), _compared(new).images)


def _compared(new: Checkpoint) -> LabelledImages:
    validation = new.split("validation").drawn
    counts = validation.counts
    return validation if min(counts.positive, counts.negative) >= _LEAST_TO_VALIDATE else new.calibration.drawn


def _held_out_logits(published: Checkpoint, images: Sequence[str], baseline: BaselineScores) -> np.ndarray:
    """The published head's logits as though it had not been trained on these images, or NaN where that is unknown."""
    scored = published.calibration
    logits = dict(zip(images, baseline.logits, strict=True))
    held_out = dict(zip(scored.drawn.images, scored.drawn.logits.tolist(), strict=True))
    never_solved_on = set(scored.images) - held_out.keys()
    logits |= {image: held_out.get(image, np.nan) for image in {*published.split("train").images} - never_solved_on}
    return np.array([logits[image] for image in images])


def judge(new: Checkpoint, published: Checkpoint, baseline: BaselineScores) -> Verdict:
    """A paired, one-sided bootstrap on per-image loss under today's labels, by both heads' held-out scores."""
    split = _compared(new)
    logits = (
        split.logits - new.candidate.lift,
        _held_out_logits(published, split.images, baseline) - published.candidate.lift,
    )
    fair = ~split.among(set(new.record.unfair)) & ~np.isnan(logits[1])
    labels = split.labels[fair]
    if (least := min(int(labels.sum()), int((1 - labels).sum()))) < _LEAST_OF_A_CLASS:
        return Verdict(warning=f"promoted without the gate: one class has only {least} images to compare the heads on")
    ours, theirs = (metrics.losses(own[fair], labels) for own in logits)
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
        f"{np.mean(weights * theirs):.3f}, on {len(labels)} held-out images"
    )


def judge_on_accepted_labels(new: Checkpoint, published: Checkpoint) -> Verdict:
    """Hold a head that is clearly worse under the published head's labels, on the images that both have held out.

    Today's labels would pass a head that has learnt a bad import. The measure is precision times recall at each head's
    own threshold, whose ratio between two heads does not depend on how many labels are missing (Lee and Liu, 2003).
    """
    then, today, library = published.calibration, new.calibration, published.record.library
    then = then.where(then.among(set(today.images).difference(new.answers.images)))
    positives = np.count_nonzero(then.labels)
    # Format 1 recorded no library, and chose its thresholds for none.
    if library is None or positives < _LEAST_OF_A_CLASS or then.labels.all():
        return Verdict()
    # Another prevalence moves the threshold, so the published head also competes at the one that it would have today.
    ours, theirs = calibration_sample(new), calibration_sample(published)
    samples = ours, theirs, replace(theirs, labelled=ours.library)
    thresholds = [choose_threshold(sample.table()) or NEVER for sample in samples]
    by_image = dict(zip(today.images, today.logits.tolist(), strict=True))
    logits = np.stack([[by_image[image] for image in then.images], then.logits, then.logits], 1)
    # Each image falls into one cell of its label and the three decisions, so the bootstrap draws the cells' counts.
    outcomes = np.column_stack([then.labels, metrics.probabilities(logits) >= thresholds])
    cells, counts = np.unique(outcomes, axis=0, return_counts=True)
    resampled = np.random.default_rng(new.record.seed).multinomial(counts.sum(), counts / counts.sum(), _RESAMPLES)
    hits, false_alarms = ((np.vstack([counts, resampled]) * (cells[:, 0] == label)) @ cells[:, 1:] for label in (1, 0))
    negative_weight = library.negative / (len(then.labels) - positives) * positives / library.positive
    merits = hits**2 / (hits + negative_weight * false_alarms).clip(1)
    new_merit, old_merit = merits[:, 0], merits[:, 1:].min(1)
    confidence = np.mean(new_merit[1:] < old_merit[1:])
    if new_merit[0] >= _LEAST_KEPT * old_merit[0] or confidence < _CONFIDENCE_ON_ACCEPTED_LABELS:
        return Verdict()
    return Verdict(
        f"by the labels that were last accepted, the new head finds {hits[0, 0]} of {positives} positives and tags "
        f"{false_alarms[0, 0]} negatives, where the published one finds {hits[0, 1]} and tags {false_alarms[0, 1]}. "
        "Check the labels that came since, or give --accept-labels if the tag now means something else"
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
