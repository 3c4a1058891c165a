"""What a checkpoint says of its head: figures with their intervals, and warnings in plain words."""

from typing import Any

import numpy as np

from jtp_dist import metrics
from jtp_dist.workspace.checkpoints import Checkpoint, LabelledImages
from jtp_dist.workspace.report import Metrics

_FEW_TO_TRAIN, _FEW_TO_JUDGE = 50, 20  # Images of one class.
_STILL_FALLING = 0.002  # Validation loss in one epoch.


def threshold_of(checkpoint: Checkpoint, thresholds: int) -> float:
    validation = checkpoint.split("validation")
    return metrics.best_threshold(validation.logits, validation.labels, thresholds)[0]


def measured_split(checkpoint: Checkpoint) -> str:
    """The test images, which no choice has seen, if they hold both classes."""
    test = checkpoint.split("test").counts
    return "test" if test.positive and test.negative else "validation"


def measure(split: LabelledImages, threshold: float, prevalence: float | None = None) -> Metrics:
    tp, fp, tn, fn = metrics.confusion(split.logits, split.labels, np.array([threshold]))[0].tolist()
    recall, false_rate = tp / max(tp + fn, 1), fp / max(fp + tn, 1)
    recalls, false_rates = metrics.interval(tp, tp + fn), metrics.interval(fp, fp + tn)
    found: dict[str, Any] = {
        "loss": metrics.losses(split.logits, split.labels).mean(),
        "cti": tp / max(tp + fp + fn, 1),
        "threshold": threshold,
        "precision": tp / max(tp + fp, 1),
        "recall": recall,
        "average_precision": metrics.average_precision(split.logits, split.labels),
        "precision_interval": metrics.interval(tp, tp + fp),
        "recall_interval": recalls,
        "false_positive_rate": false_rate,
        "false_positive_rate_interval": false_rates,
    }
    if prevalence is not None:

        def precision(recall: float, false_rate: float) -> float:
            return recall * prevalence / max(recall * prevalence + false_rate * (1 - prevalence), 1e-12)

        found |= {
            "prevalence": prevalence,
            "precision_at_prevalence": precision(recall, false_rate),
            "precision_at_prevalence_interval": tuple(map(precision, recalls, reversed(false_rates))),
        }
    return Metrics(**{name: np.round(value, 6).tolist() for name, value in found.items()})


def metrics_of(checkpoint: Checkpoint, thresholds: int, prevalence: float | None = None) -> Metrics:
    return measure(checkpoint.split(measured_split(checkpoint)), threshold_of(checkpoint, thresholds), prevalence)


def warnings_of(checkpoint: Checkpoint) -> list[str]:
    candidate, warnings = checkpoint.candidate, []
    held_out = checkpoint.split(measured_split(checkpoint))
    train, judged = checkpoint.split("train").counts, held_out.counts
    if min(train.positive, train.negative) < _FEW_TO_TRAIN:
        warnings.append(f"too few images to learn well: {train.positive} positive and {train.negative} negative")
    if min(judged.positive, judged.negative) < _FEW_TO_JUDGE:
        warnings.append(f"too few images to judge it: {judged.positive} positive and {judged.negative} negative")
    elif not metrics.beats_chance(held_out.logits, held_out.labels):
        warnings.append("it ranks held-out images no better than chance: check its labels, or add images")
    best, last = candidate.best, candidate.history[-1]
    assert best
    if best is last and len(candidate.history) > 1 and last.loss < candidate.history[-2].loss - _STILL_FALLING:
        warnings.append(f"still improving at the last epoch, {last.epoch}: raise max_epochs or lr")
    if last.train_loss is not None and last.loss > max(1.1 * best.loss, 2 * last.train_loss + 0.05):
        warnings.append(
            f"overfitting after epoch {best.epoch}: the loss ended at {last.train_loss:.2f} in training and "
            f"{last.loss:.2f} in validation. Add images, or check its labels"
        )
    if candidate.diverged:
        warnings.append(f"its loss stopped being finite after epoch {last.epoch}: lower lr, or set grad_clip")
    if alike := checkpoint.record.near_duplicates:
        have = "image has" if alike == 1 else "images have"
        warnings.append(f"near-duplicates across the split flatter its figures: {alike} held-out {have} one")
    return warnings
