"""The cores and the memory that this process may use, within its cgroup and SLURM's grant, and its pages' size."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def _cgroup_values(controller: str, name: str) -> Iterator[list[str]]:
    """Yield a control file's fields for this cgroup and each ancestor that sets a limit. In v2, `controller` is ""."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                path = CGROUPS / controller / folder / name
                if os.access(path, os.R_OK) and (fields := path.read_text().split())[0] != "max":
                    yield fields


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _cgroup_values("", "cpu.max")]
    return min([allowed, *quotas, _slurm_count("CPUS") or allowed])


def memory() -> int:
    """Return the memory limit in bytes. Free memory is ignored, so that a job forms the same packs on every run."""
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    granted = [
        _slurm_bytes("NODE"),
        _slurm_bytes("CPU") * _slurm_count("CPUS"),
        _slurm_bytes("GPU") * _slurm_count("GPUS"),
    ]
    return min(psutil.virtual_memory().total, *(int(fields[0]) for fields in limits), *filter(None, granted), 2**62)


def _slurm_count(what: str) -> int:
    """What SLURM has granted on this node, or 0. A cluster may count cores and memory without enforcing them."""
    return int(os.environ.get(f"SLURM_{what}_ON_NODE") or 0)


def _slurm_bytes(per: str) -> int:
    """SLURM sets these variables in MiB. They are also options of srun, so a user may have set one with a unit."""
    size = re.match(r"(\d+)([KMGT]?)", os.environ.get(f"SLURM_MEM_PER_{per}", "").upper())
    return int(size[1]) << 10 * " KMGT".index(size[2] or "M") if size else 0


def ask_for_huge_pages() -> None:
    """Where Linux gives huge pages only on request, have torch request them. It reads this before its first tensor.

    A large temporary tensor is fresh memory each time, and with small pages its faults can take a quarter of a job.
    """
    if os.access(HUGE_PAGES, os.R_OK) and "[madvise]" in HUGE_PAGES.read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
