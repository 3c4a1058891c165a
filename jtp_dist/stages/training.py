"""A part's training: mend the cache, train packs, and score the published heads for the gate."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from jtp_dist.errors import Damaged
from jtp_dist.release import figures, gate
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages import checks
from jtp_dist.stages.opened_plan import OpenedPlan, PartProgress
from jtp_dist.stages.worker import Worker
from jtp_dist.training.run import TagRun, TagTask
from jtp_dist.workspace.checkpoints import RESULT, Checkpoint, LabelledImages
from jtp_dist.workspace.plans import PlannedTag, decode_numbers
from jtp_dist.workspace.releases import StoredRelease

log = logging.getLogger(__name__)
T = TypeVar("T")

_EPOCHS = "epochs trained"
_MENDINGS = 3  # A disk that damages what was just written again is beyond us.


class Training:
    def __init__(self, opened: OpenedPlan, local: LocalRank, done: PartProgress) -> None:
        self._opened, self._done = opened, done
        self._worker = Worker(opened.manifest, opened.base, opened.store(), opened.plan.max_seqlen, local)

    def train(self, tags: Sequence[PlannedTag], watch: Callable[[TagRun], bool] | None) -> None:
        left = {planned.tag.name: max(recipe.max_epochs for recipe in planned.recipes) for planned in tags}

        def count(run: TagRun) -> bool:
            log.debug("%s, epoch %d: %s", run.task.tag.name, run.epoch, [c.history[-1:] for c in run.candidates])
            epochs = 1 if run.active else left[run.task.tag.name]
            left[run.task.tag.name] -= epochs
            progress.advance(_EPOCHS, epochs)
            return True

        self._fill([image for planned in tags for split in self._planned_splits(planned) for image in split.images])
        if watch is None:
            progress.expect(_EPOCHS, sum(left.values()))
        for pack in list(self._worker.trainer.packs(self._tasks(tags))):
            self._train_pack([self._opened.plan.tags[task.tag.name] for task in pack], watch or count)
            progress.advance(_EPOCHS, sum(left.pop(task.tag.name) for task in pack))
        progress.advance(_EPOCHS, sum(left.values()))

    def baseline(self, new: Checkpoint, published: Checkpoint) -> gate.BaselineScores | None:
        """Score the published head for the gate, unless that is done. None if an image can no longer be had."""
        path = self._opened.workspace.run(new.record.tag, new.record.key) / gate.BASELINE
        match, images = gate.match_of(new, published), new.split("validation").images
        if (baseline := gate.BaselineScores.read_if_intact(path)) and baseline.match == match:
            return baseline

        def score() -> np.ndarray | None:
            whole = all(image in self._worker.store for image in images)
            return self._worker.logits(published.head, images) if whole else None

        self._fill(images)
        if (logits := self._mending(images, score)) is None:
            return None
        baseline = gate.BaselineScores(match=match, logits=logits.tolist())
        baseline.write(path)
        return baseline

    def _train_pack(self, tags: Sequence[PlannedTag], watch: Callable[[TagRun], bool]) -> None:
        images = [image for planned in tags for split in self._planned_splits(planned) for image in split.images]
        self._fill(images)  # Mending an earlier pack may have shown that these are lost too.
        self._worker.check_base()
        self._done.failures |= self._mending(images, lambda: self._worker.trainer.train(self._tasks(tags), watch))
        release = StoredRelease.current(self._opened.workspace)
        for planned in (planned for planned in tags if planned.tag.name not in self._done.failures):
            self._done.trained.append(name := planned.tag.name)
            if planned.tag.gate and release and release.state.base.key == self._opened.plan.base.key:
                published = release.checkpoint(name)
                if published:
                    self.baseline(
                        Checkpoint.read(self._opened.workspace.run(name, planned.inputs.key) / RESULT), published
                    )

    def _mending(self, images: Sequence[str], attempt: Callable[[], T]) -> T:
        for _ in range(_MENDINGS):
            try:
                return attempt()
            except Damaged as error:
                log.warning("%s; making it again", error)
            self._worker.store.drop_damaged(dict.fromkeys(images))
            self._worker.store.refresh()
            self._fill(images)
        return attempt()

    def _fill(self, images: Sequence[str]) -> None:
        """Extract what a failed part, or damage, has left missing."""
        missing = [i for i in self._worker.store.missing(dict.fromkeys(images)) if i not in self._done.lacking]
        if missing:
            self._opened.check_sources()
            self._worker.extract(missing, self._opened.paths, self._done)
            self._opened.check_sources()

    def _planned_splits(self, planned: PlannedTag) -> list[LabelledImages]:
        selection, splits = self._opened.selection, []
        for positives, negatives in selection.splits[planned.tag.name]:
            yes, no = decode_numbers(positives), decode_numbers(negatives)
            labels = np.repeat(np.array([1, 0], np.uint8), [len(yes), len(no)])
            splits.append(
                LabelledImages([selection.images[number] for number in yes + no], labels, np.zeros(0, np.float32))
            )
        return splits

    def _tasks(self, tags: Sequence[PlannedTag]) -> list[TagTask]:
        """Without the images that the cache cannot have, and without the tags that are then too small."""
        store, tasks = self._worker.store, []
        for planned in tags:
            name, key, splits = planned.tag.name, planned.inputs.key, self._planned_splits(planned)
            train, validation, test = (
                LabelledImages(
                    [i for i in split.images if i in store],
                    split.labels[[i in store for i in split.images]],
                    split.logits,
                )
                for split in splits
            )
            if reason := checks.impossible(planned.tag, figures.counts(train), figures.counts(validation)):
                self._done.failures[name] = f"without the images that could not be read, {reason}"
                continue
            task = TagTask(
                tag=planned.tag,
                key=key,
                base=self._opened.plan.base.key,
                recipes=planned.recipes,
                start_files=planned.start_files,
                folder=self._opened.workspace.run(name, key),
                train=train,
                validation=validation,
                test=test,
                whole=not any(store.missing(split.images) for split in splits),
            )
            tasks.append(task)
        return tasks
