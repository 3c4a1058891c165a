"""Figures from logits and 0/1 labels."""

import itertools
import math
from functools import lru_cache

import numpy as np

Interval = tuple[float, float]


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Binary cross-entropy of each image."""
    return np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64))


def thresholds(count: int) -> np.ndarray:
    return np.arange(1, count + 1) / (count + 1)


def confusion(logits: np.ndarray, labels: np.ndarray, at: np.ndarray) -> np.ndarray:
    """tp, fp, tn and fn when a probability of at least each threshold counts as positive: [thresholds, 4]."""
    p = probabilities(logits)
    positives, negatives = np.sort(p[labels == 1]), np.sort(p[labels == 0])
    fn, tn = np.searchsorted(positives, at), np.searchsorted(negatives, at)
    return np.stack([len(positives) - fn, len(negatives) - tn, tn, fn], 1)


def best_threshold(logits: np.ndarray, labels: np.ndarray, count: int) -> tuple[float, float]:
    """The threshold with the best CTI, and that CTI. Of equals, the middle of the longest run."""
    at = thresholds(count)
    tp, fp, _, fn = confusion(logits, labels, at).T
    cti = tp / np.maximum(tp + fp + fn, 1)
    best = np.flatnonzero(cti == cti.max())
    run = max(np.split(best, np.flatnonzero(np.diff(best) > 1) + 1), key=len)
    return float(at[run[(len(run) - 1) // 2]]), float(cti.max())


def average_precision(logits: np.ndarray, labels: np.ndarray) -> float:
    """The mean, over positives, of the precision among all images that score at least as high."""
    positives = np.sort(logits[labels == 1])
    if not len(positives):
        return 0.0
    above = len(logits) - np.searchsorted(np.sort(logits), positives)
    return float(np.mean((len(positives) - np.searchsorted(positives, positives)) / above))


def area_under_curve(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative, for each column of logits [images, heads]."""
    differences = logits[labels == 1][:, None] - logits[labels == 0][None]
    return (np.sign(differences).mean((0, 1)) + 1) / 2


def beats_chance(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Whether positives outscore negatives, by Mann and Whitney's one-sided test at 95%.

    It counts by sorting, since `area_under_curve` holds every pair in memory and a test set may be large.
    """
    positives, negatives = logits[labels == 1], np.sort(logits[labels == 0])
    wins = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right")) / 2
    pairs = len(positives) * len(negatives)
    return bool(wins > pairs / 2 + 1.645 * math.sqrt(pairs * (len(labels) + 1) / 12))


@lru_cache(maxsize=4096)
def interval(hits: int, trials: int) -> Interval:
    """Clopper and Pearson's exact 95% interval of a rate. With no hit or no miss, all 5% lie on the one open side."""
    if trials == 0:
        return 0.0, 1.0
    if hits in (0, trials):
        edge = 0.05 ** (1 / trials)
        return (edge, 1.0) if hits else (0.0, 1 - edge)
    return 1 - _upper_limit(trials - hits, trials), _upper_limit(hits, trials)


def _upper_limit(hits: int, trials: int) -> float:
    """The rate at which so few hits have a chance of 2.5%."""
    k = np.arange(hits + 1)
    ways = np.array([0.0, *itertools.accumulate(math.log((trials - i) / (i + 1)) for i in range(hits))])
    low, high = hits / trials, 1.0
    while high - low > 1e-6:
        rate = (low + high) / 2
        chance = np.exp(ways + k * math.log(rate) + (trials - k) * math.log1p(-rate)).sum()
        low, high = (rate, high) if chance > 0.025 else (low, rate)
    return high


def share_of_resamples_above_zero(differences: np.ndarray, seed: int) -> float:
    """A paired bootstrap: how often the mean of per-image differences stays above zero."""
    generator = np.random.default_rng(seed)
    means = [differences[generator.integers(len(differences), size=(100, len(differences)))].mean(1) for _ in range(20)]
    return float(np.mean(np.concatenate(means) > 0))
