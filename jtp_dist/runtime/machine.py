"""The cores and the memory that this process may use, within the job's cgroup, and the size of its pages."""

import math
import os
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
    return min([allowed, *quotas])


def memory() -> int:
    """Return the memory limit in bytes. Free memory is ignored, so that a job forms the same packs on every run."""
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    granted = [int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20]  # A cluster may count memory without cgroups.
    return min(psutil.virtual_memory().total, *(int(fields[0]) for fields in limits), *filter(None, granted), 2**62)


def ask_for_huge_pages() -> None:
    """Where Linux gives huge pages only on request, have torch request them. It reads this before its first tensor.

    A large temporary tensor is fresh memory each time, and with small pages its faults can take a quarter of a job.
    """
    if os.access(HUGE_PAGES, os.R_OK) and "[madvise]" in HUGE_PAGES.read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
