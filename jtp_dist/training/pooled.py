"""Pooled vectors of loaded images, which solves work on, and the near-copies among them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from jtp_dist.model.pool import Pool
from jtp_dist.training.loader import FeatureLoader

# Two images are near-copies if they are this much nearer to each other than images are to their tenth nearest.
# It is a ratio, since distances mean something else on each base.
_NEARER = 0.2
_NEIGHBOURS = 10
_MOST_COPIES = 16
_ROWS_AT_ONCE = 1024


class PooledVectors:
    def __init__(self, pool: Pool, features: FeatureLoader) -> None:
        self.pool = pool
        self.features = features

    def even(self, images: Sequence[str]) -> Tensor:
        """Under the zero query, which attends to all patches alike: [images, pooled]. All tags share these."""
        return self._even[self.features.numbers(images)]

    @cached_property
    @torch.no_grad()
    def _even(self) -> Tensor:
        query = torch.zeros(1, 1, self.pool.base.sizes.pooled, device=self.pool.device)
        batches = self.features.batches(np.arange(len(self.features)))
        return torch.cat([self.pool.pooled(query, batch)[0, :, 0] for batch in batches])

    @torch.no_grad()
    def under(self, requests: Sequence[tuple[Tensor, Sequence[str]]]) -> list[Tensor]:
        """For each query [pooled] with its images, the vectors [images, pooled]. Each image is read once for all."""
        own = [number for number, (query, _) in enumerate(requests) if query.any()]
        results = {number: self.even(images) for number, (_, images) in enumerate(requests) if number not in own}
        if own:
            queries = torch.stack([requests[number][0] for number in own])
            places = np.full((len(own), len(self.features)), -1)  # Of each loaded image in each request.
            for request, number in enumerate(own):
                images = requests[number][1]
                places[request, self.features.numbers(images)] = np.arange(len(images))
                results[number] = queries.new_empty(len(images), queries.shape[1])
            # Images that the same queries want share a batch.
            order = np.lexsort(places >= 0)
            order = order[places[:, order].max(0) >= 0]
            starts = range(0, len(order), self.features.at_once)
            for start, batch in zip(starts, self.features.batches(order), strict=True):
                wanted = places[:, order[start : start + batch.count]]
                asking = np.flatnonzero((wanted >= 0).any(1))
                for row, pooled in zip(
                    asking, self.pool.pooled(queries[asking][None], batch)[0].unbind(1), strict=True
                ):
                    inside = np.flatnonzero(wanted[row] >= 0)
                    results[own[row]][wanted[row, inside]] = pooled[inside]
        return [results[number] for number in range(len(requests))]


def near_copies(vectors: Tensor, trained: int, rows: np.ndarray) -> Tensor:
    """The training images, which are the first `trained` of `vectors`, that each image is or closely resembles.

    The result is [images, most], nearest first and padded with -1. Only `rows` are searched for copies.
    """
    most = min(_MOST_COPIES, trained)
    copies = torch.full((len(vectors), most), -1, device=vectors.device)
    copies[:trained, 0] = torch.arange(trained)
    centred = vectors - vectors.mean(0)
    found = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = torch.from_numpy(rows[start : start + _ROWS_AT_ONCE]).to(vectors.device)
        distances = torch.cdist(centred[some], centred[:trained])
        distances[some < trained, some[some < trained]] = -1  # A training image is its own nearest.
        found.append(distances.topk(most, largest=False))
    distances, nearest = (torch.cat(parts) for parts in zip(*found, strict=True))
    # The median stands in where an image has so many copies that its tenth nearest is one too.
    usual = distances[:, min(_NEIGHBOURS, most) - 1]
    copies[rows] = nearest.where(distances <= _NEARER * usual.maximum(usual.median())[:, None], -1)
    return copies
