"""From a head's scores on a sample to the confusion table that it would have in the library, and to its threshold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from jtp_dist import metrics
from jtp_dist.missing_labels.stored import MissingLabels, missing_labels
from jtp_dist.model.extension import THRESHOLDS
from jtp_dist.workspace.checkpoints import Checkpoint, Counts, LabelledImages
from jtp_dist.workspace.plans import ExportSettings

NEVER = 1.0  # The threshold of a head that no client would use.


@dataclass(frozen=True)
class Sample:
    """A head's scores on a fair sample of each class, and how many images of each class the library has."""

    scored: LabelledImages
    labelled: Counts  # The library by its labels, or by the tag's `prevalence`.
    smooth: bool  # Whether to count softly near a threshold, and in whole images of the library, as an export does.
    missing: MissingLabels | None = None  # None if an absent label is a no.
    lift: float = 0.0  # What the head's logits have above the log-odds of the label.

    @property
    def has_given_prevalence(self) -> bool:
        """A tag's `prevalence` already counts its unlabelled positives."""
        return self.missing is not None and self.missing.labelled != self.labelled

    @property
    def class_weights(self) -> tuple[float, float]:
        """How many of the library's images one positive, and one negative, of the sample stands for."""
        own = self.scored.counts
        library, found = (self.missing.labelled, len(self.missing.found)) if self.missing else (self.labelled, 0)
        return (library.positive - found) / own.positive, library.negative / own.negative

    @property
    def negative_weight(self) -> float:
        positive, negative = self.class_weights
        return negative / positive

    @cached_property
    def _by_soft_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Logits, and how many of the library's positives and negatives each stands for: [images, 2]."""
        drawn = self.scored.drawn
        logits, labels = drawn.logits, drawn.labels.astype(np.float64)
        weights = drawn.weights * np.where(labels, *self.class_weights)
        if self.missing:
            unsure = self.missing.unsure[self.scored.weights > 0]
            labels[unsure] = self.missing.allowance.likeliest.chances(logits[unsure]).mean(0)
            logits = np.concatenate([logits, self.missing.found])
            labels, weights = (
                np.pad(own, (0, len(self.missing.found)), constant_values=1) for own in (labels, weights)
            )
        return logits, weights[:, None] * np.stack([labels, 1 - labels], 1)

    @property
    def labelled_share(self) -> float | None:
        if self.missing is None:
            return None
        return min(1, self.missing.labelled.positive / self._by_soft_labels[1][:, 0].sum())

    @cached_property
    def library(self) -> Counts:
        """The images that show the tag, with its label or without, and those that do not."""
        if self.missing is None or self.has_given_prevalence:
            return self.labelled
        positive = round(self._by_soft_labels[1][:, 0].sum())
        return Counts(positive=positive, negative=max(1, self.labelled.positive + self.labelled.negative - positive))

    @cached_property
    def _in_library(self) -> tuple[np.ndarray, np.ndarray]:
        logits, counts = self._by_soft_labels
        return logits, counts * (self.library.positive, self.library.negative) / counts.sum(0)

    @cached_property
    def _bandwidth(self) -> float:
        return metrics.bandwidth(self.scored.logits, self.scored.labels) if self.smooth else 0

    def above(self, logits: np.ndarray, threshold: float) -> np.ndarray:
        """How much of each image counts as tagged."""
        if not self.smooth:
            return (metrics.probabilities(logits) >= threshold).astype(np.float64)
        return scipy.special.ndtr((logits - scipy.special.logit(threshold)) / self._bandwidth)

    @property
    def average_precision(self) -> float:
        logits, counts = self._in_library
        return metrics.average_precision(logits, counts[:, 0] / counts.sum(1), counts.sum(1))

    def table_at(self, at: np.ndarray, whole: bool = True) -> np.ndarray:
        """The confusion table to expect in the library. That of a smooth sample is in `whole` images."""
        expected = metrics.counts_above(*self._in_library, at, self._bandwidth)
        expected = expected.clip(0, (self.library.positive, self.library.negative))  # The sums are rounded.
        tp, fp = (np.rint(expected) if self.smooth and whole else expected).T
        return np.stack([tp, fp, self.library.negative - fp, self.library.positive - tp], 1)

    def table(self, count: int = THRESHOLDS) -> np.ndarray:
        """The same in whole images, at `count` evenly spaced thresholds."""
        return np.rint(self.table_at(metrics.thresholds(count))).astype(np.int64)


@dataclass(frozen=True)
class Calibration:
    sample: Sample
    table: np.ndarray  # What an extension holds.
    threshold: float  # Ours.
    client_threshold: float | None  # None if a client would never give the tag.
    warning: str | None = None

    @property
    def cti(self) -> float:
        tp, fp, _, fn = self.sample.table_at(np.array([self.threshold]))[0]
        return float(tp / (tp + fp + fn))


def calibration_sample(checkpoint: Checkpoint) -> Sample:
    scored, library = checkpoint.calibration, checkpoint.record.library
    if library is None:  # Format 1 recorded none, and exported its sample as it is.
        return Sample(scored, scored.counts, smooth=False)
    missing = missing_labels(checkpoint, "calibration")
    return Sample(scored, library, smooth=True, missing=missing, lift=checkpoint.candidate.lift)


def calibrate(checkpoint: Checkpoint, settings: ExportSettings) -> Calibration:
    """Our threshold is the one that the clients take from the table, unless the tag's settings ask for another."""
    sample = calibration_sample(checkpoint)
    table = sample.table()
    client_threshold = choose_threshold(table)
    if settings.threshold is not None:
        return Calibration(sample, table, settings.threshold, client_threshold)
    ours = table if settings.validation_thresholds == THRESHOLDS else sample.table(settings.validation_thresholds)
    threshold = choose_threshold(ours, settings.min_precision or metrics.CLIENT_MIN_PRECISION)
    warning = None
    if threshold is None and settings.min_precision:
        best = float((ours[:, 0] / np.maximum(ours[:, 0] + ours[:, 1], 1)).max())
        warning = f"predict never gives it, since no threshold reaches min_precision: the best gives {best:.2f}"
    return Calibration(sample, table, threshold or NEVER, client_threshold, warning)


def choose_threshold(table: np.ndarray, min_precision: float = metrics.CLIENT_MIN_PRECISION) -> float | None:
    row = metrics.best_f1_row(table, min_precision)
    return None if row is None else float(metrics.thresholds(len(table))[row])


def calibration_row(tag: str, threshold: float, cti: float | None) -> tuple[str, str, str]:
    """A row of calibration.csv. The older client's files have each threshold just under the chosen one."""
    return tag, f"{max(threshold - 0.0001, 0):.4f}", "" if cti is None else f"{cti:.4f}"
