"""A query that finds a small thing in a scene, without a step. docs/quality.md explains it.

A detector is one linear score for a patch. It is fitted on the images' mean patches, and then again on the patches that
it scores highest. Each attention head's query is the regression of that score on the head's keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jtp_dist.model.pool import Pool
from jtp_dist.runtime.compute import upload
from jtp_dist.training.pooled import PooledVectors
from jtp_dist.training.solve import logistic_direction
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import LabelledImages

_REFITS = 3
_PENALTY_ON_MEANS = 2.0
_PENALTY = 4.0
_SHRINKAGE = 4.0
_MOST_OF_A_CLASS = 2000  # Images that the detector learns from. The solve that follows sees all.
_SAMPLED_IMAGES = 256
_SAMPLED_PATCHES = 4096
_RIDGE = 0.01  # Of a key's mean variance.
_LONGEST = 4.0  # A query's root mean square. A longer one would magnify the rounding of the clients' bf16 keys.


@dataclass(frozen=True)
class _Patches:
    """A sample of ordinary patches, which gives scores their scale."""

    x: Tensor  # float32 [patches, width]
    key_scale: Tensor  # [patches, heads]

    def standardised(self, detector: Tensor) -> Tensor:
        return detector / (self.x @ detector).std().clamp(min=1e-12)


@torch.no_grad()
def detector_queries(tasks: Sequence[TagTask], vectors: PooledVectors) -> list[Tensor]:
    """Each tag's query [heads, head size], whose scores have a standard deviation of 1 over ordinary patches.

    One pass over the features serves all the tags' refits.
    """
    taught = [_taught_images(task) for task in tasks]
    labels = [upload(own.labels.astype(np.float32), vectors.pool.device) for own in taught]
    samples = [_ordinary_patches(task, vectors) for task in tasks]
    fits = [
        [sample.standardised(logistic_direction(vectors.means(own.images), targets, _PENALTY_ON_MEANS, _SHRINKAGE))]
        for own, targets, sample in zip(taught, labels, samples, strict=True)
    ]
    for _ in range(_REFITS):
        # The sum of all fits so far directs the attention. The last alone would swing between an object's parts.
        detectors = [sample.standardised(torch.stack(own).sum(0)) for own, sample in zip(fits, samples, strict=True)]
        found = vectors.found_by([(detector, own.images) for detector, own in zip(detectors, taught, strict=True)])
        for own, x, targets, sample in zip(fits, found, labels, samples, strict=True):
            own.append(sample.standardised(logistic_direction(x, targets, _PENALTY, _SHRINKAGE)))
    return [
        _query_like(torch.stack(own[1:]).sum(0), sample, vectors.pool)
        for own, sample in zip(fits, samples, strict=True)
    ]


def sharpened(query: Tensor, sharpness: float) -> Tensor:
    """One of `detector_queries` with scores of this standard deviation: [pooled]."""
    length = query.square().mean(1, keepdim=True).sqrt()
    return (query / (length / _LONGEST).clamp(min=1 / sharpness)).flatten()


def _taught_images(task: TagTask) -> LabelledImages:
    """The first training images of each class, and those that somebody chose for the tag."""
    labels = task.train.labels.astype(bool)
    places = np.where(labels, labels.cumsum(), (~labels).cumsum())
    return task.train.where((places <= _MOST_OF_A_CLASS) | ~task.fair[: len(labels)])


def _ordinary_patches(task: TagTask, vectors: PooledVectors) -> _Patches:
    features = vectors.features
    images = task.train.where(task.train.labels == 0).images[:_SAMPLED_IMAGES]
    places = task.generator(6).random((len(images), _SAMPLED_PATCHES // len(images)), np.float32)
    by_batch = upload(places, vectors.pool.device).split(features.at_once)
    drawn = [
        batch.patches_at(own) for batch, own in zip(features.batches(features.numbers(images)), by_batch, strict=True)
    ]
    return _Patches(*(torch.cat(parts) for parts in zip(*drawn, strict=True)))


def _query_like(detector: Tensor, sample: _Patches, pool: Pool) -> Tensor:
    """The query whose attention scores follow the detector's most closely, in each attention head."""
    size = pool.base.sizes.head_size
    keys = (sample.x.to(pool.dtype) @ pool.keys.flatten(0, 1).T).float().unflatten(1, (-1, size))
    keys *= sample.key_scale[..., None] * size**-0.5
    keys = (keys - keys.mean(0)).transpose(0, 1)  # [heads, patches, size]
    scores = sample.x @ detector
    gram = keys.mT @ keys
    diagonal = gram.diagonal(0, 1, 2)
    diagonal += _RIDGE * diagonal.mean(1, keepdim=True) + 1e-12
    query = torch.linalg.solve_ex(gram, keys.mT @ (scores - scores.mean())[:, None]).result
    return (query / (keys @ query).std(1, keepdim=True).clamp(min=1e-12))[..., 0]
