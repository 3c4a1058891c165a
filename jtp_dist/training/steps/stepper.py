"""Improve the candidates that take steps: share their tags into groups that fit the memory, and step them."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.passes import Passes
from jtp_dist.features.scorer import Scorer
from jtp_dist.features.store import FeatureStore
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import phases
from jtp_dist.training.candidates import Candidate, TagFit
from jtp_dist.training.pooled import Queries, near_copies, pooled_vectors
from jtp_dist.training.solved_head import Problem, solve_heads
from jtp_dist.training.steps import optim
from jtp_dist.training.steps.loop import Watch, make_step, train_together
from jtp_dist.training.steps.run import TagRun, state_arrays
from jtp_dist.workspace.checkpoints import LAST

log = logging.getLogger(__name__)

_TOGETHER = 8  # Tags in one step, unless train.pack is set.


@dataclass(frozen=True)
class Stepper:
    scorer: Scorer
    store: FeatureStore
    precision: str
    budget: int  # Bytes of features on the device.
    watch: Watch

    @property
    def pool(self) -> Pool:
        return self.scorer.pool(self.precision)

    @property
    def together(self) -> int:
        return self.scorer.settings.pack or _TOGETHER

    def logits(self, heads: Tensor, images: Sequence[str]) -> np.ndarray:
        return self.scorer.logits(heads, self.store, images, self.precision)

    def improve(self, tags: Sequence[TagFit], passes: Passes) -> None:
        """Step these tags from their last checkpoints or their starts, and give each candidate its best epoch."""
        saved = {tag.task.tag.name: tag.task.saved(LAST) for tag in tags}
        fresh = [tag for tag in tags if not saved[tag.task.tag.name]]
        runs = dict(zip((tag.task.tag.name for tag in fresh), self.begin(fresh, passes), strict=True))
        for tag in tags:
            if last := saved[tag.task.tag.name]:
                runs[tag.task.tag.name] = TagRun.resume(tag.task, last, self.pool)
                tag.seconds = last.record.seconds
        for group in self._groups(list(runs.values())):
            passes.release()  # The budget has room for one set of features.
            self._step(group, {tag.task.tag.name for tag in fresh})
        for tag in tags:
            run = runs[tag.task.tag.name]
            tag.finished = not run.active
            for number in (number for number, recipe in enumerate(tag.task.recipes) if recipe.max_epochs):
                state = state_arrays("state", run.best.of(number))
                tag.candidates[number] = Candidate(
                    run.candidates[number], run.best_head(number, self.pool), state=state
                )

    @phases.timed("starts")
    def begin(self, tags: Sequence[TagFit], passes: Passes) -> list[TagRun]:
        """A solved candidate's output weights are solved first, for the ratio of classes in an epoch."""
        pool = self.pool
        runs = []
        for tag in tags:
            task = tag.task
            draw = tag.draw
            heads = torch.stack([candidate.head for candidate in tag.candidates])
            histories = [candidate.history for candidate in tag.candidates]
            run = TagRun.begin(task, pool.architecture, histories, optim.initial_state(heads, pool.dtype))
            solved = [number for number in run.active if task.recipes[number].solve]
            requests = [Queries.of(draw.images.images, pool.exported(heads[number])[0], pool) for number in solved]
            vectors = pooled_vectors(requests, pool, passes)
            problems = [
                Problem(draw, own, near_copies(even, draw.trained), tag.whitening, penalty=task.recipes[number].penalty)
                for number, (even, own) in zip(solved, vectors, strict=True)
            ]
            odds = task.epoch_counts.positive / task.epoch_counts.negative
            for number, head in zip(solved, solve_heads(problems), strict=True):
                heads[number, 1:] = head.outputs(pool.architecture, odds, for_steps=True)
                # These scores pick the first hard negatives.
                run.last_scores[:] = draw.spread(head.held_out_logits(odds)).logits[: len(run.last_scores)]
            for number in run.active:
                if task.recipes[number].relative_lr:
                    histories[number].lr_scale = float(heads[number, -1].square().mean().sqrt().clamp(min=1e-8))
            run.state.copy_(optim.initial_state(heads, pool.dtype))
            if tag.resumed and tag.resumed.weights is not None:
                run.state.weights[0] = torch.from_numpy(tag.resumed.weights)
                run.epoch = tag.resumed.epoch
                histories[0].steps = tag.resumed.steps
            runs.append(run)
        return runs

    def _step(self, group: Sequence[TagRun], fresh: set[str]) -> None:
        at_once = min(len(group), self.together) * group[0].task.step_images
        images = [image for run in group for image in run.task.train_and_validation.images]
        features = self.scorer.load(self.store, images, self.precision, at_once, self.budget)
        if not features.resident:
            names = ", ".join(run.task.tag.name for run in group)
            log.info("%s streams its features, which exceed the budget of %d MiB", names, self.budget >> 20)
        take_step = make_step(self.pool, features)
        for runs in self._stepped_together(group):
            for run in (run for run in runs if run.task.tag.name in fresh):
                run.validate_starts(self.pool, features)
            train_together(runs, self.pool, features, take_step, self.watch)

    def _groups(self, runs: Sequence[TagRun]) -> Iterator[list[TagRun]]:
        """Share tags of one shape into groups whose features are loaded once, so that they share the library sample.

        A group has as many tags as fit the budget. Tags that exceed it by themselves stream, a few together.
        """

        def shape(run: TagRun) -> tuple[int, int]:
            return run.task.tag.batch, run.task.tag.accumulate

        def patches(images: Iterable[str]) -> int:
            return int(self.store.patches(list(images)).sum())

        room = self.budget // self.scorer.layout(self.precision).patch_bytes
        unfinished = [run for run in runs if run.active]
        ordered = sorted(unfinished, key=lambda run: (shape(run), -run.task.epoch_steps, run.task.tag.name))
        for _, alike in itertools.groupby(ordered, shape):
            streamed: list[TagRun] = []
            group: list[TagRun] = []
            loaded: set[str] = set()
            used = 0
            for run in alike:
                images = run.task.train_and_validation.images
                if (alone := patches(images)) > room:
                    streamed.append(run)
                    continue
                used += patches(set(images) - loaded)
                if used > room:
                    yield group
                    group, loaded, used = [], set(), alone
                group.append(run)
                loaded.update(images)
            yield from filter(None, [group, *self._stepped_together(streamed)])

    def _stepped_together(self, runs: Sequence[TagRun]) -> list[list[TagRun]]:
        return [list(runs[at : at + self.together]) for at in range(0, len(runs), self.together)]
