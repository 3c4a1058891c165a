"""What a head's held-out scores say of the share of its tag's images that have the label.

If that share is c, then P(label | score) = c · sigmoid(slope · score + bias): even the surest scores stay under c.
"""

from dataclasses import dataclass

import numpy as np
import scipy

# The shares that are weighed against each other, from 1 down to 0.02.
SHARES = np.exp(-np.concatenate([np.arange(0, 1, 0.05), np.arange(1, 4.1, 0.2)]))

_SLOPE_SPREAD = 2.0  # Of a normal prior around 1, which keeps the slope finite where the scores separate the classes.
# The sigmoid is only roughly right, and similar images err together. So the labels count half as evidence.
_TEMPERING = 0.5
_BINS_PER_SPREAD = 16
_MOST_STEPS = 40
_HALVINGS = 6
_IMPOSSIBLE = -1e4


@dataclass(frozen=True)
class Ceilings:
    """The best fit under each of SHARES."""

    lines: np.ndarray  # [shares, 2]: the slope and the bias.
    log_likelihoods: np.ndarray  # [shares], of which the greatest is 0.

    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        """That an image shows the tag, with its label or without: [shares, images]."""
        return self.lines[:, :1] * logits + self.lines[:, 1:]


def fit_ceilings(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, negative_weight: float) -> Ceilings:
    """Fisher's scoring on a case-control sample, in which a negative stands for `negative_weight` positives."""
    logits, labels, weights = _binned(logits, labels, weights)
    x = np.stack([logits.astype(np.float64), np.ones(len(logits))], 1)
    shares = SHARES[:, None]
    precision = np.array([_SLOPE_SPREAD**-2, 1e-3])
    start = np.array([1.0, 0.0])

    def sampled_log_odds(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """That an image of the sample has the label, and the derivative of that by the line's value."""
        against = np.exp(-(lines @ x.T).clip(-50, 50))
        unlabelled = 1 - shares + against
        return np.log(shares * negative_weight / unlabelled), against / unlabelled

    def log_posteriors(lines: np.ndarray) -> np.ndarray:
        losses = np.logaddexp(0, sampled_log_odds(lines)[0] * np.where(labels, -1, 1))
        return -(losses @ weights) - (lines - start) ** 2 @ precision / 2

    lines = np.tile(start, (len(SHARES), 1))
    best = log_posteriors(lines)
    for _ in range(_MOST_STEPS):
        log_odds, derivative = sampled_log_odds(lines)
        p = scipy.special.expit(log_odds)
        gradient = (weights * (labels - p) * derivative) @ x - (lines - start) * precision
        information = (x.T * (weights * p * (1 - p) * derivative**2)[:, None]) @ x + np.diag(precision)
        step = np.linalg.solve(information, gradient[..., None])[..., 0]
        for _ in range(_HALVINGS):
            tried = log_posteriors(lines + step)
            if not (worse := tried < best - 1e-6).any():
                break
            step[worse] /= 2
        gain = np.where(worse, 0, tried - best)
        lines[~worse] += step[~worse]
        best += gain
        if gain.max() < 0.01:
            break
    # Scores that say nothing fit any share, even one by which every image has the tag. Half of the others is the most.
    positives = weights @ labels
    prevalence = positives / (positives + negative_weight * (weights.sum() - positives))
    best[prevalence / SHARES > (1 + prevalence) / 2] = _IMPOSSIBLE
    return Ceilings(lines, _TEMPERING * (best - best.max()))


def _binned(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the images of one label that have nearly equal logits, so that a fit costs the same for any number."""
    width = max(float(logits.std()), 1e-6) / _BINS_PER_SPREAD
    keys, bins = np.unique(2 * np.floor(logits / width).astype(np.int64) + (labels > 0), return_inverse=True)
    totals = np.bincount(bins, weights)
    return np.bincount(bins, weights * logits) / totals, keys % 2, totals
