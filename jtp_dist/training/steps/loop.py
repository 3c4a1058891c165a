"""The training loop. Tags step together an epoch at a time, each with all its candidates on the same batches."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.errors import Stopped
from jtp_dist.features.loader import FeatureLoader
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import phases, stop
from jtp_dist.runtime.compute import upload
from jtp_dist.training.steps import optim
from jtp_dist.training.steps.cuda_graphs import Step, replayed
from jtp_dist.training.steps.optim import LOSS_SCALE, LOSS_SUM, SERVED, OptimizerState, Y
from jtp_dist.training.steps.run import TagRun
from jtp_dist.workspace.checkpoints import LAST

Watch = Callable[[TagRun], bool]  # Called for each tag after each epoch. Returning False ends the steps.

# Checkpoints are written at the end of an epoch, but only so often that they take this share of the time.
_CHECKPOINT_SHARE = 0.02


def train_together(runs: Sequence[TagRun], pool: Pool, features: FeatureLoader, take_step: Step, watch: Watch) -> None:
    """Step tags that share `batch` and `accumulate`, until all their candidates have stopped."""
    next_save = 0.0
    try:
        while unfinished := [run for run in runs if run.active]:
            began = time.monotonic()
            # After a resume, the tags that are behind catch up first.
            due = [run for run in unfinished if run.epoch == min(run.epoch for run in unfinished)]
            train_epoch(due, take_step, features)
            validate(due, pool, features)
            _share_time(due, began)
            if not all([watch(run) for run in due]):  # noqa: C419 (`watch` must see every run)
                break
            if (began := time.monotonic()) >= next_save:
                _save(runs, pool)
                next_save = began + (time.monotonic() - began) / _CHECKPOINT_SHARE
    except Stopped:
        _save(runs, pool)
        raise
    _save(runs, pool)


@phases.timed("steps")
def train_epoch(runs: Sequence[TagRun], take_step: Step, features: FeatureLoader) -> None:
    """Take the rest of each run's epoch. Nothing here waits for the device.

    Runs with equally many active candidates step as one batch, which a run leaves when its epoch is over.
    """
    ordered = sorted(runs, key=lambda run: len(run.active))
    for alike in [list(group) for _, group in itertools.groupby(ordered, lambda run: len(run.active))]:
        while unfinished := [run for run in alike if run.step < run.task.epoch_steps]:
            count = min(run.task.epoch_steps - run.step for run in unfinished)
            _take_steps(unfinished, count, take_step, features)


def _take_steps(runs: Sequence[TagRun], count: int, take_step: Step, features: FeatureLoader) -> None:
    """Take `count` steps with all active candidates of these runs. A request to stop is honoured between two steps."""
    device = runs[0].state.weights.device
    orders = [(run.task.train, run.order()[:count]) for run in runs]
    images = np.stack([features.numbers(train.images)[order] for train, order in orders], 2)
    targets = upload(np.stack([train.labels[order] for train, order in orders], 2).astype(np.float32), device)
    heads = [(run, number) for run in runs for number in run.active]
    coefficients = upload(np.stack([run.coefficients(number, count) for run, number in heads], 1), device)
    state = OptimizerState.stack([run.state.of(number) for run, number in heads])
    taken = 0
    try:
        with closing(features.spans(list(images.reshape(count, -1)))) as spans:
            for inputs in zip(spans, targets, coefficients, strict=True):
                take_step(state, *inputs)
                taken += 1
                stop.check()
    finally:
        for place, (run, number) in enumerate(heads):
            run.candidates[number].steps += taken
            run.state.of(number).copy_(state.of(place))
        for run in runs:
            run.step += taken
            run.unsaved = True


def make_step(pool: Pool, features: FeatureLoader) -> Step:
    """`step` on these features. It waits for nothing and its shapes are fixed, so a GPU replays it as a CUDA graph."""
    direct = partial(step, pool, features)
    return replayed(direct) if pool.device.type == "cuda" else direct


def step(
    pool: Pool, features: FeatureLoader, state: OptimizerState, spans: Tensor, targets: Tensor, coefficients: Tensor
) -> None:
    """One optimizer step, in place. The heads of `state` are each tag's candidates in turn.

    `spans` [2, accumulate × tags × batch] locates the images, `targets` is [accumulate, tags, batch], and
    `coefficients` [heads, len(optim.Coefficients)].
    """
    accumulate, tags, _ = targets.shape
    trained = state.weights[:, Y].detach().requires_grad_()
    gradients: list[Tensor] = []
    for batch_spans, labels in zip(spans.chunk(accumulate, 1), targets, strict=True):
        logits = pool.logits(pool.served(trained).unflatten(0, (tags, -1)), features.batch(batch_spans))
        by_image = F.binary_cross_entropy_with_logits(logits, labels[..., None].expand_as(logits), reduction="none")
        loss = by_image.mean(1).flatten() / accumulate
        # Heads never interact, so the gradient of the summed loss is each head's own.
        gradients += torch.autograd.grad(loss @ state.counters[:, LOSS_SCALE].clone(), trained)
        state.counters[:, LOSS_SUM] += loss.detach()
    optim.update(state, sum(gradients[1:], gradients[0]), coefficients, scaled=pool.dtype == torch.float16)


@phases.timed("validation")
def validate(runs: Sequence[TagRun], pool: Pool, features: FeatureLoader) -> None:
    """End each run's epoch: score its active candidates as they would be exported, and stop those that are done.

    The epoch's hard negatives are scored too, so that those which the head has learnt are drawn less often.
    """
    hard = [np.unique(run.hard_negatives()) for run in runs]
    scores = []  # All the scoring is queued before the first result is waited for.
    for run, places in zip(runs, hard, strict=True):
        images = [run.task.train.images[place] for place in places] + run.task.epoch_validation.images
        scores.append(features.logits(pool, pool.exported(run.state.weights[run.active, SERVED]), images))
    for run, places, logits in zip(runs, hard, scores, strict=True):
        on_hard, on_validation = np.split(logits.cpu().numpy(), [len(places)])
        run.last_scores[places] = np.nan_to_num(on_hard).mean(1)
        run.end_epoch(on_validation)
        interval = run.task.tag.checkpoint_interval
        if interval and run.epoch % interval == 0:
            run.checkpoint(pool).write(run.task.folder / f"epoch-{run.epoch:04d}.safetensors")


def _share_time(runs: Sequence[TagRun], began: float) -> None:
    for run in runs:
        run.seconds += (time.monotonic() - began) / len(runs)


@phases.timed("saving")
def _save(runs: Sequence[TagRun], pool: Pool) -> None:
    for run in runs:
        if run.unsaved:
            run.checkpoint(pool).write(run.task.folder / LAST)
            run.unsaved = False
