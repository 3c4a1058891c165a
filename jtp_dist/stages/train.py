"""The third stage: one part's tags, from cached features to a result each. torch is imported once there is work."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.store import FeatureStore
from jtp_dist.release import gate
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages import checks
from jtp_dist.stages.opened_plan import OpenedPlan, PartProgress
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.plans import PlannedTag

if TYPE_CHECKING:
    from jtp_dist.training.packs import PackTrainer
    from jtp_dist.training.steps.run import TagRun

log = logging.getLogger(__name__)

Watch = Callable[["TagRun"], bool]  # Called for each tag after each epoch. Returning False ends the training.
PACK = 64  # Tags that share their passes over the images.
_TAGS = "tags trained"
_EPOCHS = "epochs trained"


def train(opened: OpenedPlan, part: int, local: LocalRank, watch: Watch | None = None) -> None:
    """Train this part's tags that have no result yet, and score their published heads for the gate."""
    with opened.part("train", part) as done:
        names = [planned.tag.name for planned in opened.plan.tags_of(part)]
        if not names:
            return
        cache = opened.cache(local, done)
        from jtp_dist.training.packs import PackTrainer

        scorer = opened.scorer(local)
        trainer = PackTrainer(scorer, cache.store, scorer.budget)
        layout = scorer.layout(opened.plan.tags[names[0]].tag.precision)
        done.note_device(layout.device, layout.dtype, layout.backend.__name__.removesuffix("Ragged").lower())
        cache.fill(opened.images_of(names, lacking_in=cache.store))  # A failed extract part may have left some out.
        progress.expect(_TAGS, len(names))
        for pack in _packs(opened.plan.tags_of(part), scorer.settings.pack or PACK):
            _train_pack(opened, pack, cache, trainer, done, watch)


def _packs(tags: Sequence[PlannedTag], most: int) -> list[list[str]]:
    """The fewest packs that hold the tags, in equal sizes. Tags of one kind and size stay together."""
    ordered = sorted(tags, key=lambda own: (own.tag.precision, own.tag.batch, own.tag.accumulate, own.cost))
    packs = np.array_split(np.arange(len(tags)), math.ceil(len(tags) / most))
    return [[ordered[number].tag.name for number in pack] for pack in packs]


def _train_pack(
    opened: OpenedPlan,
    names: Sequence[str],
    cache: FeatureCache,
    trainer: "PackTrainer",
    done: PartProgress,
    watch: Watch | None,
) -> None:
    def train_tags() -> None:
        # The tasks are built anew each time, since a repair may have found more files unavailable.
        tasks = _tasks(opened, names, cache.store, done)
        done.failures |= trainer.train(tasks, watch) if watch else _train_with_progress(trainer, tasks)

    cache.with_repair(opened.images_of(names), train_tags)
    progress.advance(_TAGS, len(names))
    trained = [name for name in names if name not in done.failures]
    done.trained += trained
    # The published heads are scored while this part has a device, so that gather needs none.
    gate.score_baselines(list(_awaiting_the_gate(opened, trained)), cache, trainer.scorer)


def _awaiting_the_gate(opened: OpenedPlan, names: Sequence[str]) -> Iterator[tuple[Checkpoint, Checkpoint]]:
    """Each new head that has a published one to be compared with, and that one."""
    release = opened.release
    plan = opened.plan
    if release is None or release.state.base.key != plan.base.key or release.state.max_seqlen != plan.max_seqlen:
        return
    for name in names:
        if plan.tags[name].tag.gate and (published := release.checkpoint(name)):
            yield Checkpoint.read(opened.result(name)), published


def _tasks(opened: OpenedPlan, names: Sequence[str], store: FeatureStore, done: PartProgress) -> list[TagTask]:
    """The tags with the images that the cache has. A tag that is then too small is recorded as failed."""
    tasks = []
    for name in names:
        planned = opened.plan.tags[name]
        splits = opened.splits_of(name)
        train, validation, test = (split.where(store.has(split.images)) for split in splits)
        if reason := checks.impossible(planned.tag, train.counts, validation.counts):
            done.failures[name] = f"without the images that could not be read, {reason}"
            continue
        task = TagTask(
            tag=planned.tag,
            key=planned.inputs.key,
            base=opened.plan.base.key,
            recipes=planned.recipes,
            start_files=planned.start_files,
            folder=opened.workspace.run(name, planned.inputs.key),
            train=train,
            validation=validation,
            test=test,
            library=planned.library,
            bits=opened.plan.bits,
            incomplete=planned.incomplete,
            unfair=opened.marked(name, "unfair"),
            sure=opened.marked(name, "sure"),
            answered=opened.marked(name, "answered"),
            complete=all(store.is_complete(split.images) for split in splits),
        )
        tasks.append(task)
    return tasks


def _train_with_progress(trainer: "PackTrainer", tasks: Sequence[TagTask]) -> dict[str, str]:
    """Count the epochs, if there are any. Those that a tag leaves out by stopping early count at the end."""
    remaining = sum(max(map(task.last_epoch, task.recipes)) for task in tasks)
    progress.expect(_EPOCHS, remaining)

    def count(run: "TagRun") -> bool:
        nonlocal remaining
        log.debug("%s, epoch %d: %s", run.task.tag.name, run.epoch, [own.history[-1:] for own in run.candidates])
        remaining -= 1
        progress.advance(_EPOCHS)
        return True

    failures = trainer.train(tasks, count)
    progress.advance(_EPOCHS, remaining)
    return failures
