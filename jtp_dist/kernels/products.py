"""Matrix products for which a CPU has something faster than torch's default."""

from functools import cache

import torch
from torch import Tensor


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """a · bᵀ in float32. With AVX-512, oneDNN can multiply one pair of matrices twice as fast as BLAS does."""
    if a.device.type == "cpu" and a.shape[:-2].numel() == 1 and a.numel() and b.numel() and _has_avx512():
        product = torch.ops.mkldnn._linear_pointwise(a.flatten(0, -2), b.flatten(0, -2), None, "none", [], "")
        return product.view(*a.shape[:-1], -1)
    return a @ b.mT


@cache
def multiplies_8_bits() -> bool:
    """Whether this CPU multiplies int8 natively, which is twice as fast as bf16. torch has only a plain loop else."""
    return _has_avx512() and torch.cpu._is_vnni_supported()


@cache
def _has_avx512() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
