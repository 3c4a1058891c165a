"""Metrics from logits and 0/1 labels. A confusion table is [thresholds, 4]: tp, fp, tn and fn."""

import numpy as np
import scipy  # It loads a submodule at its first use, which planning never reaches.

Interval = tuple[float, float]

CLIENT_MIN_PRECISION = 0.1
_KERNEL_REACH = 6  # Bandwidths, beyond which the Gaussian kernel is zero to nine digits.


def probabilities(logits: np.ndarray) -> np.ndarray:
    return scipy.special.expit(logits.astype(np.float64))


def losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Binary cross-entropy of each image."""
    return np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64))


def class_weights(labels: np.ndarray, positives: float, negatives: float, weights: np.ndarray | int = 1) -> np.ndarray:
    """Scale the images' `weights`, so that the two classes count as so many `positives` and `negatives`."""
    found = np.sum(weights * (labels == 1))
    others = np.sum(weights * (labels == 0))
    return weights * np.where(labels, positives / max(found, 1), negatives / max(others, 1))


def thresholds(count: int) -> np.ndarray:
    return np.arange(1, count + 1) / (count + 1)


def confusion(logits: np.ndarray, labels: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The confusion table, when a probability of at least each threshold counts as positive."""
    p = probabilities(logits)
    positives, negatives = np.sort(p[labels == 1]), np.sort(p[labels == 0])
    fn, tn = np.searchsorted(positives, at), np.searchsorted(negatives, at)
    return np.stack([len(positives) - fn, len(negatives) - tn, tn, fn], 1)


def bandwidth(logits: np.ndarray, labels: np.ndarray) -> float:
    """Of a Gaussian kernel that spreads each logit, so that no one image decides the best threshold.

    It shrinks with more images, as in Silverman's rule.
    """
    classes = [logits[labels == label].astype(np.float64) for label in (1, 0)]
    return max(min(map(np.std, classes)) * min(map(len, classes)) ** -0.2, 1e-6)


def counts_above(logits: np.ndarray, counts: np.ndarray, at: np.ndarray, bandwidth: float) -> np.ndarray:
    """The sums of `counts` [images, kinds] over the images that reach each threshold: [thresholds, kinds].

    With a bandwidth, an image near a threshold counts partly on each side.
    """
    if not bandwidth:
        order = np.argsort(-logits)
        sums = np.concatenate([np.zeros((1, counts.shape[1])), counts[order].cumsum(0)])
        return sums[np.searchsorted(-probabilities(logits[order]), -at, "right")]
    edges = scipy.special.logit(at)
    near = logits > edges.min() - _KERNEL_REACH * bandwidth
    return scipy.special.ndtr((logits[near] - edges[:, None]) / bandwidth) @ counts[near]


def best_f1_row(table: np.ndarray, min_precision: float = CLIENT_MIN_PRECISION) -> int | None:
    """The first row with the best F1, among those that reach the precision. By default this is the clients' rule."""
    tp, fp, _, fn = table.T
    allowed = (tp > 0) & (tp / np.maximum(tp + fp, 1) >= min_precision)
    f1 = 2 * tp / np.maximum(2 * tp + fp + fn, 1)
    return int(np.argmax(np.where(allowed, f1, -1))) if allowed.any() else None


def best_cti(logits: np.ndarray, labels: np.ndarray, count: int) -> tuple[float, float]:
    """The threshold with the best CTI, and that CTI. Of equal thresholds, the middle of the longest run."""
    at = thresholds(count)
    tp, fp, _, fn = confusion(logits, labels, at).T
    cti = tp / np.maximum(tp + fp + fn, 1)
    best = np.flatnonzero(cti == cti.max())
    run = max(np.split(best, np.flatnonzero(np.diff(best) > 1) + 1), key=len)
    return float(at[run[(len(run) - 1) // 2]]), float(cti.max())


def precisions_at_positives(logits: np.ndarray, labels: np.ndarray, negative_weight: float = 1) -> np.ndarray:
    """For each positive, the precision among all images that score at least as high."""
    positives = logits[labels == 1]
    tp, fp = (len(own) - np.searchsorted(np.sort(own), positives) for own in (positives, logits[labels == 0]))
    return tp / (tp + negative_weight * fp)


def average_precision(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | float = 1) -> float:
    """A label may be soft: the chance that its image is a positive."""
    order = np.argsort(-logits)
    counts = np.broadcast_to(weights, logits.shape)[order]
    positives = counts * labels[order]
    at_least = np.searchsorted(-logits[order], -logits[order], "right") - 1
    precisions = positives.cumsum()[at_least] / counts.cumsum()[at_least]
    return float(precisions @ positives / positives.sum()) if labels.any() else 0.0


def area_under_curve(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The area under the ROC curve, for each column of logits [images, heads]."""
    positives, negatives = logits[labels == 1], logits[labels == 0]
    return scipy.stats.mannwhitneyu(positives, negatives, method="asymptotic").statistic / (
        len(positives) * len(negatives)
    )


def beats_chance(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Whether positives outscore negatives, by a one-sided Mann-Whitney test at 95%."""
    test = scipy.stats.mannwhitneyu(
        logits[labels == 1], logits[labels == 0], alternative="greater", method="asymptotic"
    )
    return bool(test.pvalue < 0.05)


def interval(hits: float, trials: float) -> Interval:
    """The Clopper-Pearson 95% interval of a rate. With no hit or no miss, all 5% lie on the one open side."""
    misses = trials - hits
    any_hit, any_miss = hits > 1e-3, misses > 1e-3  # Soft counts are never quite zero.
    tail = 0.025 if any_hit and any_miss else 0.05
    low = scipy.special.betaincinv(hits, misses + 1, tail) if any_hit else 0.0
    high = scipy.special.betaincinv(hits + 1, misses, 1 - tail) if any_miss else 1.0
    return float(low), float(high)


def share_of_resamples_above_zero(differences: np.ndarray, seed: int) -> float:
    """A paired bootstrap: the share of resamples in which the mean of the per-image differences is above zero."""
    generator = np.random.default_rng(seed)
    resampled = scipy.stats.bootstrap(
        (differences,), np.mean, n_resamples=2000, batch=100, method="percentile", rng=generator
    )
    return float(np.mean(resampled.bootstrap_distribution > 0))
