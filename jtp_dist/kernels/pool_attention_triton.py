"""The Triton backend of the ragged operations: one launch each, no copy of the batch, no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from jtp_dist.kernels.ragged import Ragged

# Both kernels are bound by reading x. One head of the published bases is 32 columns, and a wider tile reads x once
# for up to four candidates.
PATCHES, COLUMNS, WIDEST = 64, 64, 128


@triton.jit
def scores_kernel(  # type: ignore[no-untyped-def]
    x, starts, lengths, w, out, longest, m, share,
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
        w_rows = w + ((image // share) * m + query[None, :]) * WIDTH
        for at in range(0, WIDTH, COLUMNS):
            column = at + tl.arange(0, COLUMNS)
            left = tl.load(x_rows + column[None, :], (patch[:, None] < length) & (column[None, :] < WIDTH), 0.0)
            right = tl.load(w_rows + column[:, None], (query[None, :] < m) & (column[:, None] < WIDTH), 0.0)
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    place = (image * longest + patch[:, None]) * m + query[None, :]
    tl.store(out + place, total, (patch[:, None] < longest) & (query[None, :] < m))


@triton.jit
def pool_kernel(  # type: ignore[no-untyped-def]
    x, starts, lengths, p, out, longest, m,
    WIDTH: tl.constexpr, PATCHES: tl.constexpr, COLUMNS: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    query = tl.program_id(2) * M + tl.arange(0, M)
    start, length = tl.load(starts + image), tl.load(lengths + image).to(tl.int32)
    total = tl.zeros((M, COLUMNS), tl.float32)
    for at in range(0, length, PATCHES):
        patch = at + tl.arange(0, PATCHES)
        p_place = (image * longest + patch[None, :]) * m + query[:, None]
        left = tl.load(p + p_place, (patch[None, :] < length) & (query[:, None] < m), 0.0)
        x_place = (start + patch[:, None]) * WIDTH + column[None, :]
        right = tl.load(x + x_place, (patch[:, None] < length) & (column[None, :] < WIDTH), 0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    place = (image * m + query[:, None]) * WIDTH + column[None, :]
    tl.store(out + place, total, (query[:, None] < m) & (column[None, :] < WIDTH))


def tiles(width: int, m: int, dtype: torch.dtype) -> dict[str, int]:
    widest = WIDEST * 2 // dtype.itemsize  # Tiles of float32 take twice the shared memory.
    queries = min(widest, max(16, triton.next_power_of_2(m)))  # tl.dot needs 16.
    return {"WIDTH": width, "PATCHES": PATCHES, "COLUMNS": COLUMNS, "M": queries}


class TritonRagged(Ragged):
    def scores(self, w: Tensor) -> Tensor:
        count, (groups, m, width) = len(self.starts), w.shape
        out = torch.empty(count, self.longest, m, device=w.device)
        sizes = tiles(width, m, w.dtype)
        grid = (count, triton.cdiv(self.longest, PATCHES), triton.cdiv(m, sizes["M"]))
        scores_kernel[grid](*self._batch(), w.contiguous(), out, self.longest, m, count // groups, **sizes)
        return out

    def pool(self, p: Tensor) -> Tensor:
        (count, _, m), width = p.shape, self.x.shape[1]
        out = torch.empty(count, m, width, device=p.device)
        sizes = tiles(width, m, p.dtype)
        grid = (count, triton.cdiv(width, COLUMNS), triton.cdiv(m, sizes["M"]))
        pool_kernel[grid](*self._batch(), p.contiguous(), out, self.longest, m, **sizes)
        return out

    def _batch(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.starts.contiguous(), self.lengths.contiguous()
