"""A real job under torchrun, cold, on one rank and on two of one thread each. Then a night with no changes."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jtp_dist.bench.result import BenchOptions, Rate, Result
from jtp_dist.errors import JtpDistError

CLIPART = Path("manifests/clipart.yaml")


def ranks(options: BenchOptions) -> Iterator[Result]:
    workspaces = {count: options.folder / f"ranks-{count}" for count in (1, 2)}
    (alone, first), (paired, second) = (_run(options, path, count) for count, path in workspaces.items())
    difference = max(abs(tag["loss"] - second["tags"][name]["loss"]) for name, tag in first["tags"].items())
    quiet = [_run(options, workspaces[2], 0)[0] for _ in range(1 if options.quick else 3)]
    yield options.result(
        "ranks",
        ratio=alone / paired,
        unit="jobs/hour",
        rate=Rate.of(3600, [paired]),
        baseline_rate=Rate.of(3600, [alone]),
        threads=1,
        sizes={"images": first["images"]["total"], "tags": len(first["tags"])},
        extra={
            "one_rank_seconds": alone,
            "two_ranks_seconds": paired,
            "extract_seconds": [part["extract_seconds"] for report in (first, second) for part in report["parts"]],
            "train_seconds": [part["train_seconds"] for report in (first, second) for part in report["parts"]],
            "largest_difference_in_loss": difference,
            "quiet_night_seconds": quiet,
        },
    )


def _run(options: BenchOptions, workspace: Path, count: int) -> tuple[float, dict[str, Any]]:
    """On `count` ranks, or with 0 in a plain process. Each rank is held to a core of its own, decoding included."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"] if count else []
    flags = [str(options.manifest or CLIPART), "--workspace", str(workspace), "--device", options.device, "--json"]
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[: count or None])
    try:
        began = time.perf_counter()
        command = [sys.executable, *torchrun, "-m", "jtp_dist", *flags]
        child = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    finally:
        os.sched_setaffinity(0, cores)
    if child.returncode:
        raise JtpDistError(f"bench: the job failed:\n{child.stderr}")
    return seconds, json.loads(child.stdout)
