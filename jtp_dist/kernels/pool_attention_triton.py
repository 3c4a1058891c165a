"""The Triton backend of `Ragged`. Each product is one launch, without a copy of the batch and without atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from jtp_dist.kernels.ragged import Ragged

# Both kernels are bound by reading x. A candidate has 32 queries on the published bases, so the widest tile reads x
# once for up to four candidates.
PATCHES = 64
COLUMNS = 64
WIDEST = 128


# Triton would compile a kernel anew for each alignment of these arguments, which changes from batch to batch.
@triton.jit(do_not_specialize=["starts", "lengths", "m", "group_size"])
def scores_kernel(  # type: ignore[no-untyped-def]
    x, starts, lengths, w, out, key_scale, longest, m, group_size,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PATCHES: tl.constexpr, COLUMNS: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    """Unless HEADS is 0, the scores are multiplied by `key_scale` [patches, HEADS], and the padding is -inf."""
    image = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * PATCHES
    patch = first + tl.arange(0, PATCHES)
    query = tl.program_id(2) * M + tl.arange(0, M)
    length = tl.load(lengths + image)
    row = tl.load(starts + image) + patch[:, None]
    inside = patch[:, None] < length
    total = tl.zeros((PATCHES, M), tl.float32)
    if first < length:
        w_rows = w + ((image // group_size) * m + query[None, :]) * WIDTH
        for at in range(0, WIDTH, COLUMNS):
            column = at + tl.arange(0, COLUMNS)
            left = tl.load(x + row * WIDTH + column[None, :], inside & (column[None, :] < WIDTH), 0.0)
            right = tl.load(w_rows + column[:, None], (query[None, :] < m) & (column[:, None] < WIDTH), 0.0)
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    if HEADS:
        scale = tl.load(key_scale + row * HEADS + query[None, :] % HEADS, inside, 0.0)
        total = tl.where(inside, total * scale, float("-inf"))
    offset = (image * m + query[None, :]) * longest + patch[:, None]
    tl.store(out + offset, total, (patch[:, None] < longest) & (query[None, :] < m))


@triton.jit(do_not_specialize=["starts", "lengths", "m"])
def pool_kernel(  # type: ignore[no-untyped-def]
    x, starts, lengths, p, out, longest, m,
    WIDTH: tl.constexpr, PATCHES: tl.constexpr, COLUMNS: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    query = tl.program_id(2) * M + tl.arange(0, M)
    start = tl.load(starts + image)
    length = tl.load(lengths + image).to(tl.int32)
    p_rows = p + (image * m + query[:, None]) * longest
    total = tl.zeros((M, COLUMNS), tl.float32)
    for at in range(0, length, PATCHES):
        patch = at + tl.arange(0, PATCHES)
        # p is zero in the padding. Unlike `length`, `longest` is a multiple of 16, which allows wide loads.
        left = tl.load(p_rows + patch[None, :], (patch[None, :] < longest) & (query[:, None] < m), 0.0)
        x_offset = (start + patch[:, None]) * WIDTH + column[None, :]
        right = tl.load(x + x_offset, (patch[:, None] < length) & (column[None, :] < WIDTH), 0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    offset = (image * m + query[:, None]) * WIDTH + column[None, :]
    tl.store(out + offset, total, (query[:, None] < m) & (column[None, :] < WIDTH))


def tiles(width: int, m: int, dtype: torch.dtype) -> dict[str, int]:
    """Return the kernels' compile-time sizes for `m` queries."""
    # A float32 product runs without tensor cores, and holds its operands in registers, from which wide tiles spill.
    shrink = dtype.itemsize // 2
    queries = min(WIDEST // shrink, max(16, triton.next_power_of_2(m)))  # tl.dot needs at least 16.
    return {"WIDTH": width, "PATCHES": PATCHES // shrink, "COLUMNS": COLUMNS // shrink, "M": queries}


class TritonRagged(Ragged):
    def scores(self, w: Tensor) -> Tensor:
        return self._scores(w, None)

    def scaled_scores(self, w: Tensor, key_scale: Tensor) -> Tensor:
        return self._scores(w, key_scale.contiguous())

    def pool(self, p: Tensor) -> Tensor:
        count, m, _ = p.shape
        width = self.x.shape[1]
        out = torch.empty(count, m, width, device=p.device)
        sizes = tiles(width, m, p.dtype)
        grid = (count, triton.cdiv(width, sizes["COLUMNS"]), triton.cdiv(m, sizes["M"]))
        pool_kernel[grid](*self._batch(), p.contiguous(), out, self.longest, m, **sizes)
        return out

    def _scores(self, w: Tensor, key_scale: Tensor | None) -> Tensor:
        count = len(self.starts)
        groups, m, width = w.shape
        out = torch.empty(count, m, self.longest, device=w.device)
        sizes = tiles(width, m, w.dtype) | {"HEADS": 0 if key_scale is None else key_scale.shape[1]}
        grid = (count, triton.cdiv(self.longest, sizes["PATCHES"]), triton.cdiv(m, sizes["M"]))
        scores_kernel[grid](*self._batch(), w.contiguous(), out, key_scale, self.longest, m, count // groups, **sizes)
        return out

    def _batch(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.starts.contiguous(), self.lengths.contiguous()
