"""The default job from cached features to a release, beside the steps that the single-tag trainer would take."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from jtp_dist.bench import baselines, timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result, type_name
from jtp_dist.errors import JtpDistError
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import Manifest, Recipe, Tag
from jtp_dist.model.base import Base
from jtp_dist.runtime.compute import choose_device, free_memory
from jtp_dist.sources import demo
from jtp_dist.stages.plan import plan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.workspace.report import Report

_PLAIN_STEPS = 5  # Timed before and after each job. All the baseline's steps are alike, and would take hours.
_LEAST_AP = 0.9


@dataclass(frozen=True)
class _Shape:
    tags: int
    positives: int
    images: int
    patches: int


USUAL = _Shape(tags=48, positives=120, images=5000, patches=1024)
QUICK = _Shape(tags=2, positives=50, images=150, patches=64)


def job(options: BenchOptions) -> Iterator[Result]:
    """With all defaults, and then within the memory of a small GPU."""
    runs = {"job": [], "job-4GiB": ["--set", "train.memory=4GiB"]}
    for base in options.bases:
        yield from _measure(options, base, QUICK if options.quick else USUAL, runs)


def job_scale(options: BenchOptions) -> Iterator[Result]:
    """With ten times the tags, and with one tag that has more positives than it will use."""
    usual = QUICK if options.quick else USUAL
    common = replace(usual, tags=1, positives=100, images=300) if options.quick else _Shape(1, 50_000, 150_000, 1024)
    for base in options.bases:
        yield from _measure(options, base, replace(usual, tags=10 * usual.tags), {"job-tags": []})
        yield from _measure(options, base, common, {"job-positives": []})


def _measure(options: BenchOptions, base_name: str, shape: _Shape, runs: Mapping[str, list[str]]) -> Iterator[Result]:
    """`runs` gives each job's name with its flags. All share one cache."""
    device = choose_device(options.device)
    base = workload.base(options, base_name)
    with options.scratch() as folder:
        manifest = cached_library(folder, base, shape)
        plain_dtype = timing.fastest_type(device, options.quick)
        plain_steps = _steps_of_the_recipe(load_manifest(manifest))

        def step_seconds() -> list[float]:
            plain_step = _plain_step(base, device, plain_dtype, shape.patches)
            plain_step()
            return [timing.seconds(plain_step, device) for _ in range(_PLAIN_STEPS)]

        after = step_seconds()
        for name, flags in runs.items():
            before = after
            seconds, peak, report = _run(
                manifest, ["--device", options.device, "--workspace", str(folder / name), *flags]
            )
            after = step_seconds()
            theirs = plain_steps * statistics.median(before + after)
            extra = {"seconds": seconds, "seconds_for_a_tag": seconds / shape.tags, "peak_MiB": peak >> 20}
            yield options.result(
                name,
                base=base_name,
                ratio=theirs / seconds,
                unit="tags/s",
                rate=Rate.of(shape.tags, [seconds]),
                baseline_rate=Rate.of(shape.tags, [theirs]),
                baseline_type=type_name(plain_dtype),
                sizes=vars(base.sizes) | {f"job_{key}": value for key, value in vars(shape).items()},
                extra=extra | {f"{phase}_seconds": seconds for phase, seconds in report.phases.items()},
            )


def cached_library(folder: Path, base: Base, shape: _Shape) -> Path:
    """The manifest of images whose features are in the cache already. A tag is a few patches of its positives."""
    chance = random.Random(0)
    names = [f"tag_{number}" for number in range(shape.tags)]
    tags_of: list[list[int]] = [[] for _ in range(shape.images)]
    for tag in range(shape.tags):
        for image in chance.sample(range(shape.images), shape.positives):
            tags_of[image].append(tag)
    (folder / "images").mkdir()
    drawing = demo.draw(("stripes",), chance)
    for image, tags in enumerate(tags_of):
        (folder / "images" / f"{image}.png").write_bytes(drawing + str(image).encode())  # Only its hash matters.
        (folder / "images" / f"{image}.txt").write_text(", ".join(["drawing", *(names[tag] for tag in tags)]))
    settings = {
        "model": str(base.path),
        "sources": [{"kind": "captions", "path": "images"}],
        "cache": {"max_seqlen": shape.patches, "path": "cache"},
        "tags": names,
    }
    manifest = folder / "tags.yaml"
    manifest.write_text(json.dumps(settings))
    opened = plan(load_manifest(manifest), 1, PlanOptions(force=True))
    shown = {image: tags_of[int(Path(opened.paths[image]).stem)] for image in opened.images_of(names)}
    workload.store(opened.store().folder, base, [shape.patches] * len(shown), shown, opened.plan.bits)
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


def _run(manifest: Path, flags: list[str]) -> tuple[float, int, Report]:
    """A job's seconds and peak memory, in a process of its own. It must extract nothing and learn every tag."""
    free_memory()
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "jtp_dist", "run", str(manifest), "--force", "--json", *flags]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=printed, stderr=log) as process:
            peak = _peak_until_exit(process)
        seconds = time.perf_counter() - began
        printed.seek(0)
        log.seek(0)
        if process.returncode:
            raise JtpDistError(f"bench: the job failed. It said:\n{log.read()}")
        report = Report.model_validate_json(printed.read())
    poor = [name for name, tag in report.tags.items() if (tag.average_precision or 0) < _LEAST_AP]
    if poor or report.images.extracted:
        fault = f"did not learn {poor[0]}" if poor else "extracted images"
        raise JtpDistError(f"bench: the job {fault}. Please report this.")
    return seconds, peak, report


def _peak_until_exit(process: subprocess.Popen[bytes]) -> int:
    """The kernel's own figure for a child would include the memory that this process had when it forked."""
    watched = psutil.Process(process.pid)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, watched.memory_info().rss)
        time.sleep(0.05)
    return peak
