import numpy as np
import torch

from jtp_dist.storage.tensorfile import from_bf16, to_bf16


def test_bf16_is_rounded_as_torch_rounds_it():
    """Every bf16 value is tried, with the lower bits just below a tie, at it and above it."""
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lower).view(np.float32)
    values = values[~np.isnan(values)]
    wanted = torch.from_numpy(values).bfloat16()
    assert to_bf16(values).tobytes() == wanted.view(torch.uint16).numpy().tobytes()
    assert from_bf16(to_bf16(values)).tobytes() == wanted.float().numpy().tobytes()


def test_a_nan_stays_a_nan():
    nans = np.array([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(from_bf16(to_bf16(nans))).all()
