"""The trunk's self-attention over concatenated images, with an implementation for each kind of device."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.kernels.agreement import require_near
from jtp_dist.runtime.compute import upload

log = logging.getLogger(__name__)

_SCORES_FOR_A_THREAD = 2**20  # So many scores stay in the processor's cache between the two products.
_LARGEST_EXPONENT = 90  # bf16 ends at 2^±126, and the rest is room for the factor v and for a sum's small terms.
_CHECKED_LENGTHS = [1, 1024, 70, 1000]  # Libraries choose other kernels for long sequences than for short ones.

# Maps q, k and v [patches, 3, heads, size] to [patches, heads, size]. Each image attends only to itself.
Attention = Callable[[Tensor], Tensor]


def attention_by_image(lengths: Sequence[int], device: torch.device) -> Attention:
    """Call torch's fused attention once for each image."""

    def attend(qkv: Tensor) -> Tensor:
        images = (image.permute(1, 2, 0, 3)[:, None] for image in qkv.split(list(lengths)))
        return torch.cat([F.scaled_dot_product_attention(*image)[0].transpose(0, 1) for image in images])

    return attend


def attention_by_products(lengths: Sequence[int], device: torch.device) -> Attention:
    """Attend with plain bf16 products. On a CPU without AMX, they beat torch's fused attention."""

    def attend(qkv: Tensor) -> Tensor:
        output = torch.empty_like(qkv[:, 0], memory_format=torch.contiguous_format)
        for image, out in zip(qkv.split(list(lengths)), output.split(list(lengths)), strict=True):
            q, k, v = image.permute(1, 2, 0, 3)
            _attend_by_products(q, k, v, out.transpose(0, 1))
        return output

    return attend


def _attend_by_products(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """Attend within one image. All four tensors are [heads, patches, size].

    A softmax passes over the scores three times: for the maximum, the exponential and the division. Here one pass is
    enough. bf16 has float32's range, so the maximum is seldom needed, and a column of ones beside v gives the divisor.
    """
    heads, patches, size = q.shape
    at_once = min(heads, max(1, _SCORES_FOR_A_THREAD * torch.get_num_threads() // patches**2))
    buffer = q.new_empty(at_once, patches, patches)
    v_and_ones = F.pad(v, (0, 1), value=1)
    sums = torch.empty_like(v_and_ones)
    for first in range(0, heads, at_once):
        some = slice(first, first + at_once)
        scores = buffer[: heads - first].baddbmm_(q[some], k[some].mT, beta=0, alpha=size**-0.5 / math.log(2))
        torch.bmm(scores.exp2_(), v_and_ones[some], out=sums[some])
    divisors = sums[:, :, size:].contiguous()
    torch.div(sums[:, :, :size], divisors, out=out)
    in_range = (divisors.log2().abs() < _LARGEST_EXPONENT).flatten(1).all(1)
    for head in (~in_range).nonzero():
        out[head] = F.scaled_dot_product_attention(q[None, head], k[None, head], v[None, head])[0]


def attention_in_one_launch(lengths: Sequence[int], device: torch.device) -> Attention:
    """Call torch's FlashAttention once for all images. It needs half precision, and a GPU as new as the A100.

    The public `varlen_attn` prefers cuDNN from torch 2.14 on, which builds a plan for each new shape of batch.
    """
    bounds = upload(np.array([0, *itertools.accumulate(lengths)], np.int32), device)
    longest = max(lengths)

    def attend(qkv: Tensor) -> Tensor:
        output, *_ = torch.ops.aten._flash_attention_forward(
            *qkv.unbind(1), bounds, bounds, longest, longest, dropout_p=0.0, is_causal=False, return_debug_mask=False
        )
        return output

    return attend


def choose_attention(
    device: torch.device, dtype: torch.dtype, heads: int, size: int
) -> Callable[[Sequence[int], torch.device], Attention]:
    """Return the fastest implementation. FlashAttention is used only after it has passed a check."""
    if dtype == torch.float32:
        return attention_by_image
    if device.type == "cpu":
        return attention_by_image if torch.cpu._is_amx_tile_supported() else attention_by_products
    if torch.cuda.get_device_capability(device)[0] < 8:
        return attention_by_image
    try:
        compare(attention_in_one_launch, device, dtype, heads, size)
    except Exception as error:
        log.warning("variable-length attention fails on %s, so each image is attended by itself: %s", device, error)
        return attention_by_image
    return attention_in_one_launch


def compare(
    attention: Callable[[Sequence[int], torch.device], Attention],
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    size: int,
) -> None:
    """Raise AssertionError unless `attention` agrees with a plain softmax in float32, on a random batch."""
    generator = torch.Generator().manual_seed(0)
    # Scores with a deviation of 4 attend to a few patches, so that a long image's output is not just near zero.
    qkv = (2 * torch.randn(sum(_CHECKED_LENGTHS), 3, heads, size, generator=generator)).to(device, dtype)
    found = attention(_CHECKED_LENGTHS, device)(qkv).float()
    for image, output in zip(qkv.float().split(_CHECKED_LENGTHS), found.split(_CHECKED_LENGTHS), strict=True):
        q, k, v = image.permute(1, 2, 0, 3)
        wanted = (q @ k.mT * size**-0.5).softmax(2) @ v
        require_near(output.transpose(0, 1), wanted, dtype, f"the attention over {len(image)} patches")
