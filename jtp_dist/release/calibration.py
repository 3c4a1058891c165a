"""From a head's scores on a sample to the confusion table that it would have in the library, and to its threshold."""

from dataclasses import dataclass

import numpy as np

from jtp_dist import metrics
from jtp_dist.model.extension import THRESHOLDS
from jtp_dist.workspace.checkpoints import Checkpoint, Counts, LabelledImages
from jtp_dist.workspace.plans import ExportSettings

NEVER = 1.0  # The threshold of a head that no client would use.


@dataclass(frozen=True)
class Sample:
    """A head's scores on a fair sample of each class, and how many images of each class the library has."""

    scored: LabelledImages
    library: Counts
    smooth: bool  # Whether to count softly near a threshold, and in whole images of the library, as an export does.

    @property
    def class_weights(self) -> tuple[float, float]:
        """How many of the library's images one positive, and one negative, of the sample stands for."""
        own = self.scored.counts
        return self.library.positive / own.positive, self.library.negative / own.negative

    @property
    def negative_weight(self) -> float:
        positive, negative = self.class_weights
        return negative / positive

    def counts(self, at: np.ndarray) -> np.ndarray:
        """The confusion table of the sample itself."""
        count = metrics.soft_confusion if self.smooth else metrics.confusion
        return count(self.scored.logits, self.scored.labels, at)

    def table_at(self, at: np.ndarray) -> np.ndarray:
        """The confusion table to expect in the library."""
        expected = self.counts(at)[:, :2] * self.class_weights
        tp, fp = (np.rint(expected) if self.smooth else expected).T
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


def calibrate(checkpoint: Checkpoint, settings: ExportSettings) -> Calibration:
    """Our threshold is the one that the clients take from the table, unless the tag's settings ask for another."""
    scored, library = checkpoint.calibration, checkpoint.record.library
    # Format 1 recorded no library, and exported its sample as it is.
    sample = Sample(scored, library or scored.counts, smooth=library is not None)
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
