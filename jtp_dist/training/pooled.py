"""Images under tags' queries: their pooled vectors, which solves work on, and their near-copies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from jtp_dist.features.passes import Asked, Passes
from jtp_dist.kernels.products import inner_products
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import phases

# Two images are near-copies if they are this much nearer to each other than images are to their tenth nearest.
# It is a ratio, since distances mean something else on each base.
_NEARER = 0.2
_NEIGHBOURS = 10
_MOST_COPIES = 15
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Queries:
    """Multiples of one query, which share their attention scores, with the images to pool under them."""

    images: Sequence[str]
    query: Tensor  # [pooled]
    factors: Tensor  # [multiples, heads]. There may be none.

    @classmethod
    def of(cls, images: Sequence[str], query: Tensor | None, pool: Pool) -> "Queries":
        """One query as it is, or none."""
        sizes = pool.base.sizes
        factors = torch.ones(int(query is not None), sizes.attention_heads, device=pool.device)
        return cls(images, factors.new_zeros(sizes.pooled) if query is None else query, factors)


@phases.timed("pooling")
def pooled_vectors(requests: Sequence[Queries], pool: Pool, passes: Passes) -> list[Tensor]:
    """Each request's vectors [1 + multiples, images, pooled], in the compute type. The first are the even query's.

    Requests with equally many multiples, as all default tags have, share one pass.
    """
    found: dict[int, Tensor] = {}
    for multiples in sorted({len(request.factors) for request in requests}):
        numbers = [number for number, request in enumerate(requests) if len(request.factors) == multiples]
        found.update(zip(numbers, _in_one_pass([requests[number] for number in numbers], pool, passes), strict=True))
    return [found[number] for number in range(len(requests))]


def _in_one_pass(requests: Sequence[Queries], pool: Pool, passes: Passes) -> list[Tensor]:
    on_features = torch.cat([pool.on_features(request.query[None, None])[0] for request in requests])
    factors = torch.stack([request.factors for request in requests])

    def pooled(asked: Asked) -> Tensor:
        even, own = pool.pooled_sharpened(on_features[asked.requests], factors[asked.requests], asked.batch)
        return torch.cat([even[:, None, None].expand(-1, own.shape[1], 1, -1), own], 2).to(pool.dtype)

    return [own.transpose(0, 1) for own in passes.run([request.images for request in requests], pooled)]


def near_copies(vectors: Tensor, trained: int) -> Tensor:
    """The other training images, which are the first `trained` of `vectors`, that each image closely resembles.

    The result is [images, most], nearest first and padded with -1.
    """
    centred = vectors.float() - vectors.float().mean(0)
    squares = centred.square().sum(1)
    found = []
    for start in range(0, len(centred), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        distances = squares[rows, None] + squares[:trained] - 2 * inner_products(centred[rows], centred[:trained])
        distances.clamp_(min=0).sqrt_()
        distances.diagonal(start).fill_(torch.inf)
        found.append(distances.topk(min(_MOST_COPIES, max(trained - 1, 1)), largest=False))
    distances, nearest = (torch.cat(parts) for parts in zip(*found, strict=True))
    # The median stands in where an image has so many copies that its tenth nearest is one too.
    usual = distances[:, :_NEIGHBOURS][:, -1]
    copies = nearest.where(distances <= _NEARER * usual.maximum(usual.median())[:, None], -1)
    return torch.nn.functional.pad(copies, (0, _MOST_COPIES - copies.shape[1]), value=-1)
