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


@triton.jit
def scores_kernel(  # type: ignore[no-untyped-def]
    x, starts, lengths, w, out, longest, m, group_size,
    WIDTH: tl.constexpr, PATCHES: tl.constexpr, COLUMNS: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * PATCHES
    patch = first + tl.arange(0, PATCHES)
    query = tl.program_id(2) * M + tl.arange(0, M)
    length = tl.load(lengths + image)
    total = tl.zeros((PATCHES, M), tl.float32)
    if first < length:
        x_rows = x + (tl.load(starts + image) + patch[:, None]) * WIDTH
        w_rows = w + ((image // group_size) * m + query[None, :]) * WIDTH
        for at in range(0, WIDTH, COLUMNS):
            column = at + tl.arange(0, COLUMNS)
            left = tl.load(x_rows + column[None, :], (patch[:, None] < length) & (column[None, :] < WIDTH), 0.0)
            right = tl.load(w_rows + column[:, None], (query[None, :] < m) & (column[:, None] < WIDTH), 0.0)
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    offset = (image * longest + patch[:, None]) * m + query[None, :]
    tl.store(out + offset, total, (patch[:, None] < longest) & (query[None, :] < m))


@triton.jit
def pool_kernel(  # type: ignore[no-untyped-def]
    x, starts, lengths, p, out, longest, m,
    WIDTH: tl.constexpr, PATCHES: tl.constexpr, COLUMNS: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    query = tl.program_id(2) * M + tl.arange(0, M)
    start = tl.load(starts + image)
    length = tl.load(lengths + image).to(tl.int32)
    total = tl.zeros((M, COLUMNS), tl.float32)
    for at in range(0, length, PATCHES):
        patch = at + tl.arange(0, PATCHES)
        p_offset = (image * longest + patch[None, :]) * m + query[:, None]
        left = tl.load(p + p_offset, (patch[None, :] < length) & (query[:, None] < m), 0.0)
        x_offset = (start + patch[:, None]) * WIDTH + column[None, :]
        right = tl.load(x + x_offset, (patch[:, None] < length) & (column[None, :] < WIDTH), 0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    offset = (image * m + query[:, None]) * WIDTH + column[None, :]
    tl.store(out + offset, total, (query[:, None] < m) & (column[None, :] < WIDTH))


def tiles(width: int, m: int, dtype: torch.dtype) -> dict[str, int]:
    """Return the kernels' compile-time sizes for `m` queries."""
    widest = WIDEST * 2 // dtype.itemsize  # Tiles of float32 take twice the shared memory.
    queries = min(widest, max(16, triton.next_power_of_2(m)))  # tl.dot needs at least 16.
    return {"WIDTH": width, "PATCHES": PATCHES, "COLUMNS": COLUMNS, "M": queries}


class TritonRagged(Ragged):
    def scores(self, w: Tensor) -> Tensor:
        count = len(self.starts)
        (groups, m, width) = w.shape
        out = torch.empty(count, self.longest, m, device=w.device)
        sizes = tiles(width, m, w.dtype)
        grid = (count, triton.cdiv(self.longest, PATCHES), triton.cdiv(m, sizes["M"]))
        scores_kernel[grid](*self._batch(), w.contiguous(), out, self.longest, m, count // groups, **sizes)
        return out

    def pool(self, p: Tensor) -> Tensor:
        (count, _, m) = p.shape
        width = self.x.shape[1]
        out = torch.empty(count, m, width, device=p.device)
        sizes = tiles(width, m, p.dtype)
        grid = (count, triton.cdiv(width, COLUMNS), triton.cdiv(m, sizes["M"]))
        pool_kernel[grid](*self._batch(), p.contiguous(), out, self.longest, m, **sizes)
        return out

    def _batch(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.starts.contiguous(), self.lengths.contiguous()
