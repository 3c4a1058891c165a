"""From trained runs to their results: solve the output weights, choose a candidate, and score it as it is served."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.runtime import phases
from jtp_dist.training.pooled import PooledVectors, near_copies
from jtp_dist.training.solved_head import library_loss, solve_head
from jtp_dist.training.starts import even_solve
from jtp_dist.training.steps.run import TagRun, state_arrays
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import BUILT_IN_LOGITS, Checkpoint, Epoch

_CONVINCING = 0.95
_PAIRS_NAMED = 3


@dataclass(frozen=True)
class Finalist:
    """A candidate as it would be exported."""

    number: int
    head: Tensor
    validation: np.ndarray  # Its logits there.
    held_out: np.ndarray | None = None  # For a solved head, its left-out logits on `task.judged`.


@phases.timed("solves")
def finalists_of(runs: Sequence[TagRun], vectors: PooledVectors) -> list[list[Finalist]]:
    """Each run's candidates at their best epochs. One pass over the features serves all the solves."""
    heads = [{number: run.best_head(number, vectors.pool) for number in run.usable} for run in runs]
    solved = [(at, number) for at, run in enumerate(runs) for number in run.usable if run.task.recipes[number].solve]
    pooled = vectors.under([(heads[at][number][0], runs[at].task.judged.images) for at, number in solved])
    by_candidate = dict(zip(solved, pooled, strict=True))
    return [
        [_finalist(run, number, heads[at][number], by_candidate.get((at, number)), vectors) for number in run.usable]
        for at, run in enumerate(runs)
    ]


def _finalist(run: TagRun, number: int, head: Tensor, x: Tensor | None, vectors: PooledVectors) -> Finalist:
    task, pool, candidate = run.task, vectors.pool, run.candidates[number]
    if x is None:
        return Finalist(number, head, _logits(vectors, head, task.validation.images))
    recipe = task.recipes[number]
    if recipe.penalty or head[0].any():
        unbiased = even_solve(run, vectors) if candidate.steps > 0 or recipe.start_sees_labels else None
        solved = solve_head(task, x, vectors.even(task.judged.images), unbiased, recipe.penalty)
    else:
        solved = even_solve(run, vectors)
    head = torch.cat([head[:1], solved.outputs(pool.architecture, task.odds).bfloat16().float()])
    served = pool.architecture.logit(x @ head[1:].T).cpu().numpy()
    held_out = (served + solved.slope * (solved.held_out - solved.scores)).astype(np.float32)
    validation = served[len(task.train.images) :]
    candidate.solved_loss = float(library_loss(task, held_out).sum())
    if not candidate.history:
        threshold, cti = metrics.best_cti(held_out, task.judged.labels, task.tag.validation_thresholds)
        candidate.history.append(
            Epoch(epoch=0, train_loss=None, loss=candidate.solved_loss, cti=cti, threshold=threshold)
        )
    return Finalist(number, head, validation, held_out)


@phases.timed("validation")
def choose(task: TagTask, finalists: Sequence[Finalist]) -> Finalist:
    """The favourite, unless a paired bootstrap on validation says that the one with the lowest loss there is better.

    The favourite is the solved head with the lowest left-out loss, which counts all of the tag's images.
    Without a solved head it is the recipe as written.
    """
    if not finalists:
        raise InputError("its loss was not finite after the first epoch. Lower lr, or set grad_clip.")
    favourite = min(finalists, key=lambda f: np.inf if f.held_out is None else library_loss(task, f.held_out).sum())
    if not task.can_validate:
        return favourite
    fair = task.fair[len(task.train.images) :]
    labels = task.validation.labels[fair]
    # Validation is richer in positives than the library, which would favour a head that no solve has shifted.
    mixed = len({finalist.held_out is None for finalist in finalists}) > 1
    weights = metrics.class_weights(labels, task.odds, 1) if mixed else 1

    def losses(finalist: Finalist) -> np.ndarray:
        return weights * metrics.losses(finalist.validation[fair], labels)

    lowest = min(finalists, key=lambda finalist: losses(finalist).mean())
    if lowest is favourite:
        return favourite
    sure = metrics.share_of_resamples_above_zero(losses(favourite) - losses(lowest), task.tag.seed) >= _CONVINCING
    return lowest if sure else favourite


@phases.timed("validation")
def result_of(run: TagRun, chosen: Finalist, vectors: PooledVectors) -> Checkpoint:
    task, pool, candidate = run.task, vectors.pool, run.candidates[chosen.number]
    validation = replace(task.validation, logits=_logits(vectors, chosen.head, task.validation.images))
    test = replace(task.test, logits=_logits(vectors, chosen.head, task.test.images))
    if chosen.held_out is None:
        calibration = validation.where(task.fair[len(task.train.images) :])
    else:
        calibration = replace(task.judged, logits=chosen.held_out).where(task.fair)
    arrays = {"head": chosen.head.cpu().numpy()} | state_arrays("state", run.best.of(chosen.number))
    for name, images in (
        ("train", task.train),
        ("validation", validation),
        ("test", test),
        ("calibration", calibration),
    ):
        arrays |= images.arrays(name)
    if task.tag.name in pool.base.labels:
        built_in = pool.weights.built_in_heads[pool.base.labels.index(task.tag.name)].float()
        arrays[BUILT_IN_LOGITS] = _logits(vectors, built_in, calibration.images)
    assert candidate.best
    later_epochs = candidate.history[-1].epoch - candidate.best.epoch + candidate.diverged
    # A solved head's left-out scores already leave out a validation image's near-copies.
    flattered = task.test if chosen.held_out is not None else task.validation + task.test
    pairs = _copies_in_training(task, flattered.images, vectors)
    facts = {
        "final": task.complete and not run.active,
        "epoch": candidate.best.epoch,
        "steps": max(0, candidate.steps - later_epochs * task.epoch_steps),
        "library": task.library,
        "unfair": [image for image in validation.images + test.images if image in task.unfair],
        "near_duplicates": len(pairs),
        "near_duplicate_pairs": pairs[:_PAIRS_NAMED],
    }
    return Checkpoint(run.record(pool, chosen.number).model_copy(update=facts), arrays)


def _logits(vectors: PooledVectors, head: Tensor, images: Sequence[str]) -> np.ndarray:
    return vectors.features.logits(vectors.pool.float32, head[None], images)[:, 0].cpu().numpy()


def _copies_in_training(task: TagTask, held_out: list[str], vectors: PooledVectors) -> list[tuple[str, str]]:
    """Each held-out image that has a near-copy among the training images, with that copy."""
    if not held_out:
        return []
    trained = task.train.images
    copies = near_copies(vectors.even(trained + held_out), len(trained), len(trained) + np.arange(len(held_out)))
    nearest = copies[len(trained) :, 0].tolist()
    return [(image, trained[copy]) for image, copy in zip(held_out, nearest, strict=True) if copy >= 0]
