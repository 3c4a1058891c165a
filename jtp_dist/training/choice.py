"""From a trained run to its result: choose a candidate, and score it as it will be served."""

from dataclasses import replace

import numpy as np
import torch

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.training.frozen import Kit
from jtp_dist.training.loader import Features
from jtp_dist.training.loop import score
from jtp_dist.training.optim import SERVED, State
from jtp_dist.training.run import Run, Task, state_arrays
from jtp_dist.workspace.checkpoints import Checkpoint, Course

# A held-out image has a near-duplicate if, by mean features, its nearest training image is this much nearer than its
# tenth nearest. A ratio, since distances mean something else on each base.
_NEARER, _NEIGHBOURS = 0.2, 10
_CONVINCING = 0.95
# A query that was picked with the training labels flatters the solve's cross-validation, by 2% on the clipart job.
_FLATTERY = 1.05


def choose(run: Run) -> int:
    """The favourite, unless a paired bootstrap on validation says that the candidate with the lowest loss is better.

    The favourite is the solved start that did best in cross-validation on the training images, which are many more.
    Without one it is the recipe as written.
    """
    courses, labels = run.courses, run.task.validation.labels
    usable = [number for number, course in enumerate(courses) if course.history]
    if not usable:
        raise InputError("its loss was not finite after the first epoch. Lower lr, or set grad_clip.")
    favourite = min(usable, key=lambda number: _expected_loss(courses[number]))
    losses = metrics.losses(run.best_logits, labels)
    lowest = min(usable, key=lambda number: losses[number].mean())
    gain = losses[favourite] - losses[lowest]
    return lowest if metrics.share_of_resamples_above_zero(gain, run.task.tag.seed) >= _CONVINCING else favourite


def _expected_loss(course: Course) -> float:
    saw_labels = course.recipe.query == "seeking" or course.recipe.init_from_rank is not None
    return (course.solved_loss or np.inf) * (_FLATTERY if saw_labels else 1)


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
    trained, held_out = (means - means.mean(0)).tensor_split([len(task.train.images)])
    count = 0
    for some in held_out.split(1024):
        nearest = torch.cdist(some, trained).topk(min(_NEIGHBOURS, len(trained)), largest=False).values
        count += int((nearest[:, 0] <= _NEARER * nearest[:, -1]).sum())
    return count
