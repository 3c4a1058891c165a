"""Move heads' logits by refitting their output weights, since a head has no bias.

The pooled vectors share a large mean, so some direction is nearly constant on them. A ridge regression on the head's
own cached images finds it. That needs nothing from training, and so serves every head, however it was made.
"""

import logging
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from jtp_dist.errors import InputError
from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.passes import Asked, Passes
from jtp_dist.features.store import FeatureStore
from jtp_dist.inference.export.move import Move
from jtp_dist.inference.published import ServedHeads
from jtp_dist.model.architecture import Architecture
from jtp_dist.runtime import progress, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.workspace.checkpoints import Checkpoint

log = logging.getLogger(__name__)

_IMAGES = 512  # For each head.
_FEWEST_IMAGES = 8
_TAGS_AT_ONCE = 32
_RIDGE = 0.03  # Of the vectors' total variance.
_REACH = 2.0  # An image counts half when its logit is this far from the threshold.
_STEPS = 12  # Of Gauss-Newton. A linear logit needs one.
_STEP_SIZES = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 0)
_NOTICEABLE = 0.4  # An error in a head's own logits.
_MOVED = "heads moved"


def moved_heads(published: ServedHeads, moves: Mapping[str, Move], device: str) -> dict[str, np.ndarray]:
    """Each tag's head [rows, pooled] after its move, rounded to bf16."""
    local = LocalRank(device)
    scorer = published.scorer(local)
    cache = published.feature_cache(published.release.state.bits, local, lambda: published.release.paths)
    pool = scorer.pool("fp32")
    passes = Passes(cache.store.read, scorer.layout(), budget=0)

    def pooled(heads: Tensor, images: Sequence[Sequence[str]]) -> list[Tensor]:
        def under_own_query(asked: Asked) -> Tensor:
            return pool.pooled(heads[asked.requests][:, :, 0], asked.batch)[:, 0]

        return passes.run(images, under_own_query, decoded=True)

    moved = {}
    names = list(moves)
    progress.expect(_MOVED, len(names))
    for tags in (names[at : at + _TAGS_AT_ONCE] for at in range(0, len(names), _TAGS_AT_ONCE)):
        checkpoints = [published.checkpoint(tag) for tag in tags]
        images = [_cached_images(own, moves[own.record.tag].threshold, cache) for own in checkpoints]
        vectors = pooled(scorer.upload([own.head for own in checkpoints]), images)
        for tag, checkpoint, x in zip(tags, checkpoints, vectors, strict=True):
            stop.check()
            outputs, error = refit(pool.architecture, torch.from_numpy(checkpoint.head[1:]), x.cpu(), moves[tag])
            if error > _NOTICEABLE:
                log.warning(
                    "%s: near its threshold the merged head is off by about %.1f in logits, on %d images, so it will "
                    "decide otherwise on some. Its extension and an ONNX export are exact",
                    *(tag, error, len(x)),
                )
            moved[tag] = np.concatenate([checkpoint.head[:1], outputs.numpy()])
            progress.advance(_MOVED)
    return moved


def refit(architecture: Architecture, outputs: Tensor, x: Tensor, move: Move) -> tuple[Tensor, float]:
    """Output weights [rows, pooled] near `outputs`, which give the moved logits on vectors like `x` [images, pooled].

    Also returns the error to expect near the threshold: the root mean square of the images' left-out errors.
    """
    x = x.double()
    start = x @ outputs.double().T
    weights = 1 / (1 + ((architecture.logit(start) - move.threshold) / _REACH) ** 2)
    _, left_out = _least_change(architecture, start, x, weights, move.shift)
    # A regression falls short of its target on images that it has not seen, so aim further by as much.
    shortfall = float(weights @ left_out / weights.sum())
    change, left_out = _least_change(architecture, start, x, weights, move.shift + shortfall)
    moved = outputs + change
    moved[-1] *= move.scale  # A logit is linear in the last row.
    return moved.bfloat16().float(), float((weights @ (left_out - shortfall) ** 2 / weights.sum()).sqrt())


def _least_change(
    architecture: Architecture, start: Tensor, x: Tensor, weights: Tensor, shift: float
) -> tuple[Tensor, Tensor]:
    """The change that adds `shift` to the logits of the projections `start`, and each image's error if left out."""
    target = architecture.logit(start) + shift
    gram = x @ x.T

    def slopes_at(projections: Tensor) -> Tensor:
        return torch.func.grad(lambda own: architecture.logit(own).sum())(projections)

    ridge = _RIDGE * x.var(0).sum().clamp(min=1e-9) * slopes_at(start).square().sum(1).mean().clamp(min=1e-9)

    def loss(dual: Tensor) -> float:
        moved = gram @ dual
        return float(weights @ (architecture.logit(start + moved) - target) ** 2 + ridge * (dual * moved).sum())

    dual = torch.zeros_like(start)  # The change is dualᵀ x.
    for _ in range(_STEPS):
        moved = gram @ dual
        slopes = slopes_at(start + moved)
        inverse = torch.linalg.inv(gram * (slopes @ slopes.T) + torch.diag(ridge / weights))
        solved = inverse @ (target - architecture.logit(start + moved) + (slopes * moved).sum(1))
        before = loss(dual)
        dual = min((dual.lerp(solved[:, None] * slopes, size) for size in _STEP_SIZES), key=loss)
        if loss(dual) > 0.99 * before:
            break
    return dual.T @ x, solved / inverse.diagonal()


def _cached_images(checkpoint: Checkpoint, threshold: float, cache: FeatureCache) -> list[str]:
    """Images to refit on. If the cache has lost the head's own, the held-out ones are extracted again."""
    images = _choose(checkpoint, threshold, cache.store)
    if len(images) < _IMAGES:
        paths = cache.paths()
        cache.fill([image for image in checkpoint.split("validation").images if paths.get(image)][:_IMAGES])
        images = _choose(checkpoint, threshold, cache.store)
    if len(images) < min(_FEWEST_IMAGES, len(checkpoint.split("train").images)):
        raise InputError(
            f'"{checkpoint.record.tag}" cannot be merged, since the cache {cache.store.folder} lacks its images and '
            "their files cannot be read. Mount their disk, or run the manifest if they have moved."
        )
    return images


def _choose(checkpoint: Checkpoint, threshold: float, store: FeatureStore) -> list[str]:
    """Half are those whose recorded logits are nearest to `threshold`. The rest are of both classes."""

    def cached(images: list[str]) -> list[str]:
        return list(compress(images, store.has(images)))

    scored = checkpoint.calibration.drawn
    nearest = cached([scored.images[at] for at in abs(scored.logits - threshold).argsort(kind="stable")])
    own = checkpoint.split("train") + checkpoint.split("validation")
    positives, negatives = (cached(sorted(own.where(own.labels == label).images)) for label in (1, 0))
    ordered = [*nearest[: _IMAGES // 2], *positives[: _IMAGES // 4], *negatives, *positives]
    return list(dict.fromkeys(ordered))[:_IMAGES]
