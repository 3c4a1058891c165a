"""One update for all heads of a pack, whatever their optimizers and settings.

Schedule-free AdamW, AdamW and a moving average are one rule with different coefficients. The host works those out
for a whole epoch ahead, so the update has no branch, reads nothing back from the device, and fits in a CUDA graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jtp_dist.manifest.settings import Recipe

# The slots of a head's state. Gradients are taken at Y, Z is the iterate that they move, and X is the average of Z
# that the optimizer gives as its answer (Defazio and others, "The Road Less Scheduled"). SERVED is X's moving average.
SLOTS = Y, Z, X, EXP_AVG_SQ, EXP_AVG, SERVED = range(6)
# fp16's loss scale, the steps since it last overflowed, and the epoch's summed loss.
COUNTERS = LOSS_SCALE, CLEAN_STEPS, LOSS_SUM = range(3)

_FIRST_LOSS_SCALE = 4096.0
_GROWTH_STEPS = 200


class OptimizerState(NamedTuple):
    weights: Tensor  # float32 [heads, slots, rows, pooled]
    counters: Tensor  # float32 [heads, counters]

    @classmethod
    def stack(cls, states: Sequence["OptimizerState"]) -> "OptimizerState":
        return cls(*(torch.cat(parts) for parts in zip(*states, strict=True)))

    def of(self, head: int) -> "OptimizerState":
        """A view of one head's state."""
        return OptimizerState(self.weights[head : head + 1], self.counters[head : head + 1])

    def copy_(self, other: "OptimizerState") -> None:
        self.weights.copy_(other.weights)
        self.counters.copy_(other.counters)


class Coefficients(NamedTuple):
    """The numbers of a step: arrays over steps in `coefficients`, and tensors over heads in `update`."""

    step_size: Any  # The learning rate, over the first moment's bias correction.
    query_scale: Any  # The query's step size over the output weights'.
    decay: Any  # The learning rate times the weight decay.
    one_minus_beta1: Any  # 1 where the optimizer has no momentum.
    one_minus_beta2: Any
    inverse_bias_correction2: Any
    average_weight: Any  # Of Z in the new X. 1 for AdamW.
    interpolation: Any  # Of X in Y. 0 for AdamW.
    one_minus_ema_decay: Any
    max_grad_norm: Any


def initial_state(heads: Tensor, dtype: torch.dtype) -> OptimizerState:
    """The state before the first step, for heads [heads, rows, pooled] that are stepped in the compute type `dtype`."""
    weights = heads[:, None].repeat(1, len(SLOTS), 1, 1)
    weights[:, [EXP_AVG_SQ, EXP_AVG]] = 0
    counters = heads.new_zeros(len(heads), len(COUNTERS))
    counters[:, LOSS_SCALE] = _FIRST_LOSS_SCALE if dtype == torch.float16 else 1
    return OptimizerState(weights, counters)


def coefficients(recipe: Recipe, done: int, count: int, total: int, query_gain: float = 1) -> np.ndarray:
    """The `Coefficients` of `count` steps after `done`, of `total` in all: float32 [count, coefficients].

    `query_lr` is the rate of the query as it is served, which moves `query_gain` times as far as the trained one.
    """
    t = np.arange(1, done + count + 1, dtype=np.float64)
    lr = recipe.lr * np.minimum(1, t / max(recipe.warmup_steps, 1))
    if recipe.optimizer == "schedulefree":
        decoupling = (1 - recipe.beta1) * recipe.beta1_c if recipe.beta1_c else 1
        average_weight = np.minimum(1, decoupling * lr**2 / np.cumsum(lr**2))
        weight_decay = np.full_like(t, recipe.weight_decay)
        momentum = 0.0
        interpolation = recipe.beta1
    else:
        lr *= np.clip((total - t + 1) / max(recipe.decay_fraction * total, 1), 0, 1)
        cosine = (1 + np.cos(np.pi * (t - 1) / max(total - 1, 1))) / 2
        average_weight = np.ones_like(t)
        weight_decay = recipe.weight_decay_end + (recipe.weight_decay - recipe.weight_decay_end) * cosine
        momentum = recipe.beta1
        interpolation = 0.0
    ema_decay = np.minimum(recipe.ema_decay or 0, t / (t + 9))  # Ramped in, so that the average forgets the start.
    columns = Coefficients(
        step_size=lr / (1 - momentum**t),
        query_scale=recipe.query_lr / query_gain / recipe.lr if recipe.query_lr else 1,
        decay=lr * weight_decay,
        one_minus_beta1=1 - momentum,
        one_minus_beta2=1 - recipe.beta2,
        inverse_bias_correction2=1 / (1 - recipe.beta2**t),
        average_weight=average_weight,
        interpolation=interpolation,
        one_minus_ema_decay=1 - ema_decay,
        max_grad_norm=recipe.grad_clip or np.inf,
    )
    return np.stack(np.broadcast_arrays(*columns), 1)[done:].astype(np.float32)


def update(state: OptimizerState, gradient: Tensor, table: Tensor, scaled: bool) -> None:
    """Step in place. `gradient` is [heads, rows, pooled] and `table` [heads, coefficients].

    If the loss is `scaled`, a head whose gradient overflowed skips the step and halves its own scale.
    """
    c = Coefficients(*table.T[:, :, None, None])
    y, z, x, exp_avg_sq, exp_avg, served = state.weights.unbind(1)
    scale = state.counters[:, LOSS_SCALE]
    clean = state.counters[:, CLEAN_STEPS]
    if scaled:
        gradient = gradient / scale[:, None, None]
        before = state.weights.clone()
    norm = torch.linalg.vector_norm(gradient, dim=(1, 2), keepdim=True)
    gradient = gradient * (c.max_grad_norm / (norm + 1e-6)).clamp_(max=1)
    exp_avg.lerp_(gradient, c.one_minus_beta1)
    exp_avg_sq.lerp_(gradient.square_(), c.one_minus_beta2)
    denominator = (exp_avg_sq * c.inverse_bias_correction2).sqrt_().add_(1e-8)
    numerator = exp_avg * c.step_size
    numerator[:, :1] *= c.query_scale
    z.addcdiv_(numerator, denominator, value=-1).addcmul_(y, c.decay, value=-1)
    x.lerp_(z, c.average_weight)
    y.copy_(z).lerp_(x, c.interpolation)
    served.lerp_(x, c.one_minus_ema_decay)
    if scaled:
        finite = norm.isfinite().flatten()
        state.weights.copy_(torch.where(finite[:, None, None, None], state.weights, before))
        clean.add_(1).mul_(finite)
        grow = clean >= _GROWTH_STEPS
        scale.mul_(torch.where(finite, torch.where(grow, 2.0, 1.0), 0.5)).clamp_(2.0**-14, 2.0**16)
        clean.mul_(~grow)
