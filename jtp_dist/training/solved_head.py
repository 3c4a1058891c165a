"""Solve a candidate's output weights on all of a tag's images, and calibrate them for the library."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.model.architecture import Architecture
from jtp_dist.training.pooled import near_copies
from jtp_dist.training.solve import LogisticSolve, platt_scaling
from jtp_dist.training.task import TagTask

# A query that was fitted to the labels makes the tag stand out in the pooled vectors, so smaller weights do.
_PENALTY = 0.15
_PENALTY_AFTER_LABELS = 2.0
# Left-out scores flatter a weak penalty where parts of pictures recur. So one is tried only for a tag with so many
# examples of each class for each degree of freedom that its fit is far from learning them by heart.
_WEAK_PENALTY = 0.02
_EXAMPLES_PER_DEGREE = 5
_PENALTY_FOR_SUSPECTS = 0.7  # `scan` refits under queries of both kinds.
_NEGATIVES_SEARCHED = 512  # For near-copies, from the highest score down. The others affect no threshold.


@dataclass(frozen=True)
class SolvedHead:
    """A solve, with scores on the tag's training and then validation images as though it had seen none of them."""

    solve: LogisticSolve
    scores: np.ndarray  # As the solve gives them.
    held_out: np.ndarray  # With the image and its near-copies left out.
    slope: float
    bias: float  # With `slope`, it turns a score into log-odds at equal shares of both classes.

    def outputs(self, architecture: Architecture, odds: float) -> Tensor:
        """Output weights for images with `odds` positives for each negative."""
        return self.solve.outputs(architecture, self.slope, self.bias + math.log(odds))

    def held_out_logits(self, odds: float) -> np.ndarray:
        return self.slope * self.held_out + self.bias + math.log(odds)


def solve_head(
    task: TagTask, x: Tensor, even: Tensor, unbiased: SolvedHead | None = None, penalty: float | None = None
) -> SolvedHead:
    """`x` and `even` are the pooled vectors of `task.judged`, under the candidate's query and the even one.

    A query that was fitted to the training labels flatters the left-out scores. Give such a candidate `unbiased`,
    the solve of the even query, and what it gains over that on training images but not on validation is taken off.
    """
    if penalty or not unbiased:
        return _solve_with(penalty or _PENALTY, task, x, even, unbiased)
    strong = _solve_with(_PENALTY_AFTER_LABELS, task, x, even, unbiased)
    counts = task.train.counts
    if min(counts.positive, counts.negative) < _EXAMPLES_PER_DEGREE * strong.solve.degrees_of_freedom:
        return strong
    weak = _solve_with(_WEAK_PENALTY, task, x, even, unbiased)
    return min(strong, weak, key=lambda solved: library_loss(task, solved.held_out_logits(task.odds)).sum())


def _solve_with(penalty: float, task: TagTask, x: Tensor, even: Tensor, unbiased: SolvedHead | None) -> SolvedHead:
    trained = len(task.train.images)
    labels = task.judged.labels
    solve = LogisticSolve(x[:trained], torch.from_numpy(task.train.labels).to(x), penalty)
    scores = solve.scores(x).cpu().numpy()
    negatives = np.flatnonzero(labels == 0)
    searched = np.concatenate([np.flatnonzero(labels), negatives[np.argsort(-scores[negatives])[:_NEGATIVES_SEARCHED]]])
    held_out = scores + solve.change_without(x, near_copies(even, trained, searched)).cpu().numpy()
    if unbiased:
        held_out = _without_flattery(held_out, unbiased.held_out, labels, trained)
    slope, bias = platt_scaling(held_out[task.fair], labels[task.fair])
    counts = task.judged.where(task.fair).counts
    return SolvedHead(solve, scores, held_out, slope, bias - math.log(counts.positive / counts.negative))


def _without_flattery(scores: np.ndarray, unbiased: np.ndarray, labels: np.ndarray, trained: int) -> np.ndarray:
    """Lower the training positives' scores to what the validation positives show.

    The unbiased scores tell how hard each image is, so that a few validation images suffice.
    """
    positives = np.flatnonzero(labels)
    is_trained = positives < trained
    design = np.stack([is_trained, unbiased[positives], np.ones(len(positives))], 1)
    flattery = np.linalg.lstsq(design, scores[positives])[0][0]
    corrected = scores.copy()
    corrected[positives[is_trained]] -= max(flattery, 0)
    return corrected


def left_out_logits(x: Tensor, labels: np.ndarray) -> np.ndarray:
    """Each image's logit from a solve on the others' pooled vectors, at the share of positives that `labels` has."""
    solve = LogisticSolve(x, torch.from_numpy(labels).to(x), _PENALTY_FOR_SUSPECTS)
    scores = solve.left_out_scores(x)
    slope, bias = platt_scaling(scores, labels)
    return slope * scores + bias


def library_loss(task: TagTask, logits: np.ndarray) -> np.ndarray:
    """Each fair image's share of the mean loss in the library, from logits on `task.judged`."""
    labels = task.judged.labels[task.fair]
    weights = metrics.class_weights(labels, task.odds, 1) / (task.odds + 1)
    return weights * metrics.losses(logits[task.fair], labels)
