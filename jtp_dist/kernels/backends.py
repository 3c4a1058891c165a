"""Which backend a device gets."""

import logging
from functools import cache

import torch

from jtp_dist.errors import InputError
from jtp_dist.kernels.ragged import Ragged, TorchRagged

log = logging.getLogger(__name__)


@cache
def choose_backend(asked: str, device: torch.device, dtype: torch.dtype, width: int, heads: int) -> type[Ragged]:
    """Triton on CUDA, once it has agreed with the PyTorch backend on this device at these sizes."""
    if asked == "torch" or (asked == "auto" and device.type != "cuda"):
        return TorchRagged
    try:
        from jtp_dist.kernels.pool_attention_triton import TritonRagged

        compare(TritonRagged, device, dtype, width, heads)
    except Exception as error:  # Triton fails in many ways: no wheel, no C compiler, an old driver, a wrong result.
        if asked == "triton":
            raise InputError(f"train.backend: Triton does not work on {device} ({error}). Set it to auto.") from error
        log.warning("Triton does not work on %s, so the slower PyTorch backend is used: %s", device, error)
        return TorchRagged
    return TritonRagged


def compare(backend: type[Ragged], device: torch.device, dtype: torch.dtype, width: int, m: int) -> None:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    starts, lengths = torch.tensor([[97, 0, 1, 70], [96, 1, 69, 27]], device=device)
    batch = (random(193, width), starts, lengths, 96)
    ours, plain = backend(*batch), TorchRagged(*batch)
    inside = (torch.arange(96, device=device) < lengths[:, None])[..., None]
    w, p = random(2, m, width) / width**0.5, random(4, 96, m) * inside / 8
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    for found, wanted in ((ours.scores(w) * inside, plain.scores(w) * inside), (ours.pool(p), plain.pool(p))):
        torch.testing.assert_close(found.float(), wanted.float(), atol=tolerance, rtol=tolerance)
