"""The trunk's residual, norm and cast as one Triton kernel. In bf16 it moves 12 bytes a number, and PyTorch 24."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def add_and_norm_kernel(  # type: ignore[no-untyped-def]
    x, update, weight, bias, out, eps, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each program holds one patch in registers. TILE is WIDTH, rounded up to a power of two."""
    column = tl.arange(0, TILE)
    inside = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(x + offset, inside, 0.0) + tl.load(update + offset, inside, 0.0).to(tl.float32)
    tl.store(x + offset, total, inside)
    centred = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    normalised = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + offset, normalised * tl.load(weight + column, inside) + tl.load(bias + column, inside), inside)


def add_and_norm_in_one_launch(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    assert x.is_contiguous(), "x is changed in place"
    patches, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    sizes = {"WIDTH": width, "TILE": triton.next_power_of_2(width)}
    with torch.cuda.device_of(x):  # Triton launches on the thread's current GPU, wherever the tensors are.
        add_and_norm_kernel[(patches,)](x, update.contiguous(), weight, bias, out, eps, **sizes)
    return out
