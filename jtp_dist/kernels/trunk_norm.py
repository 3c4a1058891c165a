"""The step between the trunk's products: add to the residual stream, normalise the sum, and cast it for the next."""

import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.kernels.agreement import require_near

log = logging.getLogger(__name__)

_NUMBERS_FOR_A_THREAD = 2**17  # In float32, so many stay in a core's cache from the addition to the cast.
_CHECKED_PATCHES = 70

# Takes x, update, weight, bias, eps and dtype. It adds `update` to x, float32 [patches, width], in place, and returns
# the layer norm of the sum in `dtype`.
AddAndNorm = Callable[[Tensor, Tensor, Tensor, Tensor, float, torch.dtype], Tensor]


def add_and_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return F.layer_norm(x.add_(update), weight.shape, weight, bias, eps).to(dtype)


def add_and_norm_by_chunks(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    """Take a few rows at a time, so that a CPU's temporary tensors never leave its cache."""
    rows = _NUMBERS_FOR_A_THREAD * torch.get_num_threads() // x.shape[1]
    output = torch.empty_like(x, dtype=dtype)
    for chunk, addend, out in zip(x.split(rows), update.split(rows), output.split(rows), strict=True):
        out.copy_(add_and_norm(chunk, addend, weight, bias, eps, torch.float32))
    return output


def choose_add_and_norm(device: torch.device, dtype: torch.dtype, width: int) -> AddAndNorm:
    """Return the fastest implementation. Triton's is used only after it has passed a check."""
    if device.type == "cpu":
        return add_and_norm_by_chunks
    try:
        from jtp_dist.kernels.trunk_norm_triton import add_and_norm_in_one_launch

        compare(add_and_norm_in_one_launch, device, dtype, width)
    except Exception as error:  # Triton fails in many ways: no wheel, no C compiler, an old driver, a wrong result.
        log.warning("Triton does not work on %s, so the trunk's norms are slower: %s", device, error)
        return add_and_norm
    return add_and_norm_in_one_launch


def compare(tested: AddAndNorm, device: torch.device, dtype: torch.dtype, width: int) -> None:
    """Raise AssertionError unless `tested` agrees with plain PyTorch, inside the trunk and at its float32 end."""
    generator = torch.Generator().manual_seed(0)
    # The mean is far from 0, so that a norm which counts the padding of its tile is far off.
    x, update = (3 + torch.randn(2, _CHECKED_PATCHES, width, generator=generator)).to(device)
    weight, bias = torch.randn(2, width, generator=generator).to(device)
    arguments = update.to(dtype), weight, bias, 0.1
    for output_type in dict.fromkeys([dtype, torch.float32]):
        found_sum, wanted_sum = x.clone(), x.clone()
        found = tested(found_sum, *arguments, output_type)
        require_near(found, add_and_norm(wanted_sum, *arguments, torch.float32), output_type, "the norm")
        require_near(found_sum, wanted_sum, torch.float32, "the residual stream")
