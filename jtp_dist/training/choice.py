"""From a trained run to its result: choose a candidate, and score it as it will be served."""

from dataclasses import replace

import numpy as np
import torch

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Recipe
from jtp_dist.model.pool import Pool
from jtp_dist.training.loader import FeatureLoader
from jtp_dist.training.optim import SERVED, OptimizerState
from jtp_dist.training.run import TagRun, state_arrays
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import CandidateHistory, Checkpoint

# A held-out image has a near-duplicate if, by mean features, its nearest training image is this much nearer than its
# tenth nearest. A ratio, since distances mean something else on each base.
_NEARER, _NEIGHBOURS = 0.2, 10
_CONVINCING = 0.95
# A query that was picked with the training labels flatters the solve's cross-validation, by 2% on the clipart job.
_FLATTERY = 1.05


def choose(run: TagRun) -> int:
    """The favourite, unless a paired bootstrap on validation says that the candidate with the lowest loss is better.

    The favourite is the solved start that did best in cross-validation on the training images, which are many more.
    Without one it is the recipe as written.
    """
    candidates, labels = run.candidates, run.task.validation.labels
    usable = [number for number, candidate in enumerate(candidates) if candidate.history]
    if not usable:
        raise InputError("its loss was not finite after the first epoch. Lower lr, or set grad_clip.")
    favourite = min(usable, key=lambda number: _expected_loss(candidates[number], run.task.recipes[number]))
    losses = metrics.losses(run.best_logits, labels)
    lowest = min(usable, key=lambda number: losses[number].mean())
    gain = losses[favourite] - losses[lowest]
    return lowest if metrics.share_of_resamples_above_zero(gain, run.task.tag.seed) >= _CONVINCING else favourite


def _expected_loss(candidate: CandidateHistory, recipe: Recipe) -> float:
    saw_labels = recipe.query == "seeking" or recipe.init_from_rank is not None
    return (candidate.solved_loss or np.inf) * (_FLATTERY if saw_labels else 1)


def finish_run(run: TagRun, pool: Pool, features: FeatureLoader) -> Checkpoint:
    task, chosen = run.task, choose(run)
    candidate, state = run.candidates[chosen], OptimizerState(*(part[chosen : chosen + 1] for part in run.best))
    head = pool.exported(state.weights[:, SERVED])
    arrays = {"head": head[0].cpu().numpy()} | state_arrays("state", state) | task.train.arrays("train")
    for name, split in (("validation", task.validation), ("test", task.test)):
        logits = features.logits(pool.float32, head, split.images)[:, 0].cpu().numpy()
        arrays |= replace(split, logits=logits).arrays(name)
    assert candidate.best
    later_epochs = candidate.history[-1].epoch - candidate.best.epoch + candidate.diverged
    facts = {
        "final": task.complete and not run.active,
        "epoch": candidate.best.epoch,
        "steps": max(0, candidate.steps - later_epochs * task.epoch_steps),
        "near_duplicates": count_near_duplicates(task, features),
    }
    return Checkpoint(run.record(pool, chosen).model_copy(update=facts), arrays)


def count_near_duplicates(task: TagTask, features: FeatureLoader) -> int:
    means = torch.cat([batch.mean()[:, 0] for batch in features.batches(features.numbers(task.images))])
    trained, held_out = (means - means.mean(0)).tensor_split([len(task.train.images)])
    count = 0
    for some in held_out.split(1024):
        nearest = torch.cdist(some, trained).topk(min(_NEIGHBOURS, len(trained)), largest=False).values
        count += int((nearest[:, 0] <= _NEARER * nearest[:, -1]).sum())
    return count
