"""Choose this process's device, compute dtype and number of threads, and allocate memory on the device."""

import gc
import os

import numpy as np
import torch
from torch import Tensor

from jtp_dist.errors import InputError
from jtp_dist.runtime import gpu, machine
from jtp_dist.runtime.world import LocalRank

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CACHE_LINE = 64


def choose_device(requested: str, local_rank: int = 0) -> torch.device:
    """Resolve --device. `auto` and `cuda` give a node's ranks its GPUs in turn, so extra ranks share a GPU."""
    if requested == "auto":  # The count comes from the driver, and includes GPUs that torch cannot use.
        requested = "cuda" if torch.cuda.device_count() else "cpu"
        gpu.warn_of_a_cpu_build()
    try:
        device = torch.device(requested)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f'--device: unknown device "{requested}". Give auto, cpu, cuda or cuda:N.')
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(f"--device {requested}: torch sees {count} CUDA devices here. Give --device auto or cpu.")
    device = torch.device("cuda", local_rank % count if device.index is None else device.index)
    gpu.prepare(device)
    return device


def enter_device(device: torch.device) -> None:
    """Make `device` this thread's current one. A new thread starts on GPU 0, and would take memory there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Resolve `precision`. `auto` is bf16 only where the hardware has it, since emulation is slower than float32."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def choose_trunk_dtype(device: torch.device) -> torch.dtype:
    """As `choose_dtype`, but fp16 on GPUs such as the T4, whose tensor cores lack bf16. The trunk has no gradients."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7:
        return torch.float16
    return choose_dtype(device)


def take_device(local: LocalRank) -> tuple[torch.device, int]:
    """Set this process's device and threads. Returns the device, and the process's share of the node's cores."""
    cores = max(1, machine.cores() // local.local_ranks)
    requested = os.environ.get("OMP_NUM_THREADS")
    if requested is None or (requested == "1" and local.local_ranks > 1):  # 1 is torchrun's default, not the user's.
        torch.set_num_threads(min(cores, torch.get_num_threads()) if local.local_ranks == 1 else cores)
    return choose_device(local.device, local.local_rank), cores


def memory_share(local: LocalRank, device: torch.device) -> int:
    """Return the bytes of its device's memory that this rank may count on."""
    if device.type != "cuda":
        return machine.memory() // local.local_ranks
    if local.device.startswith("cuda:"):
        ranks = local.local_ranks
    else:
        ranks = len(range(device.index, local.local_ranks, torch.cuda.device_count()))
    return gpu.memory_share(device, ranks)


def free_memory() -> None:
    """Give the memory of tensors that nothing refers to back to the system or the GPU's driver."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # Pinning uses the thread's current GPU.
        return tensor.pin_memory().to(device, non_blocking=True)


def large_zeros(rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Allocate zeros. On a CPU, NumPy allocates them, because its huge pages are much cheaper to touch first."""
    if device.type != "cpu":
        return torch.zeros(rows, columns, device=device, dtype=dtype)
    size = rows * columns * dtype.itemsize
    memory = torch.from_numpy(np.zeros(size + _CACHE_LINE, np.uint8))
    return memory[-memory.data_ptr() % _CACHE_LINE :][:size].view(dtype).view(rows, columns)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    phrases = ("allocate memory", "out of memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
