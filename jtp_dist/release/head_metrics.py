"""What a checkpoint says of its head: the metrics to expect in the library, with their intervals, and warnings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from jtp_dist import metrics
from jtp_dist.missing_labels.stored import missing_labels
from jtp_dist.release.calibration import Calibration, Sample
from jtp_dist.release.intervals import intervals
from jtp_dist.workspace.checkpoints import Checkpoint, Counts, LabelledImages
from jtp_dist.workspace.report import Metrics

# Images of one class.
_FEW_TO_STEP = 50
_FEW_TO_JUDGE = 20
_WIDEST_INTERVAL = 0.5  # Of a precision that still tells something.
_STILL_FALLING = 0.002  # Validation loss in one epoch.
_MANY_NEAR_DUPLICATES = 0.1  # Of the held-out images.


def measured_on(checkpoint: Checkpoint) -> Literal["validation", "test"]:
    """The test images, which no choice has seen, if they hold both classes."""
    test = checkpoint.fair("test").counts
    return "test" if test.positive and test.negative else "validation"


def measured_sample(checkpoint: Checkpoint, calibration: Calibration, prevalence: float | None) -> Sample:
    """What the report's metrics come from. `prevalence` is today's, for a head that recorded no library."""
    if measured_on(checkpoint) == "validation" and checkpoint.record.library:
        return calibration.sample
    sample = in_library(checkpoint.fair(measured_on(checkpoint)), checkpoint, prevalence)
    return replace(sample, missing=missing_labels(checkpoint, "test"))


def in_library(scored: LabelledImages, checkpoint: Checkpoint, prevalence: float | None) -> Sample:
    """Any scored images, weighed up to the library that the head was trained for."""
    library = checkpoint.record.library or (Counts.at(prevalence, 10**6) if prevalence else scored.counts)
    return Sample(scored, library, smooth=False, lift=checkpoint.candidate.lift)


def measure(sample: Sample, threshold: float) -> Metrics:
    scored, library, missing = sample.scored, sample.library, sample.missing
    tp, fp, _, fn = sample.table_at(np.array([threshold]))[0]
    weights = metrics.class_weights(scored.labels, sample.labelled.positive, sample.labelled.negative)
    found: dict[str, Any] = {
        "loss": np.average(metrics.losses(scored.logits - sample.lift, scored.labels), weights=weights),
        "cti": tp / (tp + fp + fn),
        "threshold": threshold,
        "precision": tp / (tp + fp) if tp else 0.0,
        "recall": tp / library.positive,
        "average_precision": sample.average_precision,
        "false_positive_rate": fp / library.negative,
    } | ({"labelled_share": sample.labelled_share} if missing else {})
    for name, (low, high) in intervals(sample, threshold).items():
        found[f"{name}_interval"] = min(low, found[name]), max(high, found[name])
    low, high = found["precision_interval"]
    enough = min(scored.counts.positive, scored.counts.negative) >= _FEW_TO_JUDGE
    audited = missing.allowance.answers.audited if missing else 0
    return Metrics(
        **{name: np.round(value, 6).tolist() for name, value in found.items()},
        prevalence=library.positive / (library.positive + library.negative),
        measured=scored.counts,
        conclusive=bool(enough and (high - low <= _WIDEST_INTERVAL or not tp)),
        audited=audited,
        basis="audit" if audited else "estimate" if missing else "labels",
    )


def warnings_of(
    checkpoint: Checkpoint, calibration: Calibration, sample: Sample, found: Metrics, paths: Mapping[str, str]
) -> list[str]:
    """`found` are the metrics of `sample` at our threshold, and `paths` gives images' files by hash."""
    warnings = [calibration.warning, _of_metrics(calibration, sample, found), *_of_training(checkpoint)]
    record = checkpoint.record
    held_out = len(checkpoint.split(measured_on(checkpoint)).images)
    if record.near_duplicates > _MANY_NEAR_DUPLICATES * held_out:
        pairs = "; ".join(
            f"{paths.get(one) or one} and {paths.get(other) or other}" for one, other in record.near_duplicate_pairs
        )
        warnings.append(
            f"near-duplicates flatter its metrics: {record.near_duplicates} held-out images resemble a training image"
            + (f", such as {pairs}" if pairs else "")
        )
    return [warning for warning in warnings if warning]


def _of_metrics(calibration: Calibration, sample: Sample, found: Metrics) -> str | None:
    """The one most serious finding."""
    assert found.precision is not None and found.precision_interval
    counts = sample.scored.counts
    enough = min(counts.positive, counts.negative) >= _FEW_TO_JUDGE
    if enough and not metrics.beats_chance(sample.scored.logits, sample.scored.labels):
        return "it ranks held-out images no better than chance: check its labels, or add images"
    if calibration.client_threshold is None:
        return "clients never give it, since its precision stays under 0.1: add images, or check its labels"
    low, high = found.precision_interval
    if found.recall and found.precision < 0.5:
        return (
            f"it would give more wrong tags than right ones: its precision in the library is {found.precision:.2f} "
            f"({low:.2f} to {high:.2f}). Audit it in jtp-dist review, add images, or set min_precision"
        )
    if not found.conclusive and found.basis == "estimate":
        return (
            f"its precision lies between {low:.2f} and {high:.2f}, as labels may be missing: audit it in jtp-dist "
            f"review{'' if enough else ', or add images'}"
        )
    if not found.conclusive:
        cure = "raise library_negatives" if enough and sample.negative_weight > 2 else "add images"
        return (
            f"too few images to tell its precision, which lies between {low:.2f} and {high:.2f}: "
            f"it was measured on {counts.positive} positives and {counts.negative} negatives, so {cure}"
        )
    return None


def _of_training(checkpoint: Checkpoint) -> list[str]:
    candidate, warnings = checkpoint.candidate, []
    best, last = candidate.best, candidate.history[-1]
    assert best
    if candidate.diverged:
        warnings.append(f"its loss stopped being finite after epoch {last.epoch}: lower lr, or set grad_clip")
    if candidate.solved_loss is not None:  # The solve replaced the weights that the curves describe.
        return warnings
    train = checkpoint.split("train").counts
    if min(train.positive, train.negative) < _FEW_TO_STEP:
        warnings.append(f"too few images to learn well: {train.positive} positive and {train.negative} negative")
    if best is last and len(candidate.history) > 1 and last.loss < candidate.history[-2].loss - _STILL_FALLING:
        warnings.append(f"still improving at the last epoch, {last.epoch}: raise max_epochs or lr")
    if last.train_loss is not None and last.loss > max(1.1 * best.loss, 2 * last.train_loss + 0.05):
        warnings.append(
            f"overfitting after epoch {best.epoch}: the loss ended at {last.train_loss:.2f} in training and "
            f"{last.loss:.2f} in validation. Add images, or check its labels"
        )
    return warnings
