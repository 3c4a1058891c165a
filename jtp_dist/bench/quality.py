"""How good the heads are: our default, the single-tag recipe, and a logistic regression, on images held out from all.

It splits a job's own images again for each seed, so nothing is extracted beyond what that job needs.
"""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.bench.result import BenchOptions, Result
from jtp_dist.data.split import Splitter
from jtp_dist.errors import InputError, JtpDistError
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.recipes import recipes_of
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.stages import plan
from jtp_dist.stages.opened_plan import PartProgress
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import RESULT, Checkpoint, LabelledImages
from jtp_dist.workspace.keys import slug
from jtp_dist.workspace.library import read_library

SEEDS = (1, 2, 3)
_HELD_OUT = {"test_fraction": 0.25, "test_negatives_per_positive": 10, "max_positives": None}
_PENALTIES = tuple(10.0 ** (power / 2) for power in range(-8, 3))
_FOLDS = 5


@dataclass(frozen=True)
class Outcome:
    precisions: dict[str, float]  # Each tag's average precision on its test images.
    seconds: float
    share_to_best: float = 1.0  # Of the epochs, those up to the chosen one.

    @property
    def mean(self) -> float:
        return statistics.mean(self.precisions.values())


class Trial:
    """A job's images in the cache, and ways to train on them."""

    def __init__(self, manifest: Manifest, device: str, folder: Path) -> None:
        opened, _ = run_job(manifest, plan.PlanOptions(), World(), device=device, no_train=True)
        self.trainer = opened.trainer(opened.cache(LocalRank(device), PartProgress()))
        self._manifest, self._folder, self._runs = manifest, folder, 0
        library, used = read_library(manifest, manifest.tags), set(opened.selection.images)
        inside = np.array([image in used and image in self.trainer.store for image in library.catalog.hashes])
        self._catalog = replace(
            library.catalog,
            labelled=[labelled & inside for labelled in library.catalog.labelled],
            having={label: [i for i in images if inside[i]] for label, images in library.catalog.having.items()},
            negatives={label: [i for i in images if inside[i]] for label, images in library.catalog.negatives.items()},
        )
        self._splitter = Splitter(self._catalog, library.relations)

    def tasks(self, seed: int, **settings: Any) -> list[TagTask]:
        self._runs += 1
        return [self._task(tag.model_copy(update=_HELD_OUT | settings | {"seed": seed})) for tag in self._manifest.tags]

    def _task(self, tag: Tag) -> TagTask:
        train, validation, test = (
            LabelledImages(
                [self._catalog.hashes[image] for image in (*yes, *no)],
                np.repeat(np.array([1, 0], np.uint8), [len(yes), len(no)]),
                np.zeros(0, np.float32),
            )
            for yes, no in self._splitter.split(tag).splits
        )
        if any(len(set(split.labels)) < 2 for split in (train, validation, test)):
            raise InputError(f'bench quality: "{tag.name}" has too few images to hold a quarter of them out.')
        folder = self._folder / f"quality-{self._runs}" / slug(tag.name)
        splits = {"train": train, "validation": validation, "test": test}
        return TagTask(
            tag=tag, key="", base="", recipes=recipes_of(tag), start_files={}, folder=folder, complete=True, **splits
        )

    def train(self, tasks: list[TagTask]) -> Outcome:
        began, trainer = time.perf_counter(), self.trainer
        for pack in trainer.packs(tasks):
            if failures := trainer.train(pack, lambda _: True):
                raise JtpDistError(f"bench quality: {failures}")
        seconds, results = time.perf_counter() - began, [Checkpoint.read(task.folder / RESULT) for task in tasks]
        tests = {result.record.tag: result.split("test") for result in results}
        return Outcome(
            {name: metrics.average_precision(split.logits, split.labels) for name, split in tests.items()},
            seconds,
            sum(r.record.epoch for r in results) / max(1, sum(r.candidate.history[-1].epoch for r in results)),
        )

    def regress(self, tasks: list[TagTask]) -> Outcome:
        began, precisions = time.perf_counter(), {}
        for task in tasks:
            train, test = (self._means(split.images) for split in (task.train, task.test))
            logits = _tuned_regression(train, torch.from_numpy(task.train.labels).double(), test)
            precisions[task.tag.name] = metrics.average_precision(logits.numpy(), task.test.labels)
        return Outcome(precisions, time.perf_counter() - began)

    def _means(self, images: list[str]) -> Tensor:
        samples = (torch.from_numpy(self.trainer.store.read(image).features).view(torch.bfloat16) for image in images)
        return torch.stack([features.float().mean(0) for features in samples]).double()


def quality(options: BenchOptions) -> Iterator[Result]:
    manifest = load_manifest(options.manifest)
    trial, seeds = Trial(manifest, options.device, options.folder), SEEDS[:1] if options.quick else SEEDS
    outcomes: dict[str, list[Outcome]] = {"default": [], "recipe": [], "regression": []}
    reached = []
    for seed in seeds:
        outcomes["recipe"].append(recipe := trial.train(trial.tasks(seed, candidates=(), patience=0)))
        outcomes["default"].append(default := trial.train(trial.tasks(seed, candidates=None)))
        outcomes["regression"].append(trial.regress(trial.tasks(seed)))
        shorter = (trial.train(trial.tasks(seed, candidates=None, max_epochs=epochs)) for epochs in (1, 2, 4))
        first = next((outcome for outcome in shorter if outcome.mean >= recipe.mean), default)
        reached.append(first.seconds if first.mean >= recipe.mean else None)
    names = [tag.name for tag in manifest.tags]
    extra: dict[str, Any] = {}
    # The defaults were chosen on every second tag of the clipart job, from the first on.
    for half, tags in (("reported", names[1::2]), ("chosen_on", names[::2])):
        extra[f"{half}_tags"] = tags
        for method, runs in outcomes.items():
            by_seed = [statistics.mean(run.precisions[name] for name in tags or names) for run in runs]
            extra |= {f"{half}_{method}_mAP": statistics.mean(by_seed), f"{half}_{method}_by_seed": by_seed}
    for name in names:
        extra[f"AP_of_{name}"] = [statistics.mean(run.precisions[name] for run in runs) for runs in outcomes.values()]
    extra |= {f"{method}_seconds": statistics.mean(run.seconds for run in runs) for method, runs in outcomes.items()}
    extra["recipe_seconds_to_its_best"] = statistics.mean(run.seconds * run.share_to_best for run in outcomes["recipe"])
    extra["default_seconds_to_reach_that"] = reached
    ratio = extra["reported_default_mAP"] / extra["reported_recipe_mAP"]
    sizes = {"tags": len(names), "seeds": len(seeds), "max_seqlen": manifest.cache.max_seqlen}
    yield options.result("quality", base=Path(manifest.model).stem, ratio=ratio, sizes=sizes, extra=extra)


def _tuned_regression(x: Tensor, labels: Tensor, test: Tensor) -> Tensor:
    """Logits of `test`, with an intercept, and the penalty that has the lowest loss in cross-validation."""
    centre, spread = x.mean(0), x.var(0).sum().sqrt()
    directions = torch.linalg.svd(x - centre, full_matrices=False).Vh.T
    x, test = (F.pad((rows - centre) @ directions / spread, (1, 0), value=1) for rows in (x, test))
    fold = torch.arange(len(x)) % _FOLDS

    def held_out_loss(penalty: float) -> float:
        fits = ((x[fold == k] @ _newton(x[fold != k], labels[fold != k], penalty), k) for k in range(_FOLDS))
        return sum(float(F.binary_cross_entropy_with_logits(logits, labels[fold == k])) for logits, k in fits)

    return test @ _newton(x, labels, min(_PENALTIES, key=held_out_loss))


def _newton(x: Tensor, labels: Tensor, penalty: float) -> Tensor:
    weights, penalties = x.new_zeros(x.shape[1]), x.new_full(x.shape[1:], penalty)
    penalties[0] = 1e-6  # The intercept.
    for _ in range(30):
        p = (x @ weights).sigmoid()
        step = torch.linalg.solve(x.T * p * (1 - p) @ x + penalties.diag(), x.T @ (p - labels) + penalties * weights)
        weights -= step
        if step.norm() < 1e-4:
            break
    return weights
