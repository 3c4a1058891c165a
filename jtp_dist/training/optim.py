"""One update for all heads of a pack, whatever their optimizers and settings.

Schedule-free AdamW, AdamW and a moving average are one rule with different coefficients. The host works those out
for a whole epoch ahead, so the update has no branch, reads nothing back from the device, and fits in a CUDA graph.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jtp_dist.manifest.settings import Recipe

# Gradients are taken at Y. X is the optimizer's answer, and SERVED its moving average, or X itself.
SLOTS = Y, Z, X, EXP_AVG_SQ, EXP_AVG, SERVED = range(6)
COUNTERS = LOSS_SCALE, CLEAN_STEPS, LOSS_SUM = range(3)

_FIRST_LOSS_SCALE, _GROWTH_STEPS = 4096.0, 200


class OptimizerState(NamedTuple):
    weights: Tensor  # float32 [heads, slots, rows, pooled]
    counters: Tensor  # float32 [heads, tallies]


def begin(heads: Tensor, dtype: torch.dtype) -> OptimizerState:
    weights = heads[:, None].repeat(1, len(SLOTS), 1, 1)
    weights[:, [EXP_AVG_SQ, EXP_AVG]] = 0
    counters = heads.new_zeros(len(heads), len(COUNTERS))
    counters[:, LOSS_SCALE] = _FIRST_LOSS_SCALE if dtype == torch.float16 else 1
    return OptimizerState(weights, counters)


def coefficients(recipe: Recipe, done: int, count: int, total: int) -> np.ndarray:
    """For `count` steps after `done`, of `total` at most: float32 [count, 9], in the order that `update` unpacks."""
    t = np.arange(1, done + count + 1, dtype=np.float64)
    rate = recipe.lr * np.minimum(1, t / max(recipe.warmup_steps, 1))
    if recipe.optimizer == "schedulefree":
        weight = (1 - recipe.beta1) * recipe.beta1_c if recipe.beta1_c else 1
        average = np.minimum(1, weight * rate**2 / np.cumsum(rate**2))
        decay, momentum, mix = np.full_like(t, recipe.weight_decay), 0.0, recipe.beta1
    else:
        rate *= np.clip((total - t + 1) / max(recipe.decay_fraction * total, 1), 0, 1)
        cosine = (1 + np.cos(np.pi * (t - 1) / max(total - 1, 1))) / 2
        decay = recipe.weight_decay_end + (recipe.weight_decay - recipe.weight_decay_end) * cosine
        average, momentum, mix = np.ones_like(t), recipe.beta1, 0.0
    ema = np.minimum(recipe.ema_decay or 0, t / (t + 9))  # Ramped in, so that the average forgets the start.
    columns = (
        rate / (1 - momentum**t),
        rate * decay,
        1 - momentum,
        1 - recipe.beta2,
        1 / (1 - recipe.beta2**t),
        average,
        mix,
        1 - ema,
        recipe.grad_clip or np.inf,
    )
    return np.stack(np.broadcast_arrays(*columns), 1)[done:].astype(np.float32)


def update(state: OptimizerState, gradient: Tensor, table: Tensor, scaled: bool) -> None:
    """Step in place. `gradient` is [heads, rows, pooled] and `table` [heads, coefficients].

    If the loss is `scaled`, a head whose gradient overflowed skips the step and halves its own scale.
    """
    rate, decay, fresh, fresh_square, unbias, average, mix, fresh_served, clip = table.T[:, :, None, None]
    y, z, x, square, momentum, served = state.weights.unbind(1)
    scale, clean = state.counters[:, LOSS_SCALE], state.counters[:, CLEAN_STEPS]
    if scaled:
        gradient, before = gradient / scale[:, None, None], state.weights.clone()
    norm = torch.linalg.vector_norm(gradient, dim=(1, 2), keepdim=True)
    gradient = gradient * (clip / (norm + 1e-6)).clamp_(max=1)
    momentum.lerp_(gradient, fresh)
    square.lerp_(gradient.square_(), fresh_square)
    z.addcdiv_(momentum * rate, (square * unbias).sqrt_().add_(1e-8), value=-1).addcmul_(y, decay, value=-1)
    x.lerp_(z, average)
    y.copy_(z).lerp_(x, mix)
    served.lerp_(x, fresh_served)
    if scaled:
        finite = norm.isfinite().flatten()
        state.weights.copy_(torch.where(finite[:, None, None, None], state.weights, before))
        clean.add_(1).mul_(finite)
        grow = clean >= _GROWTH_STEPS
        scale.mul_(torch.where(finite, torch.where(grow, 2.0, 1.0), 0.5)).clamp_(2.0**-14, 2.0**16)
        clean.mul_(~grow)
