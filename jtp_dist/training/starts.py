"""Where each candidate of a tag starts."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.passes import Asked, Passes
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.settings import Recipe
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import phases
from jtp_dist.runtime.compute import upload
from jtp_dist.training import head_files
from jtp_dist.training.candidates import Candidate, TagFit
from jtp_dist.training.detector import sharpening
from jtp_dist.training.screen import Search
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import CandidateHistory

Logits = Callable[[Tensor, Sequence[str]], np.ndarray]  # Of many heads on the same images.

# Ranking thousands of built-in tags by successive halving: images of each class, and how many tags stay.
_RANKING_ROUNDS = ((8, 256), (32, 32), (96, 16))


@phases.timed("starts")
def start(task: TagTask, search: Search, pool: Pool, passes: Passes, logits: Logits) -> TagFit:
    """A tag's candidates before any step or solve."""
    starter = _Starter(task, pool, passes, logits, search.detector_query)
    loaded = [starter.load(recipe) for recipe in task.recipes]
    candidates = [starter.candidate(recipe, file) for recipe, file in zip(task.recipes, loaded, strict=True)]
    return TagFit(search.draw, search.detector_query, candidates, resumed=loaded[0] if task.tag.resume else None)


class _Starter:
    def __init__(
        self, task: TagTask, pool: Pool, passes: Passes, logits: Logits, detector_query: Tensor | None
    ) -> None:
        self._task = task
        self._pool = pool
        self._passes = passes
        self._logits = logits
        self._detector_query = detector_query

    def load(self, recipe: Recipe) -> head_files.LoadedHead | None:
        path = recipe.init_from_file
        if path is None:
            return None
        loaded = head_files.load_head(path, self._pool.base)
        if hash_file(path) != self._task.start_files[str(path)]:
            raise InputError(f"{path} has changed since it was planned. Plan again.")
        return loaded

    def candidate(self, recipe: Recipe, loaded: head_files.LoadedHead | None) -> Candidate:
        head, words = self._head(recipe, loaded)
        if recipe.solve:
            words += ", stepped, solved" if recipe.max_epochs else ", solved"
        stepped = bool(recipe.max_epochs and self._task.can_validate)
        history = CandidateHistory(recipe=recipe.model_dump(), start=words, stopped=not stepped)
        candidate = Candidate(history, head if stepped else head.bfloat16().float(), is_even=recipe.starts_even)
        if recipe.query == "detector" and not recipe.has_start and self._detector_query is not None:
            candidate.sharpening = sharpening(self._detector_query, recipe.sharpness)
        return candidate

    def _head(self, recipe: Recipe, loaded: head_files.LoadedHead | None) -> tuple[Tensor, str]:
        """The recipe's starting head, and that start in words."""
        pool = self._pool
        labels = pool.base.labels
        if loaded and recipe.init_from_file:
            return upload(loaded.head, pool.device), f"from {recipe.init_from_file.name}"
        if recipe.init_from_tag or recipe.init_from_rank:
            rank = min(recipe.init_from_rank or 1, len(labels))
            number = labels.index(recipe.init_from_tag) if recipe.init_from_tag else self._ranking[rank - 1]
            return pool.weights.built_in_heads[number].float(), f"from the tag {labels[number]}"
        head = upload(
            pool.architecture.random_head(pool, pool.base.head_shape, self._task.generator(0)).numpy(), pool.device
        )
        if recipe.query == "seeking":
            head[0] = self._seeking_query()
        elif recipe.query == "detector" and self._detector_query is not None:
            head[0] = (self._detector_query * sharpening(self._detector_query, recipe.sharpness)[:, None]).flatten()
        elif recipe.query != "random":  # Without a detector, that candidate is neither stepped nor exported.
            head[0] = 0
        if recipe.query == "detector":
            return head, f"detector query of sharpness {recipe.sharpness:g}"
        return head, f"{recipe.query} query"

    def _seeking_query(self) -> Tensor:
        """In each attention head, the mean key of the positives less that of the negatives."""
        train = self._task.train
        keys = self._pool.keys.float()

        def mean_keys(asked: Asked) -> Tensor:
            return torch.einsum("ihw,hdw->ihd", asked.batch.mean(scaled=True), keys).flatten(1)[:, None]

        (found,) = self._passes.run([train.images], mean_keys, decoded=True)
        contrast = metrics.class_weights(train.labels, 1, -1).astype(np.float32)
        return self._pool.rms(upload(contrast, self._pool.device) @ found)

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
                logits = self._logits(heads[upload(left, self._pool.device)], images)
                areas = metrics.area_under_curve(logits, train.labels[places])
                left = left[np.argsort(-areas, kind="stable")[:keep]]
        return left.tolist()
