"""From a trained run to its result: choose a candidate, and score it as it will be served."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from jtp_dist.errors import InputError
from jtp_dist.train import metrics
from jtp_dist.train.checkpoint import Checkpoint
from jtp_dist.train.features import Features
from jtp_dist.train.kit import Kit
from jtp_dist.train.optim import SERVED, State
from jtp_dist.train.run import Run, Task, state_arrays
from jtp_dist.train.trainer import score

# The cosine of two images' mean features, about the tag's own mean, from which they count as near-duplicates.
_ALIKE = 0.98
_CONVINCING = 0.95


def choose(run: Run) -> int:
    """The favourite, unless a paired bootstrap on validation says that the candidate with the lowest loss is better.

    The favourite is the solved start that did best in cross-validation on the training images, which are many more.
    Without one it is the recipe as written.
    """
    courses, labels = run.courses, run.task.validation.labels
    usable = [number for number, course in enumerate(courses) if course.history]
    if not usable:
        raise InputError("its loss was not finite after the first epoch. Lower lr, or set grad_clip.")
    favourite = min(usable, key=lambda number: courses[number].solved_loss or np.inf)
    losses = metrics.losses(run.best_logits, labels)
    lowest = min(usable, key=lambda number: losses[number].mean())
    gain = losses[favourite] - losses[lowest]
    return lowest if metrics.share_of_resamples_above_zero(gain, run.task.tag.seed) >= _CONVINCING else favourite


def result(run: Run, kit: Kit, features: Features) -> Checkpoint:
    task, chosen = run.task, choose(run)
    course, state = run.courses[chosen], State(*(part[chosen : chosen + 1] for part in run.best))
    head = kit.pool.exported(state.weights[:, SERVED])
    arrays = {"head": head[0].cpu().numpy()} | state_arrays("state", state) | task.train.arrays("train")
    for name, side in (("validation", task.validation), ("test", task.test)):
        logits = score(kit.exact_pool, features, head, side.images)[:, 0].cpu().numpy()
        arrays |= replace(side, logits=logits).arrays(name)
    assert course.best
    later_epochs = course.history[-1].epoch - course.best.epoch + course.diverged
    facts = {
        "final": task.whole and not run.active,
        "epoch": course.best.epoch,
        "steps": max(0, course.steps - later_epochs * task.epoch_steps),
        "near_duplicates": count_near_duplicates(task, features),
    }
    return Checkpoint(run.record(kit.pool, chosen).model_copy(update=facts), arrays)


def count_near_duplicates(task: Task, features: Features) -> int:
    means = torch.cat([batch.mean()[:, 0] for batch in features.batches(features.numbers(task.images))])
    directions = F.normalize(means - means.mean(0), dim=1)
    trained, held_out = directions[: len(task.train.images)], directions[len(task.train.images) :]
    return sum(int(((some @ trained.T).amax(1) >= _ALIKE).sum()) for some in held_out.split(1024))
