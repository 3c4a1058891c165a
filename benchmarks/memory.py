"""Peak memory as a tag's features grow from one to ten times the budget. Each size trains in a fresh process."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from jtp_dist.bench import workload
from jtp_dist.bench.result import BenchOptions, Result, peak_host_memory
from jtp_dist.bench.steps import BATCH
from jtp_dist.errors import JtpDistError
from jtp_dist.features.scorer import Scorer
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.model.base import Base
from jtp_dist.runtime.compute import choose_device
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.packs import PackTrainer

_FITTING = 128  # Images in the budget.
_VALIDATION = 16


def memory(options: BenchOptions) -> Iterator[Result]:
    return (_measure(options, base) for base in options.bases)


def _measure(options: BenchOptions, base_name: str) -> Result:
    base, folder = workload.base(options, base_name), options.folder / f"memory-{base_name}"
    patches, multiples = (32, [2]) if options.quick else (256, [1, 2, 5, 10])
    workload.store(folder / "cache", base, [patches] * (_FITTING * multiples[-1]))
    found = []
    for multiple in multiples:
        arguments = map(str, (base.path, folder, options.device, patches, multiple))
        child = subprocess.run([sys.executable, "-m", __name__, *arguments], capture_output=True, text=True)
        if child.returncode:
            raise JtpDistError(f"bench: training on {multiple} times the budget failed:\n{child.stderr}")
        found.append(json.loads(child.stdout))
    budgets, peaks, rates = zip(*found, strict=True)
    return options.result(
        "memory",
        base=base_name,
        ratio=peaks[-1] / peaks[0],
        peak_memory=max(peaks),
        sizes={"budget": budgets[0], "patches": patches} | vars(base.sizes),
        extra={
            "budget_MiB": budgets[0] >> 20,
            "times_the_budget": multiples,
            "peak_MiB": [peak >> 20 for peak in peaks],
            "head-steps/s": list(rates),
        },
    )


def _train(base: Base, folder: Path, device: torch.device, patches: int, multiple: int) -> tuple[int, int, float]:
    """One epoch. Returns the budget and the peak in bytes, and steps per second from the shards to the result."""
    scorer = Scorer(base, patches, LocalRank(str(device)), TrainSettings())
    trainer = PackTrainer(scorer, FeatureStore(folder / "cache"), _FITTING * patches * scorer.layout().patch_bytes)
    images = workload.image_names(_FITTING * multiple)
    task = workload.task(
        folder, f"tag_{multiple}", images[_VALIDATION:], images[:_VALIDATION], max_epochs=1, batch=BATCH
    )
    began = time.perf_counter()
    if failures := trainer.train([task], lambda _: True):
        raise JtpDistError(str(failures))
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_host_memory()
    return trainer.budget, peak, task.epoch_steps / (time.perf_counter() - began)


if __name__ == "__main__":
    path, scratch, asked, *counts = sys.argv[1:]
    print(json.dumps(_train(Base.open(Path(path)), Path(scratch), choose_device(asked), *map(int, counts))))
