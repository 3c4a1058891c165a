"""Pooled vectors of loaded images, which solves work on, and the near-copies among them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.loader import FeatureLoader
from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.model.pool import Pool
from jtp_dist.runtime.compute import upload

# Two images are near-copies if they are this much nearer to each other than images are to their tenth nearest.
# It is a ratio, since distances mean something else on each base.
_NEARER = 0.2
_NEIGHBOURS = 10
_MOST_COPIES = 16
_ROWS_AT_ONCE = 1024

Request = tuple[Tensor, Sequence[str]]  # A query or a detector, with the images to pool under it.


class PooledVectors:
    def __init__(self, pool: Pool, features: FeatureLoader) -> None:
        self.pool = pool
        self.features = features

    def even(self, images: Sequence[str]) -> Tensor:
        """Under the zero query, which attends to all patches alike: [images, pooled]. All tags share these."""
        return self._shared[1][self._numbers(images)]

    def means(self, images: Sequence[str]) -> Tensor:
        """Each image's mean patch: [images, width]."""
        return self._shared[0][self._numbers(images)]

    def under(self, requests: Sequence[Request]) -> list[Tensor]:
        """For each query [pooled] with its images, the vectors [images, pooled]. Each image is read once for all."""
        is_own = [bool(query.any()) for query, _ in requests]
        own = iter(self._in_one_pass(list(compress(requests, is_own)), lambda q, b: self.pool.pooled(q[None], b)[0]))
        return [
            next(own) if has_query else self.even(images)
            for has_query, (_, images) in zip(is_own, requests, strict=True)
        ]

    def found_by(self, requests: Sequence[Request]) -> list[Tensor]:
        """For each detector [width] with its images, their patches weighted by the softmax of its scores."""
        return self._in_one_pass(requests, lambda detectors, batch: batch.attend_plainly(detectors.to(self.pool.dtype)))

    def _numbers(self, images: Sequence[str]) -> Tensor:
        return upload(self.features.numbers(images), self.pool.device)

    @cached_property
    @torch.no_grad()
    def _shared(self) -> tuple[Tensor, Tensor]:
        means = []
        even = []
        for batch in self.features.batches(np.arange(len(self.features))):
            means.append(batch.mean()[:, 0])
            even.append(self.pool.evenly_pooled(means[-1], batch))
        return torch.cat(means), torch.cat(even)

    @torch.no_grad()
    def _in_one_pass(self, requests: Sequence[Request], pooled: Callable[[Tensor, Batch], Tensor]) -> list[Tensor]:
        """`pooled` takes some of the requests' vectors [count, size] and a batch to [images, count, size]."""
        if not requests:
            return []
        device = self.pool.device
        vectors = torch.stack([vector for vector, _ in requests])
        counts = [len(images) for _, images in requests]
        # The row of the results for each loaded image and request. What no request wants goes to a spare last row.
        spare = sum(counts)
        rows = np.full((len(self.features), len(requests)), spare)
        for number, (_, images) in enumerate(requests):
            rows[self.features.numbers(images), number] = sum(counts[:number]) + np.arange(len(images))
        results = vectors.new_empty(spare + 1, vectors.shape[1])
        order = np.lexsort((rows < spare).T)  # Images that the same requests want share a batch.
        order = order[rows[order].min(1) < spare]
        starts = range(0, len(order), self.features.at_once)
        for start, batch in zip(starts, self.features.batches(order), strict=True):
            own = rows[order[start : start + batch.count]]
            asking = np.flatnonzero(own.min(0) < spare)
            results[upload(own[:, asking], device)] = pooled(vectors[upload(asking, device)], batch)
        return list(results[:spare].split(counts))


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
