"""Time workloads in alternation, and measure the device's peak rates for a roofline limit."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jtp_dist.errors import JtpDistError
from jtp_dist.runtime.compute import large_zeros


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began = now()
    work()
    return now() - began


def alternate(workloads: Sequence[Callable[[], object]], device: torch.device, rounds: int) -> list[list[float]]:
    """Return each workload's seconds in each round. They take turns, so that they meet the same background noise."""
    by_round = [[seconds(work, device) for work in workloads] for _ in range(rounds)]
    return [list(times) for times in zip(*by_round, strict=True)]


def ratio(ours: list[float], baseline: list[float]) -> float:
    """Return the speed-up: the median, over the rounds, of the baseline's time divided by ours."""
    return statistics.median(theirs / own for own, theirs in zip(ours, baseline, strict=True))


def require_same(what: str, found: Tensor, wanted: Tensor, dtype: torch.dtype) -> float:
    """Return the relative error against the baseline. Raise if rounding in `dtype` cannot explain the error."""
    found = found.detach().float().cpu()
    wanted = wanted.detach().float().cpu()
    difference = float((found - wanted).norm() / wanted.norm())
    if not difference <= (1e-4 if dtype == torch.float32 else 3e-2):
        raise JtpDistError(f"bench: {what} differs from the baseline's by {difference:.2g}. Please report this.")
    return difference


class Limit:
    """Measures the device's matrix rate and memory bandwidth. Call `sample` once in each round of the timed work."""

    _REPEATS = 3

    def __init__(self, device: torch.device, dtype: torch.dtype, quick: bool) -> None:
        size = 64 if quick else 8192 if device.type == "cuda" else 2048
        self._device = device
        self._left, self._right, self._product = torch.randn(3, size, size, device=device, dtype=dtype)
        # 512 MiB, far more than a cache holds. It is written to, so that its pages exist.
        self._memory = large_zeros(64 if quick else 2**17, 1024, device, torch.float32).fill_(1)
        self._matrix: list[float] = []
        self._bandwidth: list[float] = []

    def sample(self) -> None:
        def rate(amount: int, work: Callable[[], object]) -> float:
            return amount / statistics.median(seconds(work, self._device) for _ in range(self._REPEATS))

        self._matrix.append(
            rate(2 * len(self._left) ** 3, lambda: torch.mm(self._left, self._right, out=self._product))
        )
        self._bandwidth.append(rate(self._memory.nbytes, lambda: self._memory @ self._memory[0]))

    @property
    def matrix_rate(self) -> float:
        return statistics.median(self._matrix)

    def share(self, operations: float, traffic: float, times: list[float]) -> float:
        """Return the roofline time as a share of the time taken, as the median over the rounds.

        The roofline time is the larger of `operations` over the matrix rate and `traffic` (bytes) over the bandwidth.
        """
        rounds = zip(self._matrix, self._bandwidth, times, strict=True)
        return statistics.median(max(operations / rate, traffic / width) / taken for rate, width, taken in rounds)

    def figures(self) -> dict[str, float]:
        return {"matrix_GFLOP/s": self.matrix_rate / 1e9, "bandwidth_GB/s": statistics.median(self._bandwidth) / 1e9}


def fastest_type(device: torch.device, quick: bool) -> torch.dtype:
    """Return whichever of float32 and bf16 multiplies large matrices faster, which is most of a baseline's work."""
    size = 64 if quick else 4096 if device.type == "cuda" else 768

    def cost(dtype: torch.dtype) -> float:
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        return min(seconds(lambda: matrix @ matrix.T, device) for _ in range(5))

    return min((torch.float32, torch.bfloat16), key=cost)
