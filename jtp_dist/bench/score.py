"""Many heads over many cached images, as `scan` and the solves pass over them, beside one head at a time."""

from collections.abc import Iterator

import torch

from jtp_dist.bench import baselines, timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result, type_name
from jtp_dist.features.scorer import Scorer
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.model.base import Base
from jtp_dist.model.bases import jtp3
from jtp_dist.runtime.world import LocalRank

_HEADS = 256
_IMAGES = 16
_ROUNDS = 3


def score(options: BenchOptions) -> Iterator[Result]:
    return (_measure(options, base) for base in options.bases)


def _measure(options: BenchOptions, base_name: str) -> Result:
    base = workload.base(options, base_name)
    patches = 32 if options.quick else 1024
    images = workload.image_names(_IMAGES)
    store = workload.store(options.folder / f"score-{base_name}", base, [patches] * _IMAGES)
    scorer = Scorer(base, patches, LocalRank(options.device), TrainSettings())
    device = scorer.device
    pool = scorer.pool()
    trained = torch.randn(_HEADS, *base.head_shape, generator=torch.Generator().manual_seed(0)).to(device)
    trained[:, 1:] /= base.sizes.pooled**0.5
    heads = pool.served(trained)

    def ours() -> torch.Tensor:
        return scorer.load(store, images).logits(pool, heads, images)  # From the shards.

    plain_dtype = timing.fastest_type(device, options.quick)
    plain = baselines.PlainPool(base, device, plain_dtype)
    features = scorer.load(store, images)
    x, valid = baselines.pad(next(features.batches(features.numbers(images))).images(), patches)
    exact = baselines.PlainPool(base, device, torch.float32).logits(trained[-1], x.float(), valid)
    difference = timing.require_same("a head's logits", ours()[:, -1], exact, pool.dtype)
    x = x.to(plain_dtype)

    limit = timing.Limit(device, pool.dtype, options.quick)
    works = [lambda: plain.logits(trained[-1], x, valid), ours, limit.sample]
    their_times, our_times, _ = timing.alternate(works, device, 1 if options.quick else _ROUNDS)
    traffic = _IMAGES * patches * base.sizes.width * pool.dtype.itemsize
    return options.result(
        "score",
        base=base_name,
        ratio=timing.ratio(our_times, their_times) * _HEADS,
        unit="head-images/s",
        rate=Rate.of(_HEADS * _IMAGES, our_times),
        baseline_rate=Rate.of(_IMAGES, their_times),
        baseline_type=type_name(plain_dtype),
        share_of_limit=limit.share(_operations(base, patches), traffic, our_times),
        sizes={"heads": _HEADS, "images": _IMAGES, "patches": patches} | vars(base.sizes),
        extra={"logit_difference": difference} | limit.figures(),
    )


def _operations(base: Base, patches: int) -> int:
    """In the products: keys and values once for each image, attention and feed-forward layers for each head on it."""
    sizes = base.sizes
    down = sizes.pooled * sizes.hidden
    attention = 2 * patches * sizes.pooled
    by_head = attention + 2 * down
    if base.architecture is not jtp3.ARCHITECTURE:
        by_head += attention + 3 * down + 2 * sizes.pooled**2
    by_image = 2 * patches * sizes.width * sizes.pooled + _HEADS * by_head
    return 2 * (_IMAGES * by_image + _HEADS * (base.head_shape[0] - 1) * down)
