"""With the query held still, a head's output weights are a logistic regression on the pooled vectors.

Everything here takes any leading dimensions, as a batch of regressions. An image of weight 0 is scored and not learnt
from, which serves for validation images and for padding. docs/quality.md explains the penalty and the left-out scores.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from torch import Tensor

from jtp_dist.kernels.products import inner_products
from jtp_dist.model.architecture import Architecture

# The penalty is on wᵀ(C + shrinkage · v · I)w, where C is the vectors' covariance and v their mean variance. So it
# weighs most on the few directions in which all images differ, which would otherwise crowd out a rare tag's own.
_SHRINKAGE = 2.0
_INTERCEPT_PENALTY = 1e-3
_JITTER = 1e-4  # Of each vector's squared length. Copies would make the vectors' Gram matrix singular.
# The counts are fixed, so that a GPU is never waited for.
_NEWTON_STEPS = 7
_CONJUGATE_STEPS = 6
_STEP_SIZES = 12  # Tried for each step of Newton's method, from 2 down by halves.
_PLATT_STEPS = 100  # At most, of Newton's method.
_TINY = 1e-30


@dataclass(frozen=True)
class _Span:
    """Orthonormal coordinates for the span of fewer vectors than dimensions. The basis is never formed."""

    vectors: Tensor  # [..., count, width]
    coordinates: Tensor  # [..., count, count]: the Cholesky factor of their Gram matrix.

    @classmethod
    def of(cls, vectors: Tensor) -> Self:
        gram = _gram(vectors)
        return cls(vectors, _cholesky(gram, _JITTER * gram.diagonal(0, -2, -1) + 1e-12))

    def lifted(self, weights: Tensor) -> Tensor:
        """Weights on the coordinates as weights on the vectors."""
        return _weighted_sum(_solve_transposed(self.coordinates, weights), self.vectors)


@dataclass(frozen=True)
class _Whitening:
    """Takes vectors to coordinates in which the penalty is their squared length, after a first coordinate of 1."""

    mean: Tensor
    _span: _Span | None
    _covariance: Tensor
    _factor: Tensor
    _count: Tensor

    @classmethod
    def fit(cls, x: Tensor, weights: Tensor, shrinkage: float) -> tuple[Self, Tensor]:
        """The whitening of `x`, and `x` in its coordinates."""
        shares = weights / weights.sum(-1, keepdim=True)
        count = (weights > 0).sum(-1, keepdim=True)
        mean = _weighted_sum(shares, x)
        centred = x - mean[..., None, :]
        span = None
        if x.shape[-2] < x.shape[-1]:
            span = _Span.of(torch.cat([centred, mean[..., None, :]], -2))
            centred = span.coordinates[..., :-1, :]
        covariance = _gram(centred.mT * shares.sqrt()[..., None, :])
        covariance /= covariance.diagonal(0, -2, -1).sum(-1).clamp(min=1e-12)[..., None, None]
        factor = _cholesky(covariance, shrinkage / count.clamp(max=x.shape[-1]))
        z = torch.linalg.solve_triangular(factor.mT, centred, upper=True, left=False)
        scale = (_squares(z) * shares).sum(-1).clamp(min=1e-12).sqrt()[..., None, None]
        return cls(mean, span, covariance, factor.mul_(scale), count), F.pad(z.div_(scale), (1, 0), value=1)

    def direction(self, weights: Tensor) -> Tensor:
        """The weights on the centred vectors that give the scores of these weights on z, less the intercept."""
        return self._lifted(_solve_transposed(self._factor, weights[..., 1:]))

    def constant(self) -> Tensor:
        """A direction that is about 1 on every vector, for a head has no bias. The vectors' large mean provides it."""
        mean = self._span.coordinates[..., -1, :] if self._span else self.mean
        constant = self._lifted(_solve(_cholesky(self._covariance, 1 / self._count), mean))
        return constant / _dot(constant, self.mean).clamp(min=1e-12)

    def _lifted(self, weights: Tensor) -> Tensor:
        return self._span.lifted(weights) if self._span else weights


def whitening_matrix(x: Tensor, shrinkage: float) -> Tensor:
    """The matrix whose product with vectors like `x` [images, width] whitens them, as far as `shrinkage` lets it."""
    covariance = _gram((x - x.mean(0)).T)
    covariance *= min(x.shape) / shrinkage / covariance.trace().clamp(min=1e-12)
    identity = torch.eye(len(covariance), device=x.device)
    return torch.linalg.solve_triangular(_cholesky(covariance, identity.diagonal()), identity, upper=False)


def logistic_direction(x: Tensor, labels: Tensor, weights: Tensor, penalty: float, shrinkage: float) -> Tensor:
    """Only the weights of a `LogisticSolve`, at half its cost."""
    whitening, z = _Whitening.fit(x, weights, shrinkage)
    return whitening.direction(_minimise(z, labels, weights, _penalties(z, penalty)))


class LogisticSolve:
    """A penalised logistic regression of `labels` [..., images] on pooled vectors `x` [..., images, pooled].

    `penalty` is against the summed loss, in which each image counts `weights` times, for whitened vectors of total
    variance 1.
    """

    def __init__(
        self, x: Tensor, labels: Tensor, penalty: float, weights: Tensor | None = None, shrinkage: float = _SHRINKAGE
    ) -> None:
        weights = torch.ones_like(labels) if weights is None else weights
        self._whitening, z = _Whitening.fit(x, weights, shrinkage)
        penalties = _penalties(z, penalty)
        found = _minimise(z, labels, weights, penalties)
        # One exact step of Newton's method finishes the fit, and its Hessian gives the left-out scores.
        p = _product(z, found).sigmoid()
        self._curvature = weights * p * (1 - p)
        hessian_factor = _cholesky(_gram(z.mT * self._curvature.sqrt()[..., None, :]), penalties)
        found = found - _solve(hessian_factor, _weighted_sum(weights * (p - labels), z) + penalties * found)
        self._residual = weights * (_product(z, found).sigmoid() - labels)
        self._direction = self._whitening.direction(found)
        self._intercept = found[..., :1]
        # Their inner products are z H⁻¹ zᵀ.
        self._halves = torch.linalg.solve_triangular(hessian_factor.mT, z, upper=True, left=False)

    @property
    def degrees_of_freedom(self) -> Tensor:
        """The effective number of weights that the penalty leaves: the sum of the training images' leverages."""
        return (_squares(self._halves) * self._curvature).sum(-1)

    def scores(self, x: Tensor) -> Tensor:
        return _product(x - self._whitening.mean[..., None, :], self._direction) + self._intercept

    def change_without(self, copies: Tensor | None = None) -> Tensor:
        """How each image's score would change, had it been left out of the fit with its `copies`: [..., images].

        `copies` [..., images, most] gives other images by number, padded with -1. With h = z H⁻¹ zᵀ between the images
        that are left out, the change is h · (I - curvature · h)⁻¹ · residual: one Newton step.
        """
        h = _squares(self._halves)
        change = h * self._residual / (1 - self._curvature * h)
        if copies is None:
            return change
        *batch, rows = (copies[..., 0] >= 0).nonzero(as_tuple=True)
        group = torch.cat([rows[:, None], copies[(*batch, rows)]], 1)
        members = (*(index[:, None] for index in batch), group)
        halves = self._halves[members] * (group >= 0)[..., None]
        h = halves @ halves.mT
        remaining = torch.eye(group.shape[1], device=h.device) - self._curvature[members][..., None] * h
        pull = torch.linalg.solve_ex(remaining, self._residual[members][..., None]).result
        change[(*batch, rows)] = (h[:, 0] * pull[..., 0]).sum(1)
        return change

    def left_out_scores(self, x: Tensor) -> np.ndarray:
        """The scores of the training vectors `x`, each as though that image alone had been left out."""
        return (self.scores(x) + self.change_without()).cpu().numpy()

    def line(self) -> "Line":
        intercept = self._intercept - _dot(self._direction, self._whitening.mean)
        return Line(self._direction, intercept, self._whitening.constant())


@dataclass(frozen=True)
class Line:
    """A solve's score as direction · x + intercept, with a direction whose product with every x is about 1."""

    direction: Tensor
    intercept: Tensor
    constant: Tensor

    def of(self, number: int, whitening: Tensor) -> "Line":
        """One of a batch, for vectors as they were before their product with `whitening`."""
        direction, constant = torch.stack([self.direction[number], self.constant[number]]) @ whitening.float()
        return Line(direction, self.intercept[number], constant)

    def outputs(self, architecture: Architecture, slope: float, bias: float, for_steps: bool = False) -> Tensor:
        """Output weights [rows, pooled] whose logit is slope · score + bias."""
        weights = slope * self.direction + (slope * self.intercept + bias) * self.constant
        return architecture.linear_outputs(weights, self.constant, for_steps)


def solve_bytes(images: int, width: int) -> int:
    """The most memory that one solve takes."""
    return 4 * (4 * images * width + 8 * images * min(images, width))


def _penalties(z: Tensor, penalty: float) -> Tensor:
    return F.pad(z.new_full((z.shape[-1] - 1,), penalty), (1, 0), value=_INTERCEPT_PENALTY)


def _product(matrix: Tensor, vector: Tensor) -> Tensor:
    return (vector[..., None, :] @ matrix.mT)[..., 0, :]


def _weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    return (weights[..., None, :] @ rows)[..., 0, :]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1).square()


def _gram(rows: Tensor) -> Tensor:
    """The lower triangle of the rows' inner products, which is all that a Cholesky factor reads."""
    rows = rows.contiguous()
    size = rows.shape[-2]
    gram = rows.new_zeros(*rows.shape[:-2], size, size)
    block = -(-size // 4)
    for start in range(0, size, block):
        gram[..., start:, start : start + block] = inner_products(
            rows[..., start:, :], rows[..., start : start + block, :]
        )
    return gram


def _cholesky(lower: Tensor, diagonal: Tensor) -> Tensor:
    """Unlike `cholesky`, this does not wait for a GPU. A failure shows in scores that are not finite."""
    matrix = lower.clone()
    matrix.diagonal(0, -2, -1).add_(diagonal)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    factor.diagonal(0, -2, -1).masked_fill_(failed[..., None] > 0, torch.nan)
    return factor


def _solve_transposed(factor: Tensor, vector: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor.mT, vector[..., None], upper=True)[..., 0]


def _solve(factor: Tensor, vector: Tensor) -> Tensor:
    return _solve_transposed(factor, torch.linalg.solve_triangular(factor, vector[..., None], upper=False)[..., 0])


def _minimise(z: Tensor, labels: Tensor, weights: Tensor, penalties: Tensor) -> Tensor:
    """Newton's method, with each step found by preconditioned conjugate gradients."""
    prior = _dot(weights, labels) / weights.sum(-1, keepdim=True)
    found = F.pad(prior.logit(1e-6), (0, z.shape[-1] - 1))
    scores = _product(z, found)
    squares = z.square()
    sizes = 2 * 0.5 ** torch.arange(_STEP_SIZES, device=z.device)[:, None]
    signs = (1 - 2 * labels)[..., None, :]
    for _ in range(_NEWTON_STEPS):
        p = scores.sigmoid()
        curvature = weights * p * (1 - p)
        diagonal = _weighted_sum(curvature, squares) + penalties
        residual = _weighted_sum(weights * (labels - p), z) - penalties * found
        step = torch.zeros_like(found)
        direction = residual / diagonal
        length = _dot(residual, direction)
        for _ in range(_CONJUGATE_STEPS):
            product = _weighted_sum(curvature * _product(z, direction), z).addcmul_(penalties, direction)
            size = length / _dot(direction, product).clamp_(min=_TINY)
            step.addcmul_(size, direction)
            residual.addcmul_(size, product, value=-1)
            preconditioned = residual / diagonal
            previous = length.clamp(min=_TINY)
            length = _dot(residual, preconditioned)
            direction = preconditioned.addcmul_(length / previous, direction)
        # A rare class has little curvature at first, so a whole step would overshoot.
        moved = _product(z, step)
        losses = _product(F.softplus((scores[..., None, :] + sizes * moved[..., None, :]) * signs), weights)
        losses += (found[..., None, :] + sizes * step[..., None, :]).square() @ penalties / 2
        size = 2 * 0.5 ** losses.argmin(-1, keepdim=True)
        found = found + size * step
        scores = scores + size * moved
    return found


def platt_scaling(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """The slope and bias that turn held-out scores into log-odds, at the weighed share of positives."""
    counts = np.ones(len(labels)) if weights is None else weights
    positives = counts @ labels
    # Platt's targets keep the slope finite where the scores separate the classes.
    targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (counts.sum() - positives + 2))
    centre = float(np.average(scores, weights=counts))
    spread = max(float(np.average((scores - centre) ** 2, weights=counts)) ** 0.5, 1e-6)
    x = np.stack([(scores - centre) / spread, np.ones(len(scores))], 1).astype(np.float64)

    def loss(line: np.ndarray) -> float:
        logits = x @ line
        return counts @ (np.logaddexp(0, logits) - targets * logits)

    prior = logit(np.average(targets, weights=counts))
    line = np.array([0, prior])
    for _ in range(_PLATT_STEPS):
        p = expit(x @ line)
        step = np.linalg.solve(x.T * (counts * p * (1 - p)) @ x + 1e-9 * np.eye(2), counts * (targets - p) @ x)
        before = loss(line)
        while loss(line + step) > before and abs(step).max() > 1e-7:
            step /= 2
        line += step
        if abs(step).max() < 1e-6:
            break
    # Without a signal, leaving an image out moves its score away from its label. That slope must not count.
    slope, bias = line if line[0] > 0 else (0, prior)
    return float(slope / spread), float(bias - slope * centre / spread)
