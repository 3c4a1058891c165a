"""What a process checks and sets before it uses a GPU, and how it tells a broken GPU from a failed tag."""

import logging
import socket
from functools import cache
from pathlib import Path

import torch

from jtp_dist.errors import InputError, first_line, gpu_failure

log = logging.getLogger(__name__)

DEVICE_FILES = Path("/dev")
# While this much of a rank's share is free, the whole share counts, so that a job forms the same packs on every run.
_NEARLY_FREE = 0.9


def warn_of_a_cpu_build() -> None:
    if not torch.backends.cuda.is_built() and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        log.warning(
            "%s has an NVIDIA GPU, but torch %s is built without CUDA, so the CPU is used. "
            "Install a CUDA build, or give --device cpu.",
            *(socket.gethostname(), torch.__version__),
        )


def prepare(device: torch.device) -> None:
    """Make `device` this thread's GPU. Raise if torch cannot run on it, since a CPU would take days in its place."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # Fails on a GPU that this build has no kernels for.
    except RuntimeError as error:
        raise InputError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use {device} on "
            f"{socket.gethostname()}: {first_line(error)}. Check that the GPU is free, and that this build of torch "
            "suits it and its driver (see docs/gpu.md), or give --device cpu."
        ) from error
    _pin_settings()


@cache
def _pin_settings() -> None:
    # TF32 keeps 10 bits, which is too few for the solves and the published scores. Containers often turn it on.
    torch.set_float32_matmul_precision("highest")
    # cuDNN's attention builds a plan for each new shape, and nearly every image has a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # torch's own Triton kernel for a product of inner size 1 needs a C compiler, and has no fallback.
    if hasattr(torch.backends, "python_native"):  # Older versions of torch have no such kernels.
        torch.backends.python_native.triton.disable()  # type: ignore[attr-defined]


def require_working(device: torch.device) -> None:
    """After an error, raise Stopped if it has broken the device, as an ECC error or an illegal access does.

    Every later call in this process would fail too, and only a new process can use the GPU again.
    """
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise gpu_failure(str(device), error) from error


def memory_share(device: torch.device, ranks: int) -> int:
    """Return the bytes for one of the `ranks` on this GPU: an equal share, or less if other programs hold the rest."""
    free, total = torch.cuda.mem_get_info(device)
    usable = free + torch.cuda.memory_reserved(device)
    return total // ranks if usable >= _NEARLY_FREE * total / ranks else usable
