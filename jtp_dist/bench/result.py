"""A benchmark's options and its result. torch is imported only when a result is built."""

import platform
import resource
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from jtp_dist.storage.documents import FrozenModel
from jtp_dist.version import VERSION


class Rate(FrozenModel):
    """Work per second: the median of the rounds, and their slowest and fastest."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, amount: float, seconds: Sequence[float]) -> "Rate":
        rates = [amount / each for each in seconds]
        return cls(median=statistics.median(rates), low=min(rates), high=max(rates))


class Result(FrozenModel):
    name: str
    base: str | None = None
    ratio: float | None = None
    unit: str = ""  # The unit of both rates.
    rate: Rate | None = None
    baseline_rate: Rate | None = None
    share_of_limit: float | None = None  # The roofline time, from the device's measured rates, over the time taken.
    sizes: dict[str, int | float] = {}
    extra: dict[str, Any] = {}
    device: str
    type: str
    baseline_type: str | None = None
    threads: int
    peak_memory: int  # The process's peak so far in bytes, which includes the baseline's memory.
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    device: str  # The value of --device.
    bases: tuple[str, ...]
    quick: bool  # Whether to use tiny sizes, whose timings mean nothing.
    folder: Path  # Scratch space, shared by the benchmarks of one run and removed after it.

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for files too large to keep until the run ends."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            yield Path(folder)

    def result(self, name: str, **fields: Any) -> Result:
        """Build a Result that describes this machine. `fields` gives the other fields, and may override any."""
        import torch

        from jtp_dist.runtime.compute import choose_device, choose_dtype

        device = choose_device(self.device)
        machine = {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
            "type": type_name(choose_dtype(device)),
            "threads": torch.get_num_threads(),
            "peak_memory": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_host_memory(),
            "versions": _versions(),
        }
        return Result.model_validate({"name": name} | machine | fields)


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def peak_host_memory() -> int:
    """Return this process's peak resident bytes. On Linux, getrusage would include the parent's peak."""
    if kilobytes := _field(Path("/proc/self/status"), "VmHWM"):
        return int(kilobytes.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _processor() -> str:
    return _field(Path("/proc/cpuinfo"), "model name") or platform.processor() or platform.machine()


def _field(path: Path, name: str) -> str | None:
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def _versions() -> dict[str, str]:
    found = {each.name: each.version for name in ("torch", "triton") for each in metadata.distributions(name=name)}
    return {"jtp_dist": VERSION, "python": platform.python_version()} | found
