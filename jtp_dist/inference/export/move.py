"""How far a merged head's logits move, so that an app with one threshold decides as we do, and its table after that."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from jtp_dist import metrics
from jtp_dist.release.calibration import NEVER, Calibration

APP_THRESHOLD = 0.7
APP_RANGE = (0.62, 0.75)  # Of the apps' default thresholds.
_MOST_LOST = 0.015  # Of F1, at either end of that range.
_SCALES = (1, 2, 4, 8)  # Powers of two, which scale bf16 weights exactly.


class Move(NamedTuple):
    """A logit z becomes scale · (z + shift)."""

    shift: float = 0.0
    scale: int = 1

    @classmethod
    def to_app_threshold(cls, threshold: float, scale: int) -> "Move":
        return cls(float(logit(APP_THRESHOLD) / scale - logit(threshold)), scale)

    @property
    def threshold(self) -> float:
        """The logit that moves to APP_THRESHOLD."""
        return float(self.undone(logit(APP_THRESHOLD)))

    def applied(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * (logits + self.shift)

    def undone(self, logits: np.ndarray) -> np.ndarray:
        return logits / self.scale - self.shift


@dataclass(frozen=True)
class Moved:
    """A head's move, with its threshold and its table afterwards."""

    move: Move
    threshold: float
    table: np.ndarray

    @classmethod
    def of(cls, calibration: Calibration) -> "Moved":
        """Our threshold moves to APP_THRESHOLD. For a tag that we never give, the clients' own does."""
        given = calibration.threshold != NEVER
        decisive = calibration.threshold if given else calibration.client_threshold
        if decisive is None:
            return cls(Move(), NEVER, calibration.table)
        move = _choose_move(calibration, decisive)
        at = metrics.thresholds(len(calibration.table))
        table = np.rint(_table_at(calibration, move, at)).astype(np.int64)
        if calibration.client_threshold is not None:
            before = int(abs(at - calibration.client_threshold).argmin())
            row = int(abs(at - expit(move.applied(logit(at[before])))).argmin())
            table = _with_choice(table, row, calibration.table[before])
        return cls(move, APP_THRESHOLD if given else NEVER, table)


def _choose_move(calibration: Calibration, threshold: float) -> Move:
    """The least scale at which every app's threshold does about as well as ours.

    A stepped head's logits lie close together, so without a scale the apps' range would span many of its images.
    """
    chosen = Move.to_app_threshold(threshold, 1)
    for move in (Move.to_app_threshold(threshold, scale) for scale in _SCALES):
        if not 0.01 < expit(move.applied(logit(calibration.client_threshold or threshold))) < 0.99:
            break  # A client's own threshold would leave the table.
        chosen = move
        tp, fp, _, fn = _table_at(calibration, move, np.array([APP_THRESHOLD, *APP_RANGE])).T
        f1 = 2 * tp / np.maximum(2 * tp + fp + fn, 1)
        if f1[0] - f1.min() <= _MOST_LOST:
            break
    return chosen


def _table_at(calibration: Calibration, move: Move, at: np.ndarray) -> np.ndarray:
    return calibration.sample.table_at(expit(move.undone(logit(at))))


def _with_choice(table: np.ndarray, row: int, counts: np.ndarray) -> np.ndarray:
    """The table, changed as little as makes a client choose `row`, which has these `counts`.

    The moved rows fall between the old ones, so one of them may have a slightly better F1. The rows from there to the
    chosen one then take a neighbour's counts, which keeps the columns in order.
    """
    table = table.copy()
    table[row] = counts
    tp, fp, tn, fn = counts
    while (best := metrics.best_f1_row(table)) is not None and best != row:
        if best > row:
            table[row : best + 1] = counts
            continue
        lower = table[best - 1] if best else np.array([tp + fn, fp + tn, 0, 0])
        if (table[best:row] == lower).all():  # Giving the tag to every image is as good as the head.
            break
        table[best:row] = lower
    return table
