"""With the query held still, a head's output weights are a logistic regression on the pooled vectors.

docs/quality.md explains the penalty and the left-out scores.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from jtp_dist.model.architecture import Architecture

# The penalty is on wᵀ(C + shrinkage · v · I)w, where C is the vectors' covariance and v their mean variance. So it
# weighs most on the few directions in which all images differ, which would otherwise crowd out a rare tag's own.
_SHRINKAGE = 2.0
_INTERCEPT_PENALTY = 1e-3
# The counts are fixed, so that a GPU is never waited for.
_NEWTON_STEPS = 7
_CONJUGATE_STEPS = 6
_STEP_SIZES = 12  # Tried for each step of Newton's method, from 2 down by halves.
_TINY = 1e-30


@dataclass(frozen=True)
class _Whitening:
    """Takes vectors to coordinates in which the penalty is their squared length, after a first coordinate of 1."""

    mean: Tensor
    _basis: Tensor | None
    _covariance: Tensor
    _factor: Tensor
    _count: int

    @classmethod
    def fit(cls, x: Tensor, shrinkage: float) -> tuple[Self, Tensor]:
        """The whitening of `x`, and `x` in its coordinates."""
        mean = x.mean(0)
        # With fewer images than dimensions, all the work fits into the span of the images.
        basis = torch.linalg.qr(x.T).Q if len(x) < x.shape[1] else None
        centred = x - mean if basis is None else (x - mean) @ basis
        covariance = _gram(centred)
        covariance /= covariance.trace().clamp(min=1e-12)
        factor = _cholesky(covariance, shrinkage / len(covariance))
        z = torch.linalg.solve_triangular(factor.T, centred, upper=True, left=False)
        scale = (z.square().sum() / len(z)).clamp(min=1e-12).sqrt()
        return cls(mean, basis, covariance, factor.mul_(scale), len(x)), F.pad(z.div_(scale), (1, 0), value=1)

    def __call__(self, x: Tensor) -> Tensor:
        z = torch.linalg.solve_triangular(self._factor.T, self._in_basis(x - self.mean), upper=True, left=False)
        return F.pad(z, (1, 0), value=1)

    def direction(self, weights: Tensor) -> Tensor:
        """The weights on the centred vectors that give the scores of these weights on z, less the intercept."""
        return self._from_basis(torch.linalg.solve_triangular(self._factor.T, weights[1:, None], upper=True)[:, 0])

    def constant(self) -> Tensor:
        """A direction that is about 1 on every vector, for a head has no bias. The vectors' large mean provides it."""
        mean = self._in_basis(self.mean)
        constant = torch.cholesky_solve(mean[:, None], _cholesky(self._covariance, 1 / self._count))[:, 0]
        return self._from_basis(constant / (constant @ mean).clamp(min=1e-12))

    def _in_basis(self, x: Tensor) -> Tensor:
        return x if self._basis is None else x @ self._basis

    def _from_basis(self, weights: Tensor) -> Tensor:
        return weights if self._basis is None else self._basis @ weights


def logistic_direction(x: Tensor, labels: Tensor, penalty: float, shrinkage: float = _SHRINKAGE) -> Tensor:
    """Only the weights of a `LogisticSolve`, at half its cost."""
    whitening, z = _Whitening.fit(x, shrinkage)
    return whitening.direction(_minimise(z, labels, _penalties(z, penalty)))


class LogisticSolve:
    """A penalised logistic regression of `labels` [images] on pooled vectors `x` [images, pooled].

    `penalty` is against the summed loss, for whitened vectors of total variance 1.
    """

    def __init__(self, x: Tensor, labels: Tensor, penalty: float) -> None:
        self._whitening, z = _Whitening.fit(x, _SHRINKAGE)
        penalties = _penalties(z, penalty)
        weights = _minimise(z, labels, penalties)
        # One exact step of Newton's method finishes the fit, and its Hessian gives the left-out scores.
        p = (z @ weights).sigmoid()
        self._curvature = p * (1 - p)
        self._hessian_factor = _cholesky(_gram(z * self._curvature.sqrt()[:, None]), penalties)
        gradient = (p - labels) @ z + penalties * weights
        weights = weights - torch.cholesky_solve(gradient[:, None], self._hessian_factor)[:, 0]
        self._residual = (z @ weights).sigmoid() - labels
        self._direction = self._whitening.direction(weights)
        self._intercept = weights[0]
        self._halves = self._halved(z)

    @property
    def degrees_of_freedom(self) -> float:
        """The effective number of weights that the penalty leaves: the sum of the training images' leverages."""
        return float(torch.linalg.vector_norm(self._halves, dim=1).square() @ self._curvature)

    def _halved(self, z: Tensor) -> Tensor:
        """Vectors whose inner products are z H⁻¹ zᵀ."""
        return torch.linalg.solve_triangular(self._hessian_factor.T, z, upper=True, left=False)

    def scores(self, x: Tensor) -> Tensor:
        return (x - self._whitening.mean) @ self._direction + self._intercept

    def change_without(self, x: Tensor, left_out: Tensor) -> Tensor:
        """How each vector's score would change, had some training images been left out of the fit: [images].

        `x` begins with the training vectors. `left_out` [images, most] gives training images by number, padded with -1.
        With h = z H⁻¹ zᵀ between the images, the change is h · (I - curvature · h)⁻¹ · residual: one Newton step.
        """
        halves = torch.cat([self._halves, self._halved(self._whitening(x[len(self._halves) :]))])
        change = x.new_zeros(len(x))
        sizes = (left_out >= 0).sum(1)
        for size in filter(None, sizes.unique().tolist()):
            rows = (sizes == size).nonzero()[:, 0]
            group = left_out[rows, :size]
            members = halves[group]
            remaining = torch.eye(size, device=x.device) - self._curvature[group][..., None] * (members @ members.mT)
            pull = torch.linalg.solve_ex(remaining, self._residual[group]).result
            change[rows] = torch.einsum("id,igd,ig->i", halves[rows], members, pull)
        return change

    def left_out_scores(self, x: Tensor) -> np.ndarray:
        """The scores of the training vectors `x`, each as though that image alone had been left out."""
        alone = torch.arange(len(x), device=x.device)[:, None]
        return (self.scores(x) + self.change_without(x, alone)).cpu().numpy()

    def outputs(self, architecture: Architecture, slope: float, bias: float) -> Tensor:
        """Output weights [rows, pooled] whose logit is slope · score + bias."""
        weights = slope * self._direction
        intercept = slope * self._intercept + bias - weights @ self._whitening.mean
        constant = self._whitening.constant()
        return architecture.linear_outputs(weights + intercept * constant, constant)


def _penalties(z: Tensor, penalty: float) -> Tensor:
    return F.pad(z.new_full((z.shape[1] - 1,), penalty), (1, 0), value=_INTERCEPT_PENALTY)


def _gram(x: Tensor) -> Tensor:
    """The lower triangle of xᵀx, which is all that a Cholesky factor reads, in five eighths of the arithmetic."""
    gram = x.new_zeros(x.shape[1], x.shape[1])
    block = -(-x.shape[1] // 4)
    for start in range(0, x.shape[1], block):
        gram[start:, start : start + block] = x[:, start:].T @ x[:, start : start + block]
    return gram


def _cholesky(lower: Tensor, diagonal: Tensor | float) -> Tensor:
    matrix = lower.clone()
    matrix.diagonal().add_(diagonal)
    return torch.linalg.cholesky(matrix)


def _minimise(z: Tensor, labels: Tensor, penalties: Tensor) -> Tensor:
    """Newton's method, with each step found by preconditioned conjugate gradients."""
    weights = F.pad(labels.mean().logit(1e-6)[None], (0, z.shape[1] - 1))
    scores = z @ weights
    mean_squares = torch.linalg.vector_norm(z, dim=0).square() / len(z)
    sizes = 2 * 0.5 ** torch.arange(_STEP_SIZES, device=z.device)[:, None]
    for _ in range(_NEWTON_STEPS):
        p = scores.sigmoid()
        curvature = p * (1 - p)
        diagonal = curvature.sum() * mean_squares + penalties
        residual = (labels - p) @ z - penalties * weights
        step = torch.zeros_like(weights)
        direction = residual / diagonal
        length = residual @ direction
        for _ in range(_CONJUGATE_STEPS):
            product = torch.addmv(penalties * direction, z.T, curvature * (z @ direction))
            size = length / (direction @ product).clamp(min=_TINY)
            step.addcmul_(size, direction)
            residual.addcmul_(size, product, value=-1)
            preconditioned = residual / diagonal
            previous = length.clamp(min=_TINY)
            length = residual @ preconditioned
            direction = preconditioned.addcmul_(length / previous, direction)
        # A rare class has little curvature at first, so a whole step would overshoot.
        tried_weights = weights + sizes * step
        tried_scores = scores + sizes * (z @ step)
        losses = F.softplus(tried_scores * (1 - 2 * labels)).sum(1) + tried_weights.square() @ penalties / 2
        best = losses.argmin(0, keepdim=True)
        weights = tried_weights[best][0]
        scores = tried_scores[best][0]
    return weights


def platt_scaling(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The slope and bias that turn held-out scores into log-odds, at the share of positives that `labels` has."""
    positives = int(labels.sum())
    # Platt's targets keep the slope finite where the scores separate the classes.
    targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (len(labels) - positives + 2))
    centre, spread = float(scores.mean()), max(float(scores.std()), 1e-6)
    x = np.stack([(scores - centre) / spread, np.ones(len(scores))], 1).astype(np.float64)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = x @ line
        return np.sum(np.logaddexp(0, logits) - targets * logits), (expit(logits) - targets) @ x

    # Without a signal, leaving an image out moves its score away from its label. The bound keeps that out.
    slope, bias = minimize(loss, [0.0, 0.0], jac=True, bounds=[(0, None), (None, None)], tol=1e-12).x
    return float(slope / spread), float(bias - slope * centre / spread)
