"""Score a library for a tag without a head, by the solve that a run does under the even query."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.library.tag_labels import TagLabels
from jtp_dist.training.solve import LogisticSolve, platt_scaling

_PENALTY = 0.1
# These bound the time of a solve. Images are numbered in hash order, so the first ones are a fair sample.
_MOST_OF_A_KIND = 1500  # Of the sources' positives, and of their named negatives. Every answer is used besides.
_MOST_PRESUMED = 4000
_MOST_CALIBRATED = 30_000
_FEWEST_LABELLED = 200  # With fewer possible negatives, unlabelled images stand in for them.
_FEWEST_TO_LEAVE_OUT = 3


@dataclass(frozen=True)
class Ranking:
    """Log-odds that each of the library's images has the tag, from a solve that has not seen that image's label."""

    logits: np.ndarray  # NaN for an image without a score.
    threshold: float  # The logit from which an image is tagged.


def rank(x: Tensor, rows: np.ndarray, labels: TagLabels, answered: np.ndarray) -> Ranking | None:
    """Return None while there is no positive or no negative to learn from.

    `rows` gives each image's row of `x` [rows, components], or -1. `labels` include the `answered` images.
    """
    present = rows >= 0
    positive = labels.positive & present
    given = labels.given & present
    presumed = labels.drawable & present
    if np.count_nonzero(presumed) < _FEWEST_LABELLED:
        presumed = present & ~(positive | given | labels.ignored)
    known = positive | given | presumed
    if not positive.any() or not (given | presumed).any():
        return None

    samples = ((positive, _MOST_OF_A_KIND), (given, _MOST_OF_A_KIND), (presumed, _MOST_PRESUMED))
    drawn = [np.flatnonzero(mask & ~answered)[:most] for mask, most in samples]
    trained = np.concatenate([np.flatnonzero(known & answered), *drawn])
    trained_x = x[rows[trained]]
    solve = LogisticSolve(trained_x, torch.from_numpy(positive[trained]).float(), _PENALTY)
    scores = np.where(present, solve.scores(x).numpy()[rows], np.nan)
    # Otherwise a wrong label would vouch for itself, and a missing tag would hide among the negatives.
    scores[trained] = solve.left_out_scores(trained_x)
    if np.count_nonzero(positive) < _FEWEST_TO_LEAVE_OUT:
        scores[positive] = solve.scores(x[rows[positive]]).numpy()

    # Of a large library, a sample of the negatives stands for them all.
    sample = np.concatenate([np.flatnonzero(positive), np.flatnonzero(known & ~positive)[:_MOST_CALIBRATED]])
    targets = positive[sample].astype(np.uint8)
    negative_weight = np.count_nonzero(known & ~positive) / np.count_nonzero(targets == 0)
    slope, bias = platt_scaling(scores[sample], targets)
    logits = max(slope, 1e-3) * scores + bias - np.log(negative_weight)  # A slope of 0 would lose the order.
    return Ranking(logits, _best_threshold(logits[sample], targets, negative_weight))


def _best_threshold(logits: np.ndarray, labels: np.ndarray, negative_weight: float) -> float:
    at = np.sort(logits[labels == 1])
    tp, fp, _, fn = metrics.confusion(logits, labels, metrics.probabilities(at)).T
    return float(at[np.argmax(tp / (2 * tp + negative_weight * fp + fn))])
