"""A part's training: mend the cache, train packs, and score the published heads for the gate."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from jtp_dist.errors import Damaged
from jtp_dist.release import figures, gate
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import Seat
from jtp_dist.stages import checks
from jtp_dist.stages.opened_plan import Done, Work
from jtp_dist.stages.worker import Worker
from jtp_dist.training.run import Run, Task
from jtp_dist.workspace.checkpoints import RESULT, Checkpoint, Scored
from jtp_dist.workspace.plans import PlannedTag, unpack
from jtp_dist.workspace.releases import Release

log = logging.getLogger(__name__)
T = TypeVar("T")

_EPOCHS = "epochs trained"
_MENDINGS = 3  # A disk that damages what was just written again is beyond us.


class Training:
    def __init__(self, work: Work, seat: Seat, done: Done) -> None:
        self._work, self._done = work, done
        self._worker = Worker(work.manifest, work.base, work.store(), work.plan.max_seqlen, seat)

    def train(self, tags: Sequence[PlannedTag], watch: Callable[[Run], bool] | None) -> None:
        left = {planned.tag.name: max(recipe.max_epochs for recipe in planned.recipes) for planned in tags}

        def count(run: Run) -> bool:
            log.debug("%s, epoch %d: %s", run.task.tag.name, run.epoch, [c.history[-1:] for c in run.courses])
            epochs = 1 if run.active else left[run.task.tag.name]
            left[run.task.tag.name] -= epochs
            progress.advance(_EPOCHS, epochs)
            return True

        self._fill([image for planned in tags for side in self._planned_sides(planned) for image in side.images])
        if watch is None:
            progress.expect(_EPOCHS, sum(left.values()))
        for pack in list(self._worker.packer.packs(self._tasks(tags))):
            self._train_pack([self._work.plan.tags[task.tag.name] for task in pack], watch or count)
            progress.advance(_EPOCHS, sum(left.pop(task.tag.name) for task in pack))
        progress.advance(_EPOCHS, sum(left.values()))

    def rival(self, new: Checkpoint, published: Checkpoint) -> gate.Rival | None:
        """Score the published head for the gate, unless that is done. None if an image can no longer be had."""
        path = self._work.workspace.run(new.record.tag, new.record.key) / gate.RIVAL
        match, images = gate.match_of(new, published), new.side("validation").images
        if (rival := gate.Rival.read_if_whole(path)) and rival.match == match:
            return rival

        def score() -> np.ndarray | None:
            whole = all(image in self._worker.store for image in images)
            return self._worker.logits(published.head, images) if whole else None

        self._fill(images)
        if (logits := self._mending(images, score)) is None:
            return None
        rival = gate.Rival(match=match, logits=logits.tolist())
        rival.write(path)
        return rival

    def _train_pack(self, tags: Sequence[PlannedTag], watch: Callable[[Run], bool]) -> None:
        images = [image for planned in tags for side in self._planned_sides(planned) for image in side.images]
        self._fill(images)  # Mending an earlier pack may have shown that these are lost too.
        self._worker.check_base()
        self._done.failures |= self._mending(images, lambda: self._worker.packer.train(self._tasks(tags), watch))
        release = Release.current(self._work.workspace)
        for planned in (planned for planned in tags if planned.tag.name not in self._done.failures):
            self._done.trained.append(name := planned.tag.name)
            if planned.tag.gate and release and release.state.base.key == self._work.plan.base.key:
                published = release.checkpoint(name)
                if published:
                    self.rival(Checkpoint.read(self._work.workspace.run(name, planned.inputs.key) / RESULT), published)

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
            self._work.check_sources()
            self._worker.extract(missing, self._work.paths, self._done)
            self._work.check_sources()

    def _planned_sides(self, planned: PlannedTag) -> list[Scored]:
        selection, sides = self._work.selection, []
        for positives, negatives in selection.splits[planned.tag.name]:
            yes, no = unpack(positives), unpack(negatives)
            labels = np.repeat(np.array([1, 0], np.uint8), [len(yes), len(no)])
            sides.append(Scored([selection.images[number] for number in yes + no], labels, np.zeros(0, np.float32)))
        return sides

    def _tasks(self, tags: Sequence[PlannedTag]) -> list[Task]:
        """Without the images that the cache cannot have, and without the tags that are then too small."""
        store, tasks = self._worker.store, []
        for planned in tags:
            name, key, sides = planned.tag.name, planned.inputs.key, self._planned_sides(planned)
            train, validation, test = (
                Scored(
                    [i for i in side.images if i in store], side.labels[[i in store for i in side.images]], side.logits
                )
                for side in sides
            )
            if reason := checks.impossible(planned.tag, figures.counts(train), figures.counts(validation)):
                self._done.failures[name] = f"without the images that could not be read, {reason}"
                continue
            task = Task(
                tag=planned.tag,
                key=key,
                base=self._work.plan.base.key,
                recipes=planned.recipes,
                start_files=planned.start_files,
                folder=self._work.workspace.run(name, key),
                train=train,
                validation=validation,
                test=test,
                whole=not any(store.missing(side.images) for side in sides),
            )
            tasks.append(task)
        return tasks
