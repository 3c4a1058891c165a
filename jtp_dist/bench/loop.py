"""One tag as a job trains it, from its shards to its result, beside the bare steps of `bench step`."""

import time
from collections.abc import Iterator

from jtp_dist.bench import timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result
from jtp_dist.bench.steps import BATCH, Steps
from jtp_dist.errors import JtpDistError
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.runtime.compute import choose_device
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.packs import PackTrainer
from jtp_dist.training.steps.run import TagRun
from jtp_dist.workspace.checkpoints import RESULT

_TRAIN, _VALIDATION = 320, 40
_ROUNDS = 3
_BARE_STEPS = 4  # After each epoch, so that both rates meet the same noise. Their time is not the loop's.


def loop(options: BenchOptions) -> Iterator[Result]:
    return (_measure(options, base) for base in options.bases)


def _measure(options: BenchOptions, base_name: str) -> Result:
    device, base = choose_device(options.device), workload.base(options, base_name)
    patches, epochs = (32, 1) if options.quick else (1024, 10)
    folder, images = options.folder / f"loop-{base_name}", workload.image_names(_TRAIN + _VALIDATION)
    store = workload.store(folder / "cache", base, [patches] * len(images))
    trainer = PackTrainer.on(LocalRank(options.device), base, store, patches, TrainSettings())
    bare, steps = Steps(trainer, tags=1, candidates=1), epochs * (_TRAIN // BATCH)
    bare.take(1)  # A part loads the pool's weights once, for all its tags.

    def train(name: str) -> tuple[float, float]:
        """The loop's seconds, and those of as many bare steps."""
        task = workload.task(folder, name, images[:_TRAIN], images[_TRAIN:], max_epochs=epochs, patience=0)
        between: list[float] = []

        def watch(_: TagRun) -> bool:
            between.append(timing.seconds(lambda: bare.take(_BARE_STEPS), device))
            return True

        began = time.perf_counter()
        failures = trainer.train([task], watch)
        taken, result = time.perf_counter() - began, task.saved(RESULT)
        if not result or result.candidate.steps != steps:
            raise JtpDistError(f"bench: the loop did not take its {steps} steps: {failures}. Please report this.")
        return taken - sum(between), sum(between) / (len(between) * _BARE_STEPS) * steps

    rounds = [train(f"tag_{number}") for number in range(1 if options.quick else _ROUNDS)]
    ours, theirs = map(list, zip(*rounds, strict=True))
    return options.result(
        "loop",
        base=base_name,
        ratio=timing.ratio(ours, theirs),
        unit="head-steps/s",
        rate=Rate.of(steps, ours),
        baseline_rate=Rate.of(steps, theirs),
        sizes={"train": _TRAIN, "validation": _VALIDATION, "epochs": epochs, "batch": BATCH, "patches": patches}
        | vars(base.sizes),
    )
