"""Choose the backend of the pool's attention for a device."""

import logging
from functools import cache

import torch

from jtp_dist.errors import InputError
from jtp_dist.kernels.ragged import Ragged, TorchRagged

log = logging.getLogger(__name__)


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


def compare(backend: type[Ragged], device: torch.device, dtype: torch.dtype, width: int, m: int) -> None:
    """Raise AssertionError unless `backend` agrees with TorchRagged on a small random batch with `m` queries."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    starts, lengths = torch.tensor([[97, 0, 1, 70], [96, 1, 69, 27]], device=device)
    batch = (random(193, width), starts, lengths, 96)
    tested = backend(*batch)
    reference = TorchRagged(*batch)
    inside = (torch.arange(96, device=device) < lengths[:, None])[..., None]
    w = random(2, m, width) / width**0.5
    p = random(4, 96, m) * inside / 8
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    for actual, expected in (
        (tested.scores(w) * inside, reference.scores(w) * inside),
        (tested.pool(p), reference.pool(p)),
    ):
        torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)
