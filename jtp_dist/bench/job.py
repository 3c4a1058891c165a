"""The default job from cached features to a release, beside the steps that the single-tag trainer would take."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from jtp_dist.bench import baselines, timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result, type_name
from jtp_dist.errors import JtpDistError
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.manifest.settings import CacheSettings, Manifest, Recipe, Tag
from jtp_dist.model.base import Base
from jtp_dist.runtime.compute import choose_device, free_memory
from jtp_dist.runtime.world import World
from jtp_dist.sources import demo
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.stages.plan import plan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.workspace.report import Report

_ROUNDS = 3
_PLAIN_STEPS = 3  # Timed before and after each job. All the baseline's steps are alike, and would take hours.
_LEAST_AP = 0.9


@dataclass(frozen=True)
class _Shape:
    tags: int
    positives: int
    images: int
    patches: int


def job(options: BenchOptions) -> Iterator[Result]:
    few = _Shape(2, 50, 120, 64) if options.quick else _Shape(4, 120, 480, 1024)
    many = _Shape(3, 50, 150, 64) if options.quick else _Shape(12, 120, 1320, 1024)
    for name in options.bases:
        yield _measure(options, "job", name, few, 1 if options.quick else _ROUNDS)
        yield _measure(options, "job-library", name, many, 1, also_alone=True)


def _measure(
    options: BenchOptions, name: str, base_name: str, shape: _Shape, rounds: int, also_alone: bool = False
) -> Result:
    device = choose_device(options.device)
    base = workload.base(options, base_name)
    with options.scratch() as folder:
        manifest = _cached_library(folder, base, shape)
        plain_dtype = timing.fastest_type(device, options.quick)
        plain_step = _plain_step(base, device, plain_dtype, shape.patches)
        plain_steps = _steps_of_the_recipe(manifest)

        def step_seconds() -> list[float]:
            return [timing.seconds(plain_step, device) for _ in range(_PLAIN_STEPS)]

        ours = []
        theirs = []
        after = step_seconds()
        for number in range(rounds):
            before = after
            seconds, report = _run(manifest.model_copy(update={"workspace": folder / str(number)}), options.device)
            after = step_seconds()
            ours.append(seconds)
            theirs.append(plain_steps * statistics.median(before + after))
        extra = {"seconds": statistics.median(ours), "baseline_steps": plain_steps}
        if also_alone:
            alone = manifest.model_copy(update={"workspace": folder / "alone", "tags": manifest.tags[:1]})
            extra["seconds_for_each_further_tag"] = (ours[-1] - _run(alone, options.device)[0]) / (shape.tags - 1)
    return options.result(
        name,
        base=base_name,
        ratio=timing.ratio(ours, theirs),
        unit="tags/s",
        rate=Rate.of(shape.tags, ours),
        baseline_rate=Rate.of(shape.tags, theirs),
        baseline_type=type_name(plain_dtype),
        sizes=vars(base.sizes) | {f"job_{key}": value for key, value in vars(shape).items()},
        extra=extra | {f"{phase}_seconds": seconds for phase, seconds in report.phases.items()},
    )


def _cached_library(folder: Path, base: Base, shape: _Shape) -> Manifest:
    """Captioned pictures whose features are in the cache already. A tag is a few patches of its positives."""
    chance = random.Random(0)
    names = [f"tag_{number}" for number in range(shape.tags)]
    positives = [set(chance.sample(range(shape.images), shape.positives)) for _ in names]
    tags_of = [[tag for tag, own in enumerate(positives) if image in own] for image in range(shape.images)]
    (folder / "pictures").mkdir()
    for image, tags in enumerate(tags_of):
        (folder / "pictures" / f"{image}.png").write_bytes(demo.draw(("stripes",), chance))
        (folder / "pictures" / f"{image}.txt").write_text(", ".join(["drawing", *(names[tag] for tag in tags)]))
    manifest = Manifest(
        model=str(base.path),
        workspace=folder / "planned",
        sources=(CaptionsSource(path=folder / "pictures"),),
        cache=CacheSettings(max_seqlen=shape.patches, path=folder / "cache"),
        tags=tuple(Tag(name=name) for name in names),
    )
    opened = plan(manifest, 1, PlanOptions(force=True))
    shown = {image: tags_of[int(Path(opened.paths[image]).stem)] for image in opened.images_of(names)}
    workload.store(opened.store().folder, base, [shape.patches] * len(shown), shown)
    return manifest


def _steps_of_the_recipe(manifest: Manifest) -> int:
    """All its epochs, on the fewer images that it would choose."""
    tags = tuple(tag.model_copy(update={"candidates": (), "library_negatives": 0}) for tag in manifest.tags)
    opened = plan(manifest.model_copy(update={"tags": tags}), 1, PlanOptions(force=True))
    return sum(tag.max_epochs * (len(opened.splits_of(tag.name)[0].images) // tag.batch) for tag in tags)


def _plain_step(base: Base, device: torch.device, dtype: torch.dtype, patches: int) -> Callable[[], object]:
    """The straightforward step, on a batch that is ready for it."""
    batch = Tag(name="any").batch
    pool = baselines.PlainPool(base, device, dtype)
    optimizer = baselines.PlainScheduleFree(torch.randn(base.head_shape, device=device) / 50, Recipe())
    x = torch.randn(batch, patches, base.sizes.width, device=device, dtype=dtype)
    valid = torch.ones(batch, patches, dtype=torch.bool, device=device)
    targets = (torch.arange(batch, device=device) % 3 == 0).float()
    return lambda: baselines.plain_step(pool, optimizer, x, valid, targets)


def _run(manifest: Manifest, device: str) -> tuple[float, Report]:
    """Time a job, which must extract nothing and learn every tag."""
    free_memory()
    began = time.perf_counter()
    _, report = run_job(manifest, PlanOptions(force=True), World(), device=device)
    seconds = time.perf_counter() - began
    assert report
    poor = [name for name, tag in report.tags.items() if (tag.average_precision or 0) < _LEAST_AP]
    if poor or report.images.extracted:
        fault = f"did not learn {poor[0]}" if poor else "extracted images"
        raise JtpDistError(f"bench: the job {fault}. Please report this.")
    return seconds, report
