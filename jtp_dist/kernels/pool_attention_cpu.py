"""The pool's attention on a CPU, one image at a time, without gathering or padding the batch.

An image's second product follows its first at once, so the patches are still in the processor's cache, and no temporary
tensor is larger than one image's scores.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jtp_dist.kernels.pool_attention import Batch, softmax_backward
from jtp_dist.kernels.products import inner_products
from jtp_dist.kernels.ragged import ROW_MULTIPLE, Ragged, TorchRagged

_MIN_ELEMENTS = 200_000  # In the longest image. For smaller images, one gather and batched products cost less.
_MAX_CHUNKS = 8  # Divides ROW_MULTIPLE.


def suits(backend: type[Ragged], device: torch.device, longest: int, width: int) -> bool:
    """Tell whether taking images one at a time is faster than gathering them."""
    return longest * width >= _MIN_ELEMENTS and backend is TorchRagged and device.type == "cpu"


class BatchByImage(Batch):
    def attend(self, u: Tensor) -> Tensor:
        return _Attend.apply(u, self._views(u.dtype), self.count, torch.is_grad_enabled() and u.requires_grad)

    def mean(self, scaled: bool = False) -> Tensor:
        means = []
        for image in self._views(torch.float32):
            weights = image.scale[:, 0] if scaled else torch.ones(len(image.scale), 1)
            weights = weights / image.length
            weights[image.length :] = 0
            means.append(image.pool(weights).sum(0))
        return torch.stack(means)

    def _views(self, dtype: torch.dtype) -> Iterator["_Image"]:
        # With 32 columns, a float32 product is faster with a chunk of patches for each thread than with BLAS's split.
        chunks = math.gcd(torch.get_num_threads(), _MAX_CHUNKS) if dtype == torch.float32 else 1
        for start, length in zip(self.ragged.starts.tolist(), self.ragged.lengths.tolist(), strict=True):
            # Pad with the following rows, to get equal chunks and few shapes: oneDNN compiles a kernel for each.
            rows = slice(start, start + length + -length % ROW_MULTIPLE)
            x = self.ragged.x[rows].unflatten(0, (chunks, -1))
            yield _Image(x, self.key_scale[rows, None], length, dtype)


class _Image:
    def __init__(self, x: Tensor, scale: Tensor, length: int, dtype: torch.dtype) -> None:
        """x is [chunks, rows / chunks, width], and `scale` is [rows, 1, heads]. Rows from `length` on are padding."""
        self._x = x.to(dtype)
        self.scale = scale
        self.length = length
        self._dtype = dtype

    def scores(self, columns: Tensor) -> Tensor:
        """Multiply the patches by `columns` [width, candidates × heads], giving float32 [rows, candidates, heads]."""
        scores = _product(self._x, columns.expand(len(self._x), -1, -1))
        return scores.float().view(len(self.scale), -1, self.scale.shape[2])

    def pool(self, p: Tensor, total: Tensor | None = None) -> Tensor:
        """Sum each chunk's patches with the weights p [rows, ...]: [chunks, m, width], added to `total` if given."""
        left = p.to(self._dtype).view(*self._x.shape[:2], -1).mT
        x = self._x
        if self._dtype != torch.float32:
            left = left.contiguous()  # oneDNN's bf16 product is a fifth slower on a transposed matrix.
        if total is None:
            return _product(left, x)
        return total.baddbmm_(left, x) if self._dtype == total.dtype else total.add_(torch.bmm(left, x))


def _product(left: Tensor, right: Tensor) -> Tensor:
    return inner_products(left, right.mT) if left.dtype == torch.float32 else torch.bmm(left, right)


def _sum_chunks(chunks: Tensor, out: Tensor) -> None:
    out.copy_(chunks[0] if len(chunks) == 1 else chunks.sum(0))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, images: Iterator[_Image], count: int, training: bool) -> Tensor:
        ctx.images = []
        ctx.weights = []
        ctx.group_size = count // len(u)
        columns = u.flatten(1, 2).mT.contiguous()
        out = u.new_empty(count, *u.shape[1:])
        for number, (image, result) in enumerate(zip(images, out.flatten(1, 2), strict=True)):
            scores = image.scores(columns[number // ctx.group_size]).mul_(image.scale)
            if image.length < len(scores):
                scores[image.length :] = -torch.inf
            p = scores.softmax(0)
            _sum_chunks(image.pool(p), result)
            if training:
                ctx.images.append(image)
                ctx.weights.append(p)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        out = gradient.new_empty(len(gradient) // ctx.group_size, *gradient.shape[1:])
        for group, result in enumerate(out.flatten(1, 2)):
            total = None
            # Go in reverse, since the forward pass may have left the last image in the processor's cache.
            for number in reversed(range(group * ctx.group_size, (group + 1) * ctx.group_size)):
                image = ctx.images[number]
                p = ctx.weights[number]
                score_gradient = image.scores(gradient[number].flatten(0, 1).contiguous().T)
                score_gradient = softmax_backward(score_gradient, p, 0).mul_(image.scale)
                total = image.pool(score_gradient, total).float()
            assert total is not None
            _sum_chunks(total, result)
        return out, None, None, None
