"""With the query held still, a head's output weights are a logistic regression on the pooled vectors.

docs/quality.md explains the penalty and the left-out scores.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from jtp_dist.model.architecture import Architecture

# The penalty is on wᵀ(C + shrinkage · v · I)w, where C is the vectors' covariance and v their mean variance. So it
# weighs most on the few directions in which all images differ, which would otherwise crowd out a rare tag's own.
_SHRINKAGE = 4.0
_INTERCEPT_PENALTY = 1e-3
_LBFGS_STEPS = 60


class LogisticSolve:
    """A penalised logistic regression of `labels` [images] on pooled vectors `x` [images, pooled].

    `penalty` is against the summed loss, for whitened vectors of total variance 1.
    """

    def __init__(self, x: Tensor, labels: Tensor, penalty: float) -> None:
        self._mean = x.mean(0)
        # With fewer images than dimensions, all the work fits into the span of the images.
        basis = torch.linalg.qr(x.T).Q if len(x) < x.shape[1] else None
        centred, mean = (rows if basis is None else rows @ basis for rows in (x - self._mean, self._mean))
        covariance = centred.T @ centred / len(x)
        variance = covariance.trace().clamp(min=1e-12)
        identity = torch.eye(len(covariance), device=x.device)

        # A head has no bias. The vectors share a large mean, so some direction is about 1 on every image.
        constant = torch.cholesky_solve(mean[:, None], torch.linalg.cholesky(covariance / variance + identity / len(x)))
        constant = constant[:, 0] / (constant[:, 0] @ mean).clamp(min=1e-12)
        self._constant = constant if basis is None else basis @ constant

        factor = torch.linalg.cholesky(covariance / variance + _SHRINKAGE / len(covariance) * identity)
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False).T
        z = centred @ whitening
        scale = (z.square().sum() / len(z)).clamp(min=1e-12).rsqrt()
        self._whitening = scale * (whitening if basis is None else basis @ whitening)
        z = F.pad(scale * z, (1, 0), value=1)

        penalties = z.new_full(z.shape[1:], penalty)
        penalties[0] = _INTERCEPT_PENALTY
        weights = _minimise(z, labels, penalties)
        # One step of Newton's method finishes the fit, and its Hessian gives the left-out scores.
        p = (z @ weights).sigmoid()
        weighted = z * (p * (1 - p)).sqrt()[:, None]
        self._hessian_factor = torch.linalg.cholesky(weighted.T @ weighted + penalties.diag())
        gradient = z.T @ (p - labels) + penalties * weights
        self._weights = weights - torch.cholesky_solve(gradient[:, None], self._hessian_factor)[:, 0]
        self._curvature = p * (1 - p)
        self._residual = (z @ self._weights).sigmoid() - labels

    def scores(self, x: Tensor) -> Tensor:
        return (x - self._mean) @ (self._whitening @ self._weights[1:]) + self._weights[0]

    def change_without(self, x: Tensor, left_out: Tensor) -> Tensor:
        """How each vector's score would change, had some training images been left out of the fit: [images].

        `x` begins with the training vectors. `left_out` [images, most] gives training images by number, padded with -1.
        With h = z H⁻¹ zᵀ between the images, the change is h · (I - curvature · h)⁻¹ · residual: one Newton step.
        """
        z = F.pad((x - self._mean) @ self._whitening, (1, 0), value=1)
        halves = torch.linalg.solve_triangular(self._hessian_factor, z.T, upper=False).T
        change = x.new_zeros(len(x))
        sizes = (left_out >= 0).sum(1)
        for size in filter(None, sizes.unique().tolist()):
            rows = (sizes == size).nonzero()[:, 0]
            group = left_out[rows, :size]
            members = halves[group]
            remaining = torch.eye(size, device=x.device) - self._curvature[group][..., None] * (members @ members.mT)
            pull = torch.linalg.solve(remaining, self._residual[group])
            change[rows] = torch.einsum("id,igd,ig->i", halves[rows], members, pull)
        return change

    def left_out_scores(self, x: Tensor) -> np.ndarray:
        """The scores of the training vectors `x`, each as though that image alone had been left out."""
        alone = torch.arange(len(x), device=x.device)[:, None]
        return (self.scores(x) + self.change_without(x, alone)).cpu().numpy()

    def outputs(self, architecture: Architecture, slope: float, bias: float) -> Tensor:
        """Output weights [rows, pooled] whose logit is slope · score + bias."""
        weights = slope * self._whitening @ self._weights[1:]
        intercept = slope * self._weights[0] + bias - weights @ self._mean
        return architecture.linear_outputs(weights + intercept * self._constant, self._constant)


def _minimise(z: Tensor, labels: Tensor, penalties: Tensor) -> Tensor:
    weights = z.new_zeros(z.shape[1])
    weights[0] = labels.mean().logit(1e-6)

    def loss() -> Tensor:
        scores = z @ weights
        weights.grad = (scores.sigmoid() - labels) @ z + penalties * weights
        return F.binary_cross_entropy_with_logits(scores, labels, reduction="sum") + penalties @ weights.square() / 2

    torch.optim.LBFGS([weights], max_iter=_LBFGS_STEPS, tolerance_change=1e-4, line_search_fn="strong_wolfe").step(loss)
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
