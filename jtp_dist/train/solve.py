"""A solved start. With the query held still, the output weights are a small logistic regression."""

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 5
# Penalties on the squared weights, against the summed loss, for pooled vectors of unit variance.
PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
_ITERATIONS = 150
_GATE = 4.0  # Where SiLU is nearly linear.


def solve_outputs(x: Tensor, labels: Tensor, gated: bool) -> tuple[Tensor, float]:
    """Output weights [rows, pooled] for pooled vectors [images, pooled], and their cross-validated loss.

    There is no bias, but the vectors share a large mean, which the penalty barely touches and which serves as one.
    """
    if not gated:
        weights, loss = logistic(x, labels)
        return weights[None], loss
    directions, energy = _principal_directions(x)
    ridge = energy.sum() / len(x) * 0.1
    a = directions @ ((x @ directions).sum(0) * _GATE / (energy + ridge))
    b, loss = logistic(x * F.silu(x @ a)[:, None], labels)
    return torch.stack([a, b]), loss


def logistic(x: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """Weights without a bias, under the penalty with the lowest loss in cross-validation, and that loss.

    Every penalty and fold is a column of one problem. In the principal directions a diagonal bounds the curvature,
    so accelerated gradient steps of a safe size converge quickly, with no matrix to invert.
    """
    spread = x.var(0).sum().sqrt().clamp(min=1e-6)
    directions, energy = _principal_directions(x / spread)
    z = x @ directions / spread
    fold = torch.empty_like(labels, dtype=torch.long)
    fold[labels.argsort(stable=True)] = torch.arange(len(x), device=x.device) % FOLDS
    # The last of each penalty's columns holds no image out.
    used = (fold[:, None] != torch.arange(FOLDS + 1, device=x.device)).float().repeat(1, len(PENALTIES))
    penalty = torch.tensor(PENALTIES, device=x.device).repeat_interleave(FOLDS + 1)
    size = 1 / (energy[:, None] / 4 + penalty)
    weights = ahead = torch.zeros_like(size)
    for iteration in range(_ITERATIONS):
        gradient = z.T @ ((z @ ahead).sigmoid_().sub_(labels[:, None]).mul_(used)) + penalty * ahead
        stepped = ahead - size * gradient
        weights, ahead = stepped, stepped + iteration / (iteration + 3) * (stepped - weights)
    losses = F.binary_cross_entropy_with_logits(z @ weights, labels[:, None].expand_as(used), reduction="none")
    held_out = (losses * (1 - used)).view(len(x), len(PENALTIES), -1).sum(2).mean(0)
    best = int(held_out.argmin())
    return directions @ weights[:, best * (FOLDS + 1) + FOLDS] / spread, float(held_out[best])


def _principal_directions(x: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal columns that span the rows of x, and the sum of squares along each. From the smaller Gram matrix."""
    wide, x = x.shape[0] < x.shape[1], x.double()
    energy, vectors = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
    kept = energy > energy[-1] * 1e-10
    energy, vectors = energy[kept], vectors[:, kept]
    return (x.T @ vectors / energy.sqrt() if wide else vectors).float(), energy.float()
