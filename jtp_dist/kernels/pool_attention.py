"""Attention over a batch of cached features, for queries that are folded into feature space."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from jtp_dist.kernels.ragged import Ragged


class Batch:
    """Some images of a buffer of features, with their cached key scales [patches, heads]."""

    def __init__(self, ragged: Ragged, key_scale: Tensor) -> None:
        self.ragged, self.key_scale, self.count = ragged, key_scale, len(ragged.starts)

    @cached_property
    def scale(self) -> Tensor:
        """It and `bias` broadcast over [images, longest, candidates, heads]."""
        return self.key_scale.index_select(0, self.ragged.rows.flatten()).view(self.count, self.ragged.longest, 1, -1)

    @cached_property
    def bias(self) -> Tensor:
        outside = self.ragged.rows >= (self.ragged.starts + self.ragged.lengths)[:, None]
        return torch.where(outside, -torch.inf, 0.0)[:, :, None, None]

    def attend(self, u: Tensor) -> Tensor:
        """Σ softmax(key_scale · (x · u)) x, from [groups, candidates, heads, width] to [images, the same].

        Each run of images / groups images shares its queries. The type of u is the compute type.
        """
        return _Attend.apply(u, self)

    def weights(self, u: Tensor) -> Tensor:
        """The softmax alone: float32 [images, longest, candidates, heads]."""
        return torch.addcmul(self.bias, self.scores(u), self.scale).softmax(1)

    def mean(self, scaled: bool = False) -> Tensor:
        """Each image's mean patch, float32 [images, 1, width]. If `scaled`, one for each head, under its key scale."""
        weights = self.bias.softmax(1) * (self.scale if scaled else 1)
        return self.pool(weights.to(self.ragged.x.dtype))[:, 0].float()

    def images(self) -> list[Tensor]:
        """Each image's features. It waits for the device."""
        spans = zip(self.ragged.starts.tolist(), self.ragged.lengths.tolist(), strict=True)
        return [self.ragged.x[start : start + length] for start, length in spans]

    def scores(self, w: Tensor) -> Tensor:
        return self.ragged.scores(w.flatten(1, 2)).unflatten(2, w.shape[1:3])

    def pool(self, p: Tensor) -> Tensor:
        return self.ragged.pool(p.flatten(2)).unflatten(1, p.shape[2:])


def softmax_backward(gradient: Tensor, p: Tensor, dim: int) -> Tensor:
    """p · (gradient - Σ p · gradient), in one pass."""
    return torch.ops.aten._softmax_backward_data.default(gradient, p, dim, p.dtype)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, batch: Batch) -> Tensor:
        p = batch.weights(u)
        ctx.batch, ctx.p, ctx.groups = batch, p, len(u)
        return batch.pool(p.to(u.dtype)).to(u.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        batch, p = ctx.batch, ctx.p
        through = softmax_backward(batch.scores(gradient).float(), p, 1).mul_(batch.scale)
        by_image = batch.pool(through.to(gradient.dtype))
        return by_image.unflatten(0, (ctx.groups, -1)).sum(1).to(gradient.dtype), None
