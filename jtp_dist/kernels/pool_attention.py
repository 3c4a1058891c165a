"""The pool's attention over cached features. Queries arrive multiplied by the key matrix, so no keys are computed."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from jtp_dist.kernels.ragged import Ragged


class Batch:
    """A batch of images in a buffer of features. `key_scale` [patches, heads] is the cached 1 / RMS of each key."""

    def __init__(self, ragged: Ragged, key_scale: Tensor) -> None:
        self.ragged = ragged
        self.key_scale = key_scale
        self.count = len(ragged.starts)

    @cached_property
    def scale(self) -> Tensor:
        """The batch's key scales: [images, 1, heads, longest]."""
        return self.ragged.gather(self.key_scale)[:, None]

    def attend(self, u: Tensor) -> Tensor:
        """Compute Σ softmax(key_scale · (x · u)) x over each image's patches, in u's dtype.

        u is [groups, candidates, heads, width], and each consecutive images / groups images share one group's queries.
        The result is [images, candidates, heads, width].
        """
        return _Attend.apply(u, self)

    def attend_sharpened(self, u: Tensor, factors: Tensor) -> Tensor:
        """`attend` under multiples of each image's own queries u [images, m, heads, width], which share their scores.

        The `factors` [images, m, multiples, heads] are positive. The result is [images, m, multiples, heads, width].
        """
        scores = self.ragged.scaled_scores(u.flatten(1, 2), self.key_scale).unflatten(1, u.shape[1:3])
        weights = (scores[:, :, None] * factors[..., None]).softmax(4).to(u.dtype)
        return self.ragged.pool(weights.flatten(1, 3)).unflatten(1, factors.shape[1:]).to(u.dtype)

    def attend_plainly(self, w: Tensor) -> Tensor:
        """Compute Σ softmax(x · w) x, without key scales, for each image's own w [images, m, width], in float32."""
        weights = (self.ragged.scores(w) + self.ragged.mask[:, None]).softmax(2)
        return self.ragged.pool(weights.to(w.dtype)).float()

    def peak(self, w: Tensor) -> Tensor:
        """Average the scores x · w of each image's own w [images, m, width] by their softmax: float32 [images, m]."""
        scores = self.ragged.scores(w).float()
        return ((scores + self.ragged.mask[:, None]).softmax(2) * scores).sum(2)

    def weights(self, u: Tensor) -> Tensor:
        """Return the attention weights of the queries u: float32 [images, candidates, heads, longest]."""
        return self.ragged.scaled_scores(u.flatten(1, 2), self.key_scale).softmax(2).unflatten(1, u.shape[1:3])

    def mean(self, scaled: bool = False) -> Tensor:
        """Return each image's mean patch: float32 [images, 1, width].

        With `scaled`, patches are first multiplied by each attention head's key scale, giving [images, heads, width].
        """
        weights = self.ragged.mask.softmax(1)[:, None, None] * (self.scale if scaled else 1)
        return self.pool(weights.to(self.ragged.x.dtype))[:, 0].float()

    def patches_at(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 features and the key scales at `places` [images, count], in shares of the lengths."""
        lengths = self.ragged.lengths[:, None]
        rows = (self.ragged.starts[:, None] + (places * lengths).long().minimum(lengths - 1)).flatten()
        return self.ragged.x[rows].float(), self.key_scale[rows]

    def images(self) -> list[Tensor]:
        """Return each image's features, [patches, width]. This synchronizes with the device."""
        spans = zip(self.ragged.starts.tolist(), self.ragged.lengths.tolist(), strict=True)
        return [self.ragged.x[start : start + length] for start, length in spans]

    def scores(self, w: Tensor) -> Tensor:
        return self.ragged.scores(w.flatten(1, 2)).unflatten(1, w.shape[1:3])

    def pool(self, p: Tensor) -> Tensor:
        return self.ragged.pool(p.flatten(1, 2)).unflatten(1, p.shape[1:3])


def softmax_backward(gradient: Tensor, p: Tensor, dim: int) -> Tensor:
    """Compute p · (gradient - Σ p · gradient) in one pass, where p is the softmax's output."""
    return torch.ops.aten._softmax_backward_data.default(gradient, p, dim, p.dtype)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, batch: Batch) -> Tensor:
        p = batch.weights(u)
        ctx.batch = batch
        ctx.p = p
        ctx.groups = len(u)
        return batch.pool(p.to(u.dtype)).to(u.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        batch = ctx.batch
        p = ctx.p
        score_gradient = softmax_backward(batch.scores(gradient).float(), p, 3).mul_(batch.scale)
        by_image = batch.pool(score_gradient.to(gradient.dtype))
        return by_image.unflatten(0, (ctx.groups, -1)).sum(1).to(gradient.dtype), None
