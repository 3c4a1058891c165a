"""Where each candidate of a tag starts."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.data.hashes import hash_file
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Recipe
from jtp_dist.model.pool import Pool
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.training import head_files, optim
from jtp_dist.training.loader import FeatureLoader
from jtp_dist.training.run import TagRun
from jtp_dist.training.solve import solve_outputs, whitening
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import CandidateHistory

# Ranking thousands of built-in tags by successive halving: images of each class, and how many tags stay.
_RANKING_ROUNDS = ((8, 256), (32, 32), (96, 16))
_MOST_FOLDED = 32  # For more heads it is cheaper to compute each patch's keys and values.
_FOLDED_AT_ONCE = 4  # As in a step of the default candidates, so that it takes no more memory.
# Noise for the solve's penalty: samples for each pooled number, and its size beside the spread of the images' means.
_NOISE_SAMPLES, _NOISE_SIZE = 4, 0.5
_NOISE_WITHIN = 0.3  # The share of its variance that is like the differences among one image's patches.
_NOISE_AT_ONCE = 512


def start_run(task: TagTask, pool: Pool, features: FeatureLoader) -> TagRun:
    """A tag's run before its first step."""
    return _Starter(task, pool, features).run()


class _Starter:
    def __init__(self, task: TagTask, pool: Pool, features: FeatureLoader) -> None:
        self._task = task
        self._pool = pool
        self._features = features
        self._numbers = features.numbers(task.train.images)
        self._labels = torch.from_numpy(task.train.labels).to(pool.device, torch.float32)

    @torch.no_grad()
    def run(self) -> TagRun:
        task, pool = self._task, self._pool
        loaded = [self._load(recipe) for recipe in task.recipes]
        starts = [self._start(recipe, file) for recipe, file in zip(task.recipes, loaded, strict=True)]
        heads = torch.stack([head for head, _ in starts])
        candidates = [
            CandidateHistory(recipe=recipe.model_dump(), start=words)
            for recipe, (_, words) in zip(task.recipes, starts, strict=True)
        ]
        solved = [number for number, recipe in enumerate(task.recipes) if recipe.solve]
        if solved:
            queries = pool.exported(heads[solved])[None, :, 0]
            x = torch.cat([pool.pooled(queries, batch)[0] for batch in self._features.batches(self._numbers)])
            white = whitening(self._noise())
            for number, own in zip(solved, x.unbind(1), strict=True):
                heads[number, 1:], candidates[number].solved_loss = solve_outputs(
                    own, self._labels, pool.architecture, white
                )
        state, epoch = optim.initial_state(heads, pool.dtype), 0
        if task.tag.resume and loaded[0] and loaded[0].weights is not None:
            state.weights[0] = torch.from_numpy(loaded[0].weights)
            epoch, candidates[0].steps = loaded[0].epoch, loaded[0].steps
        run = TagRun.begin(task, candidates, state, epoch)
        # A solved or resumed head is a result before any step. Other starts must take one epoch.
        if ready := sorted({*solved, *([0] if epoch else [])}):
            logits = self._features.logits(pool, pool.exported(heads[ready]), task.validation.images).cpu().numpy()
            for number, column in zip(ready, logits.T, strict=True):
                run.record_validation(number, column, None)
        return run

    def _load(self, recipe: Recipe) -> head_files.LoadedHead | None:
        path = recipe.init_from_file
        if path is None:
            return None
        loaded = head_files.load_head(path, self._pool.base)
        if hash_file(path) != self._task.start_files[str(path)]:
            raise InputError(f"{path} has changed since it was planned. Plan again.")
        return loaded

    def _start(self, recipe: Recipe, loaded: head_files.LoadedHead | None) -> tuple[Tensor, str]:
        base, solved = self._pool.base, ", solved" * recipe.solve
        if loaded and recipe.init_from_file:
            return torch.from_numpy(loaded.head).to(self._pool.device), f"from {recipe.init_from_file.name}{solved}"
        if recipe.init_from_tag or recipe.init_from_rank:
            rank = min(recipe.init_from_rank or 1, len(base.labels))
            number = base.labels.index(recipe.init_from_tag) if recipe.init_from_tag else self._ranking[rank - 1]
            return self._pool.weights.built_in_heads[number].float(), f"from the tag {base.labels[number]}{solved}"
        head = self._pool.architecture.random_head(self._pool, self._task.generator(0)).to(self._pool.device)
        if recipe.query != "random":
            head[0] = self._seeking_query() if recipe.query == "seeking" else 0
        return head, f"{recipe.query} query{solved}"

    def _noise(self) -> Tensor:
        """How pooled vectors move when a training image's mean patch moves at random: [samples, pooled]."""
        generator, sizes, moves = self._task.generator(3), self._pool.base.sizes, []
        some = self._numbers[generator.permutation(len(self._numbers))[:_NOISE_AT_ONCE]]
        each, drawn = -(-_NOISE_SAMPLES * sizes.pooled // len(some)), []
        for batch in self._features.batches(some):
            for image in batch.images():
                mean = image.float().mean(0)
                drawn.append((mean, image[generator.integers(len(image), size=each)] - mean))
        means, within = map(torch.stack, zip(*drawn, strict=True))
        within = within * (_NOISE_WITHIN / within.var().clamp(min=1e-12)).sqrt()
        still, size = self._pool.pooled_single_patch(means), _NOISE_SIZE * means.std(0).mean()
        for places in torch.arange(len(some) * each).split(_NOISE_AT_ONCE):
            anywhere = torch.from_numpy(generator.standard_normal((len(places), sizes.width), np.float32))
            noise = within.flatten(0, 1)[places] + (1 - _NOISE_WITHIN) ** 0.5 * anywhere.to(means.device)
            moves.append(self._pool.pooled_single_patch(means[places // each] + size * noise) - still[places // each])
        return torch.cat(moves)

    def _seeking_query(self) -> Tensor:
        """In each attention head, the mean key of the positives less that of the negatives."""
        contrast = self._labels / self._labels.sum() - (1 - self._labels) / (1 - self._labels).sum()
        batches = zip(contrast.split(self._features.at_once), self._features.batches(self._numbers), strict=True)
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
                logits = self._logits(heads[torch.from_numpy(left)], self._numbers[places])
                areas = metrics.area_under_curve(logits.cpu().numpy(), train.labels[places])
                left = left[np.argsort(-areas, kind="stable")[:keep]]
        return left.tolist()

    def _logits(self, heads: Tensor, numbers: np.ndarray) -> Tensor:
        """[images, heads]."""
        batches = self._features.batches(numbers)
        if len(heads) <= _MOST_FOLDED:
            groups = heads[None].float().split(_FOLDED_AT_ONCE, 1)
            return torch.cat(
                [torch.cat([self._pool.logits(some, batch)[0] for some in groups], 1) for batch in batches]
            )
        unfolded = UnfoldedPool(self._pool)
        return torch.stack([unfolded.logits(heads, image) for batch in batches for image in batch.images()])
