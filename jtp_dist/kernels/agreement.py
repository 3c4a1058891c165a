"""How near a fast kernel must come to plain PyTorch."""

import torch
from torch import Tensor

# Of the difference's norm, over the reference's. TF32 in place of float32 gives about 3e-4.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def require_near(found: Tensor, wanted: Tensor, dtype: torch.dtype, what: str) -> float:
    """Return the relative error of a result that was computed in `dtype`. Raise AssertionError if it is too large."""
    error = float((found.float() - wanted.float()).norm() / wanted.float().norm())
    if not error <= TOLERANCES[dtype]:  # Written so that NaN fails.
        raise AssertionError(f"{what} in {dtype} is {error:.2%} off plain PyTorch")
    return error
