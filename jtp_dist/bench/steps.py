"""The training step beside the straightforward one: for one head, a pack of tags, and one tag's candidates."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from jtp_dist.bench import baselines, timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result, type_name
from jtp_dist.features.loader import FeatureLoader
from jtp_dist.features.scorer import Scorer
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.settings import Recipe, TrainSettings
from jtp_dist.model.base import Base
from jtp_dist.model.bases import jtp3
from jtp_dist.runtime.compute import choose_device, choose_dtype, upload
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.steps import optim
from jtp_dist.training.steps.loop import make_step

BATCH = 16
_ROUNDS = 7
_IMAGES = 128  # Far more than a cache holds, and enough that the tags of a pack share none within a step.
_HEAD_STEPS = 16  # In a round, so that it lasts about as long as one step of the baseline.


def step(options: BenchOptions) -> Iterator[Result]:
    return (_measure(options, "step", base, tags=1, candidates=1) for base in options.bases)


def pack(options: BenchOptions) -> Iterator[Result]:
    return (_measure(options, "pack", base, tags=8, candidates=1) for base in options.bases)


def candidates(options: BenchOptions) -> Iterator[Result]:
    return (_measure(options, "candidates", base, tags=1, candidates=4) for base in options.bases)


class Steps:
    """The trainer's steps with nothing around them: features are resident, and nothing is validated or saved."""

    def __init__(self, scorer: Scorer, store: FeatureStore, tags: int, candidates: int) -> None:
        pool = scorer.pool()
        layout = scorer.layout()
        names = workload.image_names(_IMAGES)
        patches = dict(zip(names, store.patches(names).tolist(), strict=True))
        budget = 2 * sum(patches.values()) * layout.patch_bytes
        self.features = FeatureLoader(store.read, patches, layout, budget, tags * BATCH)
        self._step = make_step(pool, self.features)
        self._device = scorer.device
        heads = torch.randn(tags * candidates, *pool.base.head_shape, generator=torch.Generator().manual_seed(0))
        heads[:, 1:] /= heads.shape[2] ** 0.5
        self.state = optim.initial_state(heads.to(self._device), layout.dtype)
        self.recipes = [Recipe(lr=1e-4 * (1 + number % candidates)) for number in range(len(heads))]
        # One positive in three. With half, the gradients of such similar images would cancel, leaving the rounding.
        self.targets = (torch.arange(BATCH, device=self._device) % 3 == 2).float().repeat(1, tags, 1)
        self._done = 0

    def images(self, step: int) -> np.ndarray:
        count = self.targets.numel()
        return (np.arange(count) + step * count) % _IMAGES

    def take(self, count: int) -> None:
        tables = [optim.coefficients(recipe, self._done, count, self._done + count) for recipe in self.recipes]
        with closing(self.features.spans([self.images(self._done + number) for number in range(count)])) as spans:
            for where, table in zip(spans, upload(np.stack(tables, 1), self._device), strict=True):
                self._step(self.state, where, self.targets, table)
        self._done += count


def _measure(options: BenchOptions, name: str, base_name: str, tags: int, candidates: int) -> Result:
    device, base = choose_device(options.device), workload.base(options, base_name)
    dtype, plain_dtype = choose_dtype(device), timing.fastest_type(device, options.quick)
    patches, heads = 32 if options.quick else 1024, tags * candidates
    folder = options.folder / f"steps-{base_name}"
    store = FeatureStore(folder) if folder.exists() else workload.store(folder, base, [patches] * _IMAGES)
    steps = Steps(Scorer(base, patches, LocalRank(options.device), TrainSettings()), store, tags, candidates)

    # The baseline steps the last head, on a batch that is ready for it.
    plain = baselines.PlainPool(base, device, plain_dtype)
    optimizer = baselines.PlainScheduleFree(steps.state.weights[-1, optim.Y], steps.recipes[-1])
    images = next(steps.features.batches(steps.images(0)[-BATCH:])).images()
    x, valid = baselines.pad([image.to(plain_dtype) for image in images], patches)

    def plain_step() -> Tensor:
        return baselines.plain_step(plain, optimizer, x, valid, steps.targets[0, -1])

    # Both are held to the baseline in float32, since two roundings to bf16 would add up.
    exact = baselines.gradient(
        baselines.PlainPool(base, device, torch.float32), optimizer.y, x.float(), valid, steps.targets[0, -1]
    )
    _require_same_gradient(plain_step(), exact, plain_dtype)
    steps.take(1)
    # Schedule-free AdamW has no momentum, so that slot holds the gradient.
    difference = _require_same_gradient(steps.state.weights[-1, optim.EXP_AVG], exact, dtype)

    count, limit = _HEAD_STEPS // heads, timing.Limit(device, dtype, options.quick)
    works = [plain_step, lambda: steps.take(count), limit.sample]
    theirs, ours, _ = timing.alternate(works, device, 1 if options.quick else _ROUNDS)
    operations, numbers = _work(base, patches, tags, candidates)
    return options.result(
        name,
        base=base_name,
        ratio=timing.ratio(ours, theirs) * count * heads,
        unit="head-steps/s",
        rate=Rate.of(count * heads, ours),
        baseline_rate=Rate.of(1, theirs),
        baseline_type=type_name(plain_dtype),
        share_of_limit=limit.share(count * operations, count * numbers * dtype.itemsize, ours),
        sizes={"batch": BATCH, "patches": patches, "tags": tags, "candidates": candidates} | vars(base.sizes),
        extra={"gradient_difference": difference} | limit.figures(),
    )


def _require_same_gradient(found: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """Row by row, since the query's is far smaller than the rest."""
    return max(timing.require_same("the gradient", *row, dtype) for row in zip(found, exact, strict=True))


def _work(base: Base, patches: int, tags: int, candidates: int) -> tuple[int, int]:
    """A step's floating-point operations in products, and the numbers that it must read from memory.

    The backward pass does as much of either as the forward pass.
    """
    sizes, heads = base.sizes, tags * candidates
    rounds, rows = 1 if base.architecture is jtp3.ARCHITECTURE else 2, heads * BATCH
    features = tags * BATCH * patches * sizes.width
    projection, down = sizes.pooled * sizes.width, sizes.pooled * sizes.hidden
    # Each frozen matrix's size, with the rows that meet it: keys, values and the last feed-forward.
    matrices = [(projection, heads), (projection, rows), (2 * down, rows), (down, heads * (base.head_shape[0] - 1))]
    if rounds == 2:
        matrices.append((3 * down + 2 * sizes.pooled**2 + 2 * projection, rows))
    products = rounds * 2 * features * candidates * sizes.attention_heads + sum(size * met for size, met in matrices)
    return 4 * products, 2 * (rounds * features + sum(size for size, _ in matrices))
