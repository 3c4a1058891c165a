"""The trunk's self-attention over concatenated images, with an implementation for each kind of device."""

import itertools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.runtime.compute import upload

log = logging.getLogger(__name__)

_SCORES_AT_ONCE = 2**21  # So many scores stay in the processor's cache between the two products.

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
    """Call torch's variable-length attention once for all images. It needs a GPU and half precision."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = upload(np.array([0, *itertools.accumulate(lengths)], np.int32), device)
    longest = max(lengths)

    def attend(qkv: Tensor) -> Tensor:
        q, k, v = qkv.unbind(1)
        output = varlen_attn(q, k, v, bounds, bounds, longest, longest)
        assert isinstance(output, Tensor)
        return output

    return attend


def choose_attention(
    device: torch.device, dtype: torch.dtype, heads: int, size: int
) -> Callable[[Sequence[int], torch.device], Attention]:
    """Return the fastest implementation. Variable-length attention is used only after it has passed a check."""
    if dtype == torch.float32:
        return attention_by_image
    if device.type == "cpu":
        return attention_by_image if torch.cpu._is_amx_tile_supported() else attention_by_products
    lengths = (1, 70, 33)
    qkv = torch.randn(sum(lengths), 3, heads, size, device=device, dtype=dtype)
    try:
        found, wanted = (attention(lengths, device)(qkv) for attention in (attention_in_one_launch, attention_by_image))
        torch.testing.assert_close(found, wanted, atol=0.03, rtol=0.03)
    except Exception as error:
        log.warning("variable-length attention fails on %s, so each image is attended by itself: %s", device, error)
        return attention_by_image
    return attention_in_one_launch
