"""Metrics from logits and 0/1 labels."""

import numpy as np
from scipy.special import betaincinv, expit

Interval = tuple[float, float]


def probabilities(logits: np.ndarray) -> np.ndarray:
    return expit(logits.astype(np.float64))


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
    """The area under the ROC curve, for each column of logits [images, heads]."""
    from scipy.stats import mannwhitneyu  # scipy.stats takes most of a second to import.

    positives, negatives = logits[labels == 1], logits[labels == 0]
    return mannwhitneyu(positives, negatives, method="asymptotic").statistic / (len(positives) * len(negatives))


def beats_chance(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Whether positives outscore negatives, by a one-sided Mann-Whitney test at 95%."""
    from scipy.stats import mannwhitneyu

    test = mannwhitneyu(logits[labels == 1], logits[labels == 0], alternative="greater", method="asymptotic")
    return bool(test.pvalue < 0.05)


def interval(hits: float, trials: float) -> Interval:
    """The Clopper-Pearson 95% interval of a rate. With no hit or no miss, all 5% lie on the one open side."""
    misses = trials - hits
    tail = 0.025 if hits > 0 and misses > 0 else 0.05
    low = betaincinv(hits, misses + 1, tail) if hits > 0 else 0.0
    high = betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1.0
    return float(low), float(high)


def share_of_resamples_above_zero(differences: np.ndarray, seed: int) -> float:
    """A paired bootstrap: the share of resamples in which the mean of the per-image differences is above zero."""
    from scipy.stats import bootstrap

    generator = np.random.default_rng(seed)
    resampled = bootstrap((differences,), np.mean, n_resamples=2000, batch=100, method="percentile", rng=generator)
    return float(np.mean(resampled.bootstrap_distribution > 0))
