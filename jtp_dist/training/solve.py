"""A solved start. With the query held still, the output weights are a small regression. See docs/quality.md."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.model.architecture import Architecture

# On the squared weights, against the summed squared error, for pooled vectors of unit variance.
PENALTIES = (0.5, 1.0, 2.0, 4.0)
_SHRINKAGE = 0.3  # Added to the noise's covariance, as a share of its mean variance.
_EVIDENCE = 0.25  # Of an image's loss, when fits are weighed. Below 1, since their losses are themselves noisy.
_WHITENED_ODDS = 2.0  # Prior log-odds in favour of the whitened fits.
_NEWTON_STEPS = 15


class _Fits(NamedTuple):
    weights: Tensor  # [penalties, pooled]
    losses: Tensor  # [penalties], with each image left out in turn.
    one: Tensor  # [pooled]: weights that give about 1 on any image.


def whitening(noise: Tensor) -> Tensor:
    """A matrix under which these changes of pooled vectors, [count, pooled], are about as large in every direction."""
    covariance = noise.T @ noise
    identity = torch.eye(len(covariance), device=noise.device)
    lower = torch.linalg.cholesky(covariance / covariance.diag().mean().clamp(min=1e-12) + _SHRINKAGE * identity)
    return torch.linalg.solve_triangular(lower, identity, upper=False).T


def solve_outputs(
    x: Tensor, labels: Tensor, architecture: Architecture, white: Tensor | None = None
) -> tuple[Tensor, float]:
    """Output weights [rows, pooled] for pooled vectors [images, pooled], and their cross-validated loss.

    They are a blend of fits under each penalty, as x is and after `white`, in which those with lower losses weigh more.
    """
    fits, losses, one = _fit(x, labels)
    odds = torch.zeros_like(losses)
    if white is not None:
        odds = torch.cat([odds, odds + _WHITENED_ODDS])
        whitened = _fit(x @ white, labels)
        fits, losses = torch.cat([fits, whitened.weights @ white.T]), torch.cat([losses, whitened.losses])
    shares = (odds - _EVIDENCE * len(x) * losses).softmax(0)
    weights, loss = shares @ fits, float(shares @ losses)
    return architecture.linear_outputs(weights, one), loss


def _fit(x: Tensor, labels: Tensor) -> _Fits:
    """Ridge regressions, each scaled to a logit. There is no bias, but the vectors share a mean that serves as one."""
    mean, targets = x.mean(0), labels - labels.mean()
    variance = x.var(0).sum().clamp(min=1e-12)
    directions, energy = _principal_directions(x - mean)
    z = (x - mean) @ directions
    inverse = 1 / (energy + variance * x.new_tensor(PENALTIES)[:, None])
    weights = inverse * (targets @ z)
    leverage = inverse @ z.square().T + 1 / len(x)
    left_out = (weights @ z.T - leverage * targets) / (1 - leverage).clamp(min=1e-6)
    slope, bias, losses = _calibrate(left_out, labels)
    weights = slope[:, None] * weights @ directions.T
    one = mean - directions @ (mean @ directions * energy / (energy + variance))  # The mean, less what varies.
    one = one / (one @ mean).clamp(min=1e-12)
    return _Fits(weights + (bias - weights @ mean)[:, None] * one, losses, one)


def _calibrate(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of scores [fits, images], the slope and bias of a logistic regression, and its loss."""
    positives = labels.sum()
    # Platt's targets, which keep the slope finite where the scores separate the classes.
    targets = torch.where(labels > 0, (positives + 1) / (positives + 2), 1 / (len(labels) - positives + 2)).double()
    x = F.pad(scores.double()[..., None], (0, 1), value=1)
    weights, damping = x.new_zeros(len(x), 2, 1), 1e-9 * torch.eye(2, device=x.device)
    for _ in range(_NEWTON_STEPS):
        p = (x @ weights).sigmoid()
        weights -= torch.linalg.solve(x.mT @ (x * p * (1 - p)) + damping, x.mT @ (p - targets[:, None]))
    # Without a signal, leaving an image out moves its score away from its label. That is nothing to learn.
    weights[:, 0].clamp_(min=0)
    losses = F.binary_cross_entropy_with_logits((x @ weights)[..., 0], targets.expand_as(scores), reduction="none")
    return weights[:, 0, 0].float(), weights[:, 1, 0].float(), losses.mean(1).float()


def _principal_directions(x: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal columns that span the rows of x, and the sum of squares along each. From the smaller Gram matrix."""
    wide, x = x.shape[0] < x.shape[1], x.double()
    energy, vectors = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
    kept = energy > energy[-1] * 1e-10
    energy, vectors = energy[kept], vectors[:, kept]
    return (x.T @ vectors / energy.sqrt() if wide else vectors).float(), energy.float()
