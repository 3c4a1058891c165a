"""Print where the job of `bench job` spends its time, by phase and by operator.

python -m jtp_dist.bench.job_profile [--base NAME] [--device DEVICE] [--quick]
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from jtp_dist.bench import job, suite, workload
from jtp_dist.bench.result import BenchOptions
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.manifest.load import load_manifest
from jtp_dist.runtime import machine
from jtp_dist.runtime.compute import choose_device
from jtp_dist.runtime.world import World
from jtp_dist.stages.refresh import PlanOptions

_OPERATORS = 30  # In each table.


def print_profile(options: BenchOptions) -> None:
    on_a_gpu = choose_device(options.device).type == "cuda"
    base = workload.base(options, options.bases[0])
    manifest = job.cached_library(options.folder, base, job.QUICK if options.quick else job.USUAL)
    with torch.profiler.profile() as profiler:
        began = time.perf_counter()
        _, report = run_job(load_manifest(manifest), PlanOptions(force=True), World(), device=options.device)
        seconds = time.perf_counter() - began
        assert report
        phases = ", ".join(f"{phase} {taken:.1f}" for phase, taken in report.phases.items())
        # Summing the operators can take longer than the job, so this comes first.
        print(f"{len(report.tags)} tags took {seconds:.1f} s under the profiler: {phases}.", flush=True)
    operators = profiler.key_averages()
    if on_a_gpu:
        print(operators.table(sort_by="self_device_time_total", row_limit=_OPERATORS))
    print(operators.table(sort_by="self_cpu_time_total", row_limit=_OPERATORS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=suite.BASES[0], choices=suite.BASES)
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    parser.add_argument("--quick", action="store_true", help="use tiny sizes")
    args = parser.parse_args()
    machine.ask_for_huge_pages()
    with tempfile.TemporaryDirectory(prefix="jtp-dist-bench-") as folder:
        print_profile(BenchOptions(device=args.device, bases=(args.base,), quick=args.quick, folder=Path(folder)))


if __name__ == "__main__":
    main()
