"""Attention on a CPU, an image at a time: large images are multiplied where they lie, and padding costs nothing.

An image's second product follows its first at once, so it finds the patches in the cache, and no temporary is larger
than one image's scores.
"""

import math
from typing import Any

import torch
from torch import Tensor

from jtp_dist.kernels.pool_attention import Batch, softmax_backward
from jtp_dist.kernels.ragged import ROW_MULTIPLE, Ragged, TorchRagged

_FROM_NUMBERS = 200_000  # In the longest image. Below it, one gather and batched products cost less.
_MOST_PARTS = 8  # Divides ROW_MULTIPLE.


def suits(ragged: Ragged) -> bool:
    large = ragged.longest * ragged.x.shape[1] >= _FROM_NUMBERS
    return large and isinstance(ragged, TorchRagged) and ragged.x.device.type == "cpu"


class BatchByImage(Batch):
    def attend(self, u: Tensor) -> Tensor:
        return _Attend.apply(u, self._each(u.dtype), torch.is_grad_enabled() and u.requires_grad)

    def mean(self, scaled: bool = False) -> Tensor:
        means = []
        for image in self._each(torch.float32):
            weights = image.scale[:, 0] if scaled else torch.ones(len(image.scale), 1)
            weights = weights / image.length
            weights[image.length :] = 0
            means.append(image.pool(weights).sum(0))
        return torch.stack(means)

    def _each(self, dtype: torch.dtype) -> list["_Image"]:
        # With 32 columns, a float32 product is faster if each thread gets a run of the patches than if BLAS shares it.
        parts = math.gcd(torch.get_num_threads(), _MOST_PARTS) if dtype == torch.float32 else 1
        images = []
        for start, length in zip(self.ragged.starts.tolist(), self.ragged.lengths.tolist(), strict=True):
            # Rounded up into the rows that follow, for equal parts, and since oneDNN compiles a kernel for each shape.
            rows = slice(start, start + length + -length % ROW_MULTIPLE)
            x = self.ragged.x[rows].unflatten(0, (parts, -1))
            images.append(_Image(x, self.key_scale[rows, None], length, dtype))
        return images


class _Image:
    def __init__(self, x: Tensor, scale: Tensor, length: int, dtype: torch.dtype) -> None:
        """x is [parts, rows / parts, width] and `scale` [rows, 1, heads]. Rows from `length` on are not the image's."""
        self._x, self.scale, self.length, self._dtype = x, scale, length, dtype

    def scores(self, columns: Tensor) -> Tensor:
        """[width, candidates × heads] to float32 [rows, candidates, heads]."""
        scores = torch.bmm(self._x.to(self._dtype), columns.expand(len(self._x), -1, -1))
        return scores.float().view(len(self.scale), -1, self.scale.shape[2])

    def pool(self, p: Tensor, onto: Tensor | None = None) -> Tensor:
        """Weights [rows, ...] to each part's sums, [parts, m, width]. They are added `onto` float32 sums, if given."""
        left, x = p.to(self._dtype).view(*self._x.shape[:2], -1).mT, self._x.to(self._dtype)
        if self._dtype != torch.float32:
            left = left.contiguous()  # oneDNN's bf16 product is a fifth slower on a transposed one.
        if onto is None:
            return torch.bmm(left, x)
        return onto.baddbmm_(left, x) if self._dtype == onto.dtype else onto.add_(torch.bmm(left, x))


def _add_parts(parts: Tensor, out: Tensor) -> None:
    out.copy_(parts[0] if len(parts) == 1 else parts.sum(0))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, images: list[_Image], training: bool) -> Tensor:
        ctx.images, ctx.weights, ctx.share = images, [], len(images) // len(u)
        columns = u.flatten(1, 2).mT.contiguous()
        out = u.new_empty(len(images), *u.shape[1:])
        for number, (image, own) in enumerate(zip(images, out.flatten(1, 2), strict=True)):
            scores = image.scores(columns[number // ctx.share]).mul_(image.scale)
            if image.length < len(scores):
                scores[image.length :] = -torch.inf
            p = scores.softmax(0)
            _add_parts(image.pool(p), own)
            if training:
                ctx.weights.append(p)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        out = gradient.new_empty(len(gradient) // ctx.share, *gradient.shape[1:])
        for group, own in enumerate(out.flatten(1, 2)):
            total = None
            # Last first: the forward pass may have left it in the cache.
            for number in reversed(range(group * ctx.share, (group + 1) * ctx.share)):
                image, p = ctx.images[number], ctx.weights[number]
                through = image.scores(gradient[number].flatten(0, 1).contiguous().T)
                through = softmax_backward(through, p, 0).mul_(image.scale)
                total = image.pool(through, total).float()
            assert total is not None
            _add_parts(total, own)
        return out, None, None
