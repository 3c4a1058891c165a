"""The third stage: one part's tags, from cached features to a result each. torch is imported once there is work."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.store import FeatureStore
from jtp_dist.release import gate
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages import checks
from jtp_dist.stages.baseline import score_baseline
from jtp_dist.stages.opened_plan import OpenedPlan, PartProgress
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import RESULT, Checkpoint

if TYPE_CHECKING:
    from jtp_dist.features.scorer import Scorer
    from jtp_dist.training.packs import PackTrainer
    from jtp_dist.training.steps.run import TagRun

log = logging.getLogger(__name__)

Watch = Callable[["TagRun"], bool]  # Called for each tag after each epoch. Returning False ends the training.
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
        trainer = PackTrainer.on(local, scorer.base, cache.store, scorer.max_seqlen, scorer.settings)
        layout = trainer.layout(opened.plan.tags[names[0]].tag.precision)
        done.note_device(layout.device, layout.dtype, layout.backend.__name__.removesuffix("Ragged").lower())
        cache.fill(opened.images_of(names, lacking_in=cache.store))  # A failed extract part may have left some out.
        for batch in opened.batches_of(part):
            _train_batch(opened, batch, cache, trainer, scorer, done, watch)


def _train_batch(
    opened: OpenedPlan,
    batch: Sequence[str],
    cache: FeatureCache,
    trainer: "PackTrainer",
    scorer: "Scorer",
    done: PartProgress,
    watch: Watch | None,
) -> None:
    tasks = _tasks(opened, batch, cache.store, done)
    epochs = _EpochCounter([] if watch else tasks)
    groups = [[task.tag.name for task in group] for group in trainer.groups(tasks)]
    del tasks

    def train_group(names: list[str]) -> None:
        # The tasks are built anew, since a repair may have found more files unavailable.
        done.failures |= trainer.train(_tasks(opened, names, cache.store, done), watch or epochs.count)

    for group, following in zip(groups, [*groups[1:], []], strict=False):
        trainer.following = opened.images_of(following)
        cache.with_repair(opened.images_of(group), partial(train_group, group))
        for name in group:
            epochs.finish(name)
            if name not in done.failures:
                done.trained.append(name)
                _prepare_gate(opened, name, cache, scorer)


def _prepare_gate(opened: OpenedPlan, name: str, cache: FeatureCache, scorer: "Scorer") -> None:
    """Score the published head while this part has a device, so that gather needs none."""
    planned = opened.plan.tags[name]
    release = opened.release if planned.tag.gate else None
    if release and release.state.base.key == opened.plan.base.key and (published := release.checkpoint(name)):
        new = Checkpoint.read(opened.workspace.run(name, planned.inputs.key) / RESULT)
        if not gate.stored_baseline(opened.workspace, new, published):
            score_baseline(new, published, cache, scorer)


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
            unfair=opened.unfair_of(name),
            complete=all(store.is_complete(split.images) for split in splits),
        )
        tasks.append(task)
    return tasks


class _EpochCounter:
    """Reports progress in tags, and in epochs if there are any. A tag that stops early counts the rest as done."""

    def __init__(self, tasks: Sequence[TagTask]) -> None:
        self._remaining = {task.tag.name: max(map(task.last_epoch, task.recipes)) for task in tasks}
        progress.expect(_TAGS, len(tasks))
        progress.expect(_EPOCHS, sum(self._remaining.values()))

    def count(self, run: "TagRun") -> bool:
        name = run.task.tag.name
        log.debug("%s, epoch %d: %s", name, run.epoch, [candidate.history[-1:] for candidate in run.candidates])
        self._remaining[name] -= 1
        progress.advance(_EPOCHS)
        return True

    def finish(self, name: str) -> None:
        if name in self._remaining:
            progress.advance(_TAGS)
            progress.advance(_EPOCHS, self._remaining.pop(name))
