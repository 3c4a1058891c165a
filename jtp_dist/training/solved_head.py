"""Solve candidates' output weights on their tags' drawn images, and calibrate them for the library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.model.architecture import Architecture
from jtp_dist.training.batches import stacked, stacked_on
from jtp_dist.training.screen import Draw
from jtp_dist.training.solve import Line, LogisticSolve, platt_scaling

# A query that was fitted to the labels makes the tag stand out in the pooled vectors, so smaller weights do.
_PENALTY = 0.2
_PENALTY_AFTER_LABELS = 2.0
# Left-out scores flatter a weak penalty where parts of images recur. So one is tried only for a tag with so many
# examples of each class for each degree of freedom that its fit is far from learning them by heart.
_WEAK_PENALTY = 0.02
_EXAMPLES_PER_DEGREE = 5
_LEAST_UPPER_QUARTILE = -1.0  # Of the positives' logits.
_SHRINKAGE = 6.0  # The vectors come whitened, so their own covariance counts for less.


@dataclass(frozen=True)
class SolvedHead:
    """A solve, with scores on the tag's drawn images as though it had seen none of them."""

    line: Line
    degrees_of_freedom: float
    scores: np.ndarray  # As the solve gives them.
    held_out: np.ndarray  # With the image and its near-copies left out.
    slope: float
    bias: float  # With `slope`, it turns a score into log-odds at equal shares of both classes.

    def outputs(self, architecture: Architecture, odds: float, for_steps: bool = False) -> Tensor:
        """Output weights for images with `odds` positives for each negative."""
        return self.line.outputs(architecture, self.slope, self.bias + math.log(odds), for_steps)

    def held_out_logits(self, odds: float) -> np.ndarray:
        return self.slope * self.held_out + self.bias + math.log(odds)

    def loss(self, draw: Draw) -> float:
        return library_loss(draw, self.held_out_logits(draw.task.odds))

    def lift(self, draw: Draw) -> float:
        """What to add to the logits, so that a tag with few of its labels still reaches the clients' thresholds.

        A dozen examples in a large library make the label unlikely on any image, and a table starts at 0.01.
        """
        if not draw.task.incomplete:
            return 0.0
        positives = self.held_out_logits(draw.task.odds)[draw.images.labels == 1]
        return max(0.0, _LEAST_UPPER_QUARTILE - float(np.quantile(positives, 0.75)))


@dataclass(frozen=True)
class Problem:
    """One candidate to solve.

    A query that was fitted to the training labels flatters the left-out scores. Give such a candidate `unbiased`,
    the solve of the even query, and what it gains over that on training images but not on validation is taken off.
    """

    draw: Draw
    x: Tensor  # The pooled vectors of the drawn images.
    copies: Tensor  # Their `near_copies`.
    whitening: Tensor
    unbiased: SolvedHead | None = None
    penalty: float | None = None
    hidden: np.ndarray | None = None  # The chance that each negative is an unlabelled positive.

    @property
    def weights(self) -> np.ndarray:
        return self.draw.images.weights * self.draw.trains * (1 if self.hidden is None else 1 - self.hidden)


def solve_heads(problems: Sequence[Problem]) -> list[SolvedHead]:
    penalties = [own.penalty or (_PENALTY_AFTER_LABELS if own.unbiased else _PENALTY) for own in problems]
    solved: dict[int, SolvedHead] = {}
    for penalty in sorted(set(penalties)):
        numbers = [number for number, own in enumerate(penalties) if own == penalty]
        solved.update(zip(numbers, _solve_with(penalty, [problems[number] for number in numbers]), strict=True))
    if retried := [number for number, own in enumerate(problems) if _suits_weak_penalty(own, solved[number])]:
        for number, weak in zip(retried, _solve_with(_WEAK_PENALTY, [problems[at] for at in retried]), strict=True):
            draw = problems[number].draw
            solved[number] = min(solved[number], weak, key=lambda own: own.loss(draw))
    return [solved[number] for number in range(len(problems))]


def _suits_weak_penalty(problem: Problem, strong: SolvedHead) -> bool:
    counts = problem.draw.task.train.counts
    plenty = min(counts.positive, counts.negative) >= _EXAMPLES_PER_DEGREE * strong.degrees_of_freedom
    return plenty and problem.unbiased is not None and not problem.penalty


def _solve_with(penalty: float, problems: Sequence[Problem]) -> list[SolvedHead]:
    x = stacked([F.linear(problem.x.contiguous(), problem.whitening) for problem in problems]).float()
    draws = [problem.draw for problem in problems]
    labels = stacked_on(x.device, [draw.images.labels for draw in draws])
    weights = stacked_on(x.device, [problem.weights for problem in problems])
    solve = LogisticSolve(x, labels, penalty, weights, _SHRINKAGE)
    line = solve.line()
    copies = stacked([problem.copies for problem in problems], padding=-1)
    found = solve.scores(x), solve.change_without(copies), solve.degrees_of_freedom
    scores, change, degrees = (own.cpu().numpy() for own in found)
    solved = []
    for number, (problem, draw) in enumerate(zip(problems, draws, strict=True)):
        own = scores[number, : len(problem.x)]
        held_out = own + change[number, : len(own)]
        if not np.isfinite(held_out).all():
            raise ArithmeticError(f"the solve of {draw.task.tag.name} gave scores that are not finite")
        if problem.unbiased:
            held_out = _without_optimism(held_out, problem.unbiased.held_out, draw)
        fair = replace(draw.images, logits=held_out).where(draw.fair)
        slope, bias = platt_scaling(fair.logits, fair.labels, fair.weights)
        bias -= math.log(fair.counts.positive / fair.counts.negative)
        solved.append(
            SolvedHead(line.of(number, problem.whitening), float(degrees[number]), own, held_out, slope, bias)
        )
    return solved


def _without_optimism(scores: np.ndarray, unbiased: np.ndarray, draw: Draw) -> np.ndarray:
    """Lower the training positives' scores to what the validation positives show.

    The unbiased scores tell how hard each image is, so that a few validation images suffice.
    """
    positives = np.flatnonzero(draw.images.labels)
    is_trained = draw.trains[positives]
    design = np.stack([is_trained, unbiased[positives], np.ones(len(positives))], 1)
    optimism = np.linalg.lstsq(design, scores[positives])[0][0]
    corrected = scores.copy()
    corrected[positives[is_trained]] -= max(optimism, 0)
    return corrected


def library_loss(draw: Draw, logits: np.ndarray) -> float:
    """The mean loss to expect in the library, from logits on the drawn images."""
    fair = replace(draw.images, logits=logits).where(draw.fair)
    weights = metrics.class_weights(fair.labels, draw.task.odds, 1, fair.weights)
    return float(np.average(metrics.losses(fair.logits, fair.labels), weights=weights))
