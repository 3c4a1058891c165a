"""The trunk's self-attention over concatenated images, with an implementation for each kind of device."""

import itertools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.kernels.agreement import require_near
from jtp_dist.runtime.compute import upload

log = logging.getLogger(__name__)

_SCORES_AT_ONCE = 2**21  # So many scores stay in the processor's cache between the two products.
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
    """Attend with plain matrix products. On a CPU with bf16 but no AMX, they beat torch's fused attention."""

    def attend(qkv: Tensor) -> Tensor:
        output = torch.empty_like(qkv[:, 0], memory_format=torch.contiguous_format)
        for image, image_output in zip(qkv.split(list(lengths)), output.split(list(lengths)), strict=True):
            heads = max(2, _SCORES_AT_ONCE // len(image) ** 2 // 2 * 2)
            for (q, k, v), out in zip(
                image.permute(1, 2, 0, 3).split(heads, 1), image_output.split(heads, 1), strict=True
            ):
                scores = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=q.shape[2] ** -0.5)
                out.copy_(torch.bmm(scores.softmax(2), v).transpose(0, 1))
        return output

    return attend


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
