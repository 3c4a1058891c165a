"""Choose the backend of the pool's attention for a device."""

import itertools
import logging
import math
from functools import cache

import torch
from torch import Tensor

from jtp_dist.errors import InputError
from jtp_dist.kernels.agreement import require_near
from jtp_dist.kernels.ragged import Ragged, TorchRagged

log = logging.getLogger(__name__)

# The batch that a backend is checked on: out of order, of one patch, and on both sides of a tile's edge.
_STARTS = [97, 0, 1, 70]
_LENGTHS = [160, 1, 69, 27]
_LONGEST = 160
_ROWS = (5, 17, 33, 129)  # These take tiles of 16, 32, 64 and 128 rows, each with a remainder.
_GROUPS = (1, len(_STARTS))  # One matrix for all images, and one for each.


@cache
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, width: int, heads: int) -> type[Ragged]:
    """Resolve `train.backend`. `auto` is Triton on CUDA, if Triton agrees with PyTorch at these sizes."""
    if requested == "torch" or (requested == "auto" and device.type != "cuda"):
        return TorchRagged
    try:
        from jtp_dist.kernels.pool_attention_triton import TritonRagged

        compare(TritonRagged, device, dtype, width, heads)
    except Exception as error:  # Triton fails in many ways: no wheel, no C compiler, an old driver, a wrong result.
        if requested == "triton":
            raise InputError(f"train.backend: Triton does not work on {device} ({error}). Set it to auto.") from error
        log.warning("Triton does not work on %s, so the slower PyTorch backend is used: %s", device, error)
        return TorchRagged
    return TritonRagged


def compare(backend: type[Ragged], device: torch.device, dtype: torch.dtype, width: int, heads: int) -> None:
    """Raise AssertionError unless `backend` agrees with plain products, for each size of tile and type that a job uses.

    Features of type `dtype` are multiplied in that type for training, and in float32 for the published scores.
    """
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    x = random(_STARTS[0] + _LONGEST, width).to(dtype)
    key_scale = random(len(x), heads).exp()
    starts, lengths = torch.tensor([_STARTS, _LENGTHS], device=device)
    tested = backend(x, starts, lengths, _LONGEST)
    for computed, rows, groups in itertools.product(dict.fromkeys([dtype, torch.float32]), _ROWS, _GROUPS):
        candidates = math.ceil(rows / heads)
        w = random(groups, candidates * heads, width).to(computed)
        p = random(len(_STARTS), rows, _LONGEST).to(computed)
        for image, length in enumerate(_LENGTHS):
            p[image, :, length:] = 0
        scores, scaled, pooled = tested.scores(w[:, :rows]), tested.scaled_scores(w, key_scale), tested.pool(p)
        for image, (start, length) in enumerate(zip(_STARTS, _LENGTHS, strict=True)):
            patches = x[start : start + length].float()
            plain = w[image * groups // len(_STARTS)].float() @ patches.T
            scale = key_scale[start : start + length].T.repeat(candidates, 1)
            require_near(scores[image, :, :length], plain[:rows], computed, "the scores")
            require_near(scaled[image, :, :length], plain * scale, computed, "the scaled scores")
            require_near(pooled[image], p[image, :, :length].float() @ patches, computed, "the weighted sum")
            if not scaled[image, :, length:].isneginf().all():
                raise AssertionError("the padding is not masked")
