"""The 95% intervals of a head's metrics at its threshold."""

import numpy as np

from jtp_dist import metrics
from jtp_dist.release.calibration import Sample

_DRAWS_PER_ACCOUNT = 10
# Labels that are missing where the head scores low leave no trace, and no audit asks there. These are the mean and the
# spread of the log of how many times more of them there may be than the scores suggest.
_UNSEEN_POSITIVES = 0.4, 0.8


def intervals(sample: Sample, threshold: float) -> dict[str, metrics.Interval]:
    """By the name of the metric."""
    scored = sample.scored
    # A drawn negative that stands for several is still one piece of evidence. Kish's effective count allows for that.
    alarms = scored.weights[(scored.labels == 0) & (metrics.probabilities(scored.logits) >= threshold)]
    unit = max(float(alarms @ alarms) / max(alarms.sum(), 1), 1)
    return (_with_missing_labels if sample.missing else _by_labels)(sample, threshold, unit)


def _by_labels(sample: Sample, threshold: float, unit: float) -> dict[str, metrics.Interval]:
    counts = sample.scored.counts
    hits, false_alarms = sample.table_at(np.array([threshold]), whole=False)[0, :2] / sample.class_weights
    low, high = (
        share / (share + sample.negative_weight * unit * (1 - share))
        for share in metrics.interval(hits, hits + false_alarms / unit)
    )
    return {
        "precision": (low, high),
        "recall": metrics.interval(hits, counts.positive),
        "false_positive_rate": metrics.interval(false_alarms / unit, counts.negative / unit),
    }


def _with_missing_labels(sample: Sample, threshold: float, unit: float) -> dict[str, metrics.Interval]:
    """Draw confusion tables: each from one account of the missing labels, with the sampling noise of its counts."""
    assert sample.missing
    drawn = sample.scored.drawn
    unsure = sample.missing.unsure[sample.scored.weights > 0]
    above = sample.above(drawn.logits, threshold)
    sides = np.stack([above, 1 - above], 1)
    for_positive, for_negative = sample.class_weights
    chances = sample.missing.allowance.plausible.chances(drawn.logits[unsure])
    hidden = np.tile(chances @ (sides * drawn.weights[:, None])[unsure], (_DRAWS_PER_ACCOUNT, 1))
    found = sample.above(sample.missing.found, threshold)
    generator = np.random.default_rng(0)

    def noisy(counts: np.ndarray, unit: float = 1, prior: float = 0.5) -> np.ndarray:
        """A Poisson mean's posterior, by default under Jeffreys' prior."""
        return generator.gamma(np.maximum(counts, 0) / unit + prior, unit, hidden.shape)

    labelled = for_positive * noisy(drawn.labels @ sides) + noisy(np.array([found.sum(), (1 - found).sum()]), prior=0)
    negatives = for_negative * noisy((drawn.weights * (drawn.labels == 0)) @ sides - hidden, unit)
    unlabelled = for_negative * noisy(hidden, unit, prior=0)
    unlabelled[:, 1] *= generator.lognormal(*_UNSEEN_POSITIVES, len(hidden))
    positives = labelled + unlabelled
    recall = positives[:, 0] / positives.sum(1)
    false_positive_rate = negatives[:, 0] / negatives.sum(1)
    tp, fp = positives[:, 0], negatives[:, 0]
    if sample.has_given_prevalence:
        tp, fp = recall * sample.labelled.positive, false_positive_rate * sample.labelled.negative
    draws = {
        "precision": tp / (tp + fp),
        "recall": recall,
        "false_positive_rate": false_positive_rate,
        "labelled_share": labelled.sum(1) / positives.sum(1),
    }
    return {name: tuple(np.quantile(own, (0.025, 0.975)).tolist()) for name, own in draws.items()}
