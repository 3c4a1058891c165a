"""The device, the compute type and the threads of this process."""

import gc
import os

import numpy as np
import torch
from torch import Tensor

from jtp_dist.errors import InputError
from jtp_dist.runtime import machine
from jtp_dist.runtime.world import LocalRank

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CACHE_LINE = 64


def choose_device(asked: str, local_rank: int = 0) -> torch.device:
    """`auto` and `cuda` deal a node's ranks out over its GPUs. With more ranks than GPUs, they share."""
    if asked == "auto":
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(asked)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f'--device: unknown device "{asked}". Give auto, cpu, cuda or cuda:N.')
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(f"--device {asked}: torch sees {count} CUDA devices here. Give --device auto or cpu.")
    device = torch.device("cuda", local_rank % count if device.index is None else device.index)
    torch.cuda.set_device(device)
    return device


def choose_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """bf16 where the hardware multiplies it natively. Emulated, it is several times slower than float32."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def share_threads(cores: int, local_ranks: int) -> None:
    """torchrun gives each of several ranks one thread, whatever the machine has. Any other setting is the user's."""
    asked = os.environ.get("OMP_NUM_THREADS")
    if asked is None or (asked == "1" and local_ranks > 1):
        torch.set_num_threads(min(cores, torch.get_num_threads()) if local_ranks == 1 else cores)


def take_device(local: LocalRank) -> tuple[torch.device, int]:
    """Set this process's device and threads. Returns the device, and the process's share of the node's cores."""
    cores = max(1, machine.cores() // local.local_ranks)
    share_threads(cores, local.local_ranks)
    return choose_device(local.device, local.local_rank), cores


def free_memory() -> None:
    """Give the memory of tensors that nothing refers to back to the system or the GPU's driver."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def large_zeros(rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """On a CPU the memory is NumPy's, which asks the kernel for huge pages: they are several times cheaper to touch."""
    if device.type != "cpu":
        return torch.zeros(rows, columns, device=device, dtype=dtype)
    size = rows * columns * dtype.itemsize
    memory = torch.from_numpy(np.zeros(size + _CACHE_LINE, np.uint8))
    return memory[-memory.data_ptr() % _CACHE_LINE :][:size].view(dtype).view(rows, columns)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("allocate memory", "out of memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
