"""A whole small job, cold and after 1% of its images change, beside a private cache and the plain step for each tag."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from jtp_dist.bench import baselines, timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result, type_name
from jtp_dist.errors import JtpDistError
from jtp_dist.images import decoder
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.manifest.settings import CacheSettings, Manifest, Tag
from jtp_dist.model.weights import Weights
from jtp_dist.runtime.compute import choose_device, choose_dtype
from jtp_dist.runtime.world import World
from jtp_dist.sources import demo
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.stages import plan
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.releases import StoredRelease

_SEQLEN, _TRUNK_BATCH, _ROUNDS = 64, 4, 2
_START = "random_0"  # Both sides start from this built-in tag, so they can be held to the same answer.


def refresh(options: BenchOptions) -> Iterator[Result]:
    return (result for base in options.bases for result in _measure(options, base))


def _measure(options: BenchOptions, base_name: str) -> Iterator[Result]:
    device, base = choose_device(options.device), workload.base(options, base_name)
    dtype, count = timing.fastest_type(device, options.quick), 100 if options.quick else 200
    exact = dtype == choose_dtype(device) == torch.float32
    names = demo.TAGS[: 2 if options.quick else 4]
    settings = {
        "max_epochs": 3,
        "validation_samples": 10,
        "init_from_tag": _START,
        "gate": False,
        "candidates": [],
        "library_negatives": 0,
    }
    times: dict[str, list[tuple[float, float]]] = {"refresh": [], "refresh-changed": []}
    facts = {}
    for number in range(1 if options.quick else _ROUNDS):
        folder = options.folder / f"refresh-{base_name}-{number}"
        manifest = Manifest(
            model=str(base.path),
            workspace=folder / "workspace",
            sources=(CaptionsSource(path=folder / "pictures"),),
            cache=CacheSettings(max_seqlen=_SEQLEN),
            tags=tuple(Tag.model_validate(settings | {"name": name}) for name in names),
        )
        drawn = list(range(count))
        for name in times:
            _draw(folder / "pictures", drawn, name)
            began = time.perf_counter()
            opened, report = run_job(manifest, plan.PlanOptions(force=True), World(), device=options.device)
            ours, plain = time.perf_counter() - began, _OneTagAtATime(opened, folder, device, dtype)
            logits = {tag: plain.train(tag) for tag, planned in opened.plan.tags.items() if planned.action == "train"}
            times[name].append((ours, time.perf_counter() - began - ours))
            for tag, head in StoredRelease.require(opened.workspace).checkpoints().items():
                if tag in logits:
                    _require_same(tag, torch.from_numpy(head.split("validation").logits), logits[tag].cpu(), exact)
            assert report
            drawn = [int(Path(opened.paths[image]).stem) for image in opened.selection.images[: count // 100]]
            wanted = [tag for tag, planned in opened.plan.tags.items() if planned.action != "refuse"]
            uses = sum(len(opened.images_of([tag])) for tag in wanted)
            facts[name] = {
                "extracted": report.images.extracted,
                "extracted_by_the_baseline": plain.extracted,
                "tags_trained": len(logits),
                "tags_per_image": uses / report.images.total,
            }
    for name, pairs in times.items():
        ours_all, theirs = map(list, zip(*pairs, strict=True))
        yield options.result(
            name,
            base=base_name,
            ratio=timing.ratio(ours_all, theirs),
            unit="tags/s",
            rate=Rate.of(len(names), ours_all),
            baseline_rate=Rate.of(len(names), theirs),
            baseline_type=type_name(dtype),
            sizes={"images": count, "job_tags": len(names), "max_seqlen": _SEQLEN} | vars(base.sizes),
            extra=facts[name],
        )


def _require_same(tag: str, found: Tensor, wanted: Tensor, exact: bool) -> None:
    """Logits this near zero have no relative accuracy in bf16, so there they are held to what any two runs promise."""
    difference = float(((found - wanted).abs() / (1 + wanted.abs())).max())
    if not difference <= (1e-3 if exact else 0.03):
        raise JtpDistError(f"bench: {tag}'s logits differ from the baseline's by {difference:.2g}. Please report this.")


def _draw(folder: Path, numbers: list[int], night: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        chance = random.Random(number)
        tags = tuple(tag for tag in demo.TAGS if chance.random() < 0.25)
        (folder / f"{number}.png").write_bytes(demo.draw(tags, random.Random(f"{night} {number}")))
        (folder / f"{number}.txt").write_text(", ".join(["drawing", *tags]))


class _OneTagAtATime:
    """It is given our splits, skips unchanged tags, and loads its weights once: all in the baseline's favour."""

    def __init__(self, opened: OpenedPlan, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._opened, self._folder, self._device, self._dtype, self.extracted = opened, folder, device, dtype, 0
        self._trunk = baselines.PlainTrunk(opened.base, device, dtype)
        self._pool = baselines.PlainPool(opened.base, device, dtype)

    def train(self, name: str) -> Tensor:
        """The validation logits of the epoch with the lowest loss."""
        opened, tag = self._opened, self._opened.plan.tags[name].tag
        (x, valid, targets), held_out = (self._load(name, *pair) for pair in opened.selection.splits_of(name)[:2])
        start = Weights(opened.base, self._device).built_in_heads[opened.base.labels.index(_START)].float()
        optimizer, task, epochs = baselines.PlainScheduleFree(start, tag), workload.task(self._folder, name, [], []), []
        for epoch in range(tag.max_epochs):
            order = task.generator(1, epoch).permutation(len(x))[: len(x) // tag.batch * tag.batch]
            for batch in torch.from_numpy(order).view(-1, tag.batch):
                baselines.plain_step(self._pool, optimizer, x[batch], valid[batch], targets[batch])
            with torch.no_grad():
                epochs.append(self._pool.logits(self._pool.exported(optimizer.x), *held_out[:2]))
        return min(epochs, key=lambda logits: float(F.binary_cross_entropy_with_logits(logits, held_out[2])))

    def _load(self, name: str, positives: np.ndarray, negatives: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        opened, yes, no = self._opened, positives.tolist(), negatives.tolist()
        cache = {opened.selection.images[i]: self._folder / name / opened.selection.images[i] for i in yes + no}
        missing = [image for image, path in cache.items() if not path.exists()]
        (self._folder / name).mkdir(exist_ok=True)
        preprocessing = opened.plan.base.preprocessing(_SEQLEN)
        for some in (missing[at : at + _TRUNK_BATCH] for at in range(0, len(missing), _TRUNK_BATCH)):
            pixels = [decoder.decode(Path(opened.paths[image]).read_bytes(), preprocessing) for image in some]
            for image, features in zip(some, self._trunk(pixels, _SEQLEN), strict=True):
                save_file({"x": features.bfloat16().cpu()}, cache[image])
        self.extracted += len(missing)
        x, valid = baselines.pad(
            [load_file(path)["x"].to(self._device, self._dtype) for path in cache.values()], _SEQLEN
        )
        return x, valid, torch.tensor([1.0] * len(yes) + [0.0] * len(no), device=self._device)
