"""Where each candidate of a tag starts."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.loader import FeatureLoader
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.settings import Recipe
from jtp_dist.model.pool import Pool
from jtp_dist.runtime.compute import upload
from jtp_dist.training import head_files
from jtp_dist.training.detector import sharpened
from jtp_dist.training.pooled import PooledVectors
from jtp_dist.training.solved_head import SolvedHead, solve_head
from jtp_dist.training.steps import optim
from jtp_dist.training.steps.run import TagRun
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import CandidateHistory

# Ranking thousands of built-in tags by successive halving: images of each class, and how many tags stay.
_RANKING_ROUNDS = ((8, 256), (32, 32), (96, 16))


def start_run(task: TagTask, vectors: PooledVectors, detector_query: Tensor | None = None) -> TagRun:
    """A tag's run before its first step. Give `detector_query` if `task.needs_detector`."""
    pool = vectors.pool
    starter = _Starter(task, pool, vectors.features, detector_query)
    loaded = [starter.load(recipe) for recipe in task.recipes]
    starts = [starter.start(recipe, file) for recipe, file in zip(task.recipes, loaded, strict=True)]
    heads = torch.stack([head for head, _ in starts])
    candidates = [
        CandidateHistory(recipe=recipe.model_dump(), start=words, stopped=not (recipe.max_epochs and task.can_validate))
        for recipe, (_, words) in zip(task.recipes, starts, strict=True)
    ]
    run = TagRun.begin(task, pool.architecture, candidates, optim.initial_state(heads, pool.dtype))
    solved = [number for number in run.active if task.recipes[number].solve]
    for number in solved:
        heads[number, 1:] = _solved_outputs(run, pool.exported(heads[number])[0], vectors)
    for number in run.active:
        if task.recipes[number].relative_lr:
            candidates[number].lr_scale = float(heads[number, -1].square().mean().sqrt().clamp(min=1e-8))
    run.state.copy_(optim.initial_state(heads, pool.dtype))
    if task.tag.resume and loaded[0] and loaded[0].weights is not None:
        run.state.weights[0] = torch.from_numpy(loaded[0].weights)
        run.epoch = loaded[0].epoch
        candidates[0].steps = loaded[0].steps
    # A solved or resumed head is a result before any step. Other starts must take one epoch.
    if ready := sorted({*solved, *(run.active[:1] if run.epoch else [])}):
        logits = vectors.features.logits(pool, pool.exported(heads[ready]), task.epoch_validation.images).cpu().numpy()
        for number, column in zip(ready, logits.T, strict=True):
            run.record_validation(number, column, None)
    return run


def even_solve(run: TagRun, vectors: PooledVectors) -> SolvedHead:
    if run.even_solve is None:
        even = vectors.even(run.task.judged.images)
        run.even_solve = solve_head(run.task, even, even)
    return run.even_solve


def _solved_outputs(run: TagRun, query: Tensor, vectors: PooledVectors) -> Tensor:
    """Output weights for the ratio of classes in an epoch. Their scores pick the first hard negatives."""
    task = run.task
    if query.any():
        (x,) = vectors.under([(query, task.judged.images)])
        solved = solve_head(task, x, vectors.even(task.judged.images))
    else:
        solved = even_solve(run, vectors)
    odds = task.epoch_counts.positive / task.epoch_counts.negative
    run.last_scores[:] = solved.held_out_logits(odds)[: len(run.last_scores)]
    return solved.outputs(run.architecture, odds)


class _Starter:
    """Finds each recipe's starting head, before any solve."""

    def __init__(self, task: TagTask, pool: Pool, features: FeatureLoader, detector_query: Tensor | None) -> None:
        self._detector_query = detector_query
        self._task = task
        self._pool = pool
        self._features = features

    def load(self, recipe: Recipe) -> head_files.LoadedHead | None:
        path = recipe.init_from_file
        if path is None:
            return None
        loaded = head_files.load_head(path, self._pool.base)
        if hash_file(path) != self._task.start_files[str(path)]:
            raise InputError(f"{path} has changed since it was planned. Plan again.")
        return loaded

    def start(self, recipe: Recipe, loaded: head_files.LoadedHead | None) -> tuple[Tensor, str]:
        base, solved = self._pool.base, (", stepped" * bool(recipe.max_epochs) + ", solved") * recipe.solve
        if loaded and recipe.init_from_file:
            return torch.from_numpy(loaded.head).to(self._pool.device), f"from {recipe.init_from_file.name}{solved}"
        if recipe.init_from_tag or recipe.init_from_rank:
            rank = min(recipe.init_from_rank or 1, len(base.labels))
            number = base.labels.index(recipe.init_from_tag) if recipe.init_from_tag else self._ranking[rank - 1]
            return self._pool.weights.built_in_heads[number].float(), f"from the tag {base.labels[number]}{solved}"
        head = self._pool.architecture.random_head(self._pool, self._task.generator(0)).to(self._pool.device)
        if recipe.query == "seeking":
            head[0] = self._seeking_query()
        elif recipe.query == "detector" and self._detector_query is not None:
            head[0] = sharpened(self._detector_query, recipe.sharpness)
        elif recipe.query != "random":  # Without a detector, that candidate is neither stepped nor exported.
            head[0] = 0
        kind = (
            f"detector query of sharpness {recipe.sharpness:g}"
            if recipe.query == "detector"
            else f"{recipe.query} query"
        )
        return head, kind + solved

    def _seeking_query(self) -> Tensor:
        """In each attention head, the mean key of the positives less that of the negatives."""
        contrast = upload(metrics.class_weights(self._task.train.labels, 1, -1).astype(np.float32), self._pool.device)
        numbers = self._features.numbers(self._task.train.images)
        batches = zip(contrast.split(self._features.at_once), self._features.batches(numbers), strict=True)
        difference = sum(torch.einsum("i,ihw->hw", some, batch.mean(scaled=True)) for some, batch in batches)
        return self._pool.rms(torch.einsum("hw,hdw->hd", difference, self._pool.keys.float()).flatten())

    @cached_property
    def _ranking(self) -> list[int]:
        """The built-in tags that rank the training images best, best first."""
        train, heads = self._task.train, self._pool.weights.built_in_heads
        order = self._task.generator(2).permutation(len(train.images))
        left = np.arange(len(heads))
        for count, keep in _RANKING_ROUNDS:
            if len(left) > keep or (count, keep) == _RANKING_ROUNDS[-1]:
                places = np.concatenate([order[train.labels[order] == label][:count] for label in (0, 1)])
                images = [train.images[place] for place in places]
                logits = self._features.logits(self._pool, heads[torch.from_numpy(left)], images)
                areas = metrics.area_under_curve(logits.cpu().numpy(), train.labels[places])
                left = left[np.argsort(-areas, kind="stable")[:keep]]
        return left.tolist()
