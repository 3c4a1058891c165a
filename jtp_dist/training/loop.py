"""Train a pack: tags step together, an epoch at a time, until each candidate has stopped."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from jtp_dist.errors import Stopped
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import stop
from jtp_dist.runtime.compute import upload
from jtp_dist.training import optim
from jtp_dist.training.loader import FeatureLoader
from jtp_dist.training.optim import SERVED, OptimizerState
from jtp_dist.training.run import TagRun
from jtp_dist.training.step import Stepper
from jtp_dist.workspace.checkpoints import LAST

# Checkpoints are written at the end of an epoch, but only so often that they take this share of the time.
_CHECKPOINT_SHARE = 0.02


@torch.no_grad()
def score(pool: Pool, features: FeatureLoader, heads: Tensor, images: Sequence[str]) -> Tensor:
    """Heads [count, rows, pooled] on these images: logits [images, count], still on the device."""
    logits = [pool.logits(heads[None], batch)[0] for batch in features.batches(features.numbers(images))]
    return torch.cat(logits) if logits else heads.new_zeros(0, len(heads))


def train(runs: Sequence[TagRun], pool: Pool, features: FeatureLoader, watch: Callable[[TagRun], bool]) -> None:
    """The runs share `batch` and `accumulate`. On a request to stop, they are saved between two steps."""
    stepper, save_after = Stepper(pool, features), 0.0
    unsaved: dict[int, TagRun] = {}
    try:
        while going := [run for run in runs if run.active]:
            began = time.monotonic()
            due = [run for run in going if run.epoch == min(run.epoch for run in going)]
            unsaved |= {id(run): run for run in due}
            for _, alike in itertools.groupby(sorted(due, key=_width), _width):
                step_epoch(list(alike), stepper, features)
            heads = [pool.exported(run.state.weights[run.active, SERVED]) for run in due]
            scores = [
                score(pool, features, own, run.task.validation.images) for run, own in zip(due, heads, strict=True)
            ]
            for run, logits in zip(due, [logits.cpu().numpy() for logits in scores], strict=True):
                run.end_epoch(logits)
                run.seconds += (time.monotonic() - began) / len(due)
                interval = run.task.tag.checkpoint_interval
                if interval and run.epoch % interval == 0:
                    run.checkpoint(pool).write(run.task.folder / f"epoch-{run.epoch:04d}.safetensors")
            if not all([watch(run) for run in due]):  # noqa: C419 (each must be seen)
                break
            if (began := time.monotonic()) >= save_after:
                _save(unsaved, pool)
                save_after = began + (time.monotonic() - began) / _CHECKPOINT_SHARE
    except Stopped:
        _save(unsaved, pool)
        raise
    _save(unsaved, pool)


def step_epoch(runs: Sequence[TagRun], stepper: Stepper, features: FeatureLoader) -> None:
    """Take the rest of each run's epoch. Shorter epochs drop out. Nothing here waits for the device."""
    while going := [run for run in runs if run.step < run.task.epoch_steps]:
        _step_together(going, min(run.task.epoch_steps - run.step for run in going), stepper, features)


def _step_together(runs: Sequence[TagRun], count: int, stepper: Stepper, features: FeatureLoader) -> None:
    device = runs[0].state.weights.device
    orders = [run.order()[:count] for run in runs]
    images = np.stack([features.numbers(r.task.train.images)[order] for r, order in zip(runs, orders, strict=True)], 2)
    targets = np.stack([r.task.train.labels[order] for r, order in zip(runs, orders, strict=True)], 2)
    heads = [(run, number, run.candidates[number]) for run in runs for number in run.active]
    tables = [
        optim.coefficients(candidate.recipe, candidate.steps, count, candidate.recipe.max_epochs * run.task.epoch_steps)
        for run, _, candidate in heads
    ]
    state = OptimizerState(*(torch.stack([run.state[part][number] for run, number, _ in heads]) for part in range(2)))
    done = 0
    try:
        with closing(features.spans(list(images.reshape(count, -1)))) as spans:
            tensors = upload(targets.astype(np.float32), device), upload(np.stack(tables, 1), device)
            for _ in stepper.run(state, zip(spans, *tensors, strict=True)):
                done += 1
                stop.check()
    finally:
        for place, (run, number, candidate) in enumerate(heads):
            candidate.steps += done
            for own, stepped in zip(run.state, state, strict=True):
                own[number] = stepped[place]
        for run in runs:
            run.step += done


def _width(run: TagRun) -> int:
    return len(run.active)


def _save(unsaved: dict[int, TagRun], pool: Pool) -> None:
    while unsaved:
        _, run = unsaved.popitem()
        run.checkpoint(pool).write(run.task.folder / LAST)
