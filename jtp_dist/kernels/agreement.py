"""How near a fast kernel must come to plain PyTorch."""

import torch
from torch import Tensor

# Of the relative error. TF32 in place of float32 gives about 3e-4.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def relative_error(found: Tensor, wanted: Tensor) -> float:
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def require_near(found: Tensor, wanted: Tensor, dtype: torch.dtype, what: str) -> None:
    """Raise AssertionError if a result that was computed in `dtype` is too far off."""
    error = relative_error(found, wanted)
    if not error <= TOLERANCES[dtype]:  # Written so that NaN fails.
        raise AssertionError(f"{what} in {dtype}: {error:.2%} off plain PyTorch")
