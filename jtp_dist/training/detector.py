"""A query that finds a small thing in a scene, without a step. docs/quality.md explains it.

A detector is one linear score for a patch. It is fitted on the images' mean patches, and then again on the patches that
it scores highest. Each attention head's query is the regression of that score on the head's keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.loader import FeatureLayout
from jtp_dist.features.passes import Asked, Passes
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import phases
from jtp_dist.runtime.compute import upload
from jtp_dist.training.batches import SolveBatches, stacked, stacked_on
from jtp_dist.training.solve import logistic_direction
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import LabelledImages

_REFITS = 3
_PENALTY_ON_MEANS = 2.0
_PENALTY = 4.0
_SHRINKAGE = 4.0
_NEGATIVES = 800
_MOST_STOOD_FOR = 3  # By each of them.
_MOST_POSITIVES = 2000
_SAMPLED_IMAGES = 256
_SAMPLED_PATCHES = 8  # Of each.
_RIDGE = 0.01  # Of a key's mean variance.
_LONGEST = 4.0  # A query's root mean square. A longer one would magnify the rounding of the clients' bf16 keys.


@dataclass(frozen=True)
class Detector:
    """Each score has a standard deviation of 1 over ordinary patches."""

    scores: Tensor  # [2, width]: the first fit, which suits an image's mean patch, and the sum of the refits.
    query: Tensor  # [heads, head size]


@dataclass
class _Fits:
    """One tag's detector while it is fitted."""

    images: LabelledImages
    patches: Tensor  # Ordinary ones, which give scores their scale: [patches, width].
    key_scale: Tensor  # Theirs: [patches, heads].
    directions: list[Tensor] = field(default_factory=list)

    def standardised(self, direction: Tensor) -> Tensor:
        return direction / (self.patches.float() @ direction).std().clamp(min=1e-12)


@phases.timed("detector")
def detect(tasks: Sequence[TagTask], pool: Pool, passes: Passes, batches: SolveBatches) -> list[Detector]:
    """Each refit is one pass over the tags' positives, and over a few hundred negatives that they mostly share."""
    if not tasks:
        return []
    width = pool.base.sizes.width
    tags = [
        _Fits(detector_images(task), *sample)
        for task, sample in zip(tasks, _ordinary_patches(tasks, passes, width), strict=True)
    ]
    requests = [tag.images.images for tag in tags]
    sizes = [len(images) for images in requests]

    def refit(vectors: Sequence[Tensor], penalty: float) -> Tensor:
        """Add a fit on these vectors to each tag's. Returns the tags' detectors, [tags, width]."""
        found = batches.map(lambda some: _fit(some, penalty), list(zip(tags, vectors, strict=True)), sizes, width)
        return torch.stack(found).to(pool.dtype)

    def means(asked: Asked) -> Tensor:
        return asked.batch.mean().expand(-1, asked.requests.shape[1], -1)

    def found_by_detectors(asked: Asked) -> Tensor:
        return asked.batch.attend_plainly(detectors[asked.requests])

    detectors = refit(passes.run(requests, means, light=True), _PENALTY_ON_MEANS)
    for _ in range(_REFITS):
        detectors = refit(passes.run(requests, found_by_detectors, light=True), _PENALTY)
    return batches.map(lambda some: [_finished(tag, pool) for tag in some], tags, sizes, width)


def detector_images(task: TagTask) -> LabelledImages:
    """The first training images of each class, and those that somebody chose for the tag."""
    labels = task.train.labels.astype(bool)
    first = np.where(labels, labels.cumsum() <= _MOST_POSITIVES, (~labels).cumsum() <= _NEGATIVES)
    fair = task.fair[: len(labels)]
    stood_for = np.clip(np.count_nonzero(~labels & fair) // _NEGATIVES, 1, _MOST_STOOD_FOR)
    return replace(task.train, weights=np.where(~labels & fair, stood_for, 1)).where(first | ~fair)


def detector_bytes(task: TagTask, layout: FeatureLayout) -> int:
    """The memory that a tag holds while its detector is fitted."""
    patches = _SAMPLED_IMAGES * _SAMPLED_PATCHES * layout.dtype.itemsize
    return (4 * len(detector_images(task).images) + patches) * layout.sizes.width


def sharpening(query: Tensor, sharpness: float) -> Tensor:
    """What each attention head of a detector's query is multiplied by, for scores of this standard deviation."""
    return 1 / (query.square().mean(1).sqrt() / _LONGEST).clamp(min=1 / sharpness)


def _ordinary_patches(tasks: Sequence[TagTask], passes: Passes, width: int) -> list[tuple[Tensor, Tensor]]:
    """A few patches of each of a tag's first negatives, with their key scales. An image's hash chooses them."""

    def sample(asked: Asked) -> Tensor:
        places = [np.random.default_rng(int(image, 16)).random(_SAMPLED_PATCHES, np.float32) for image in asked.images]
        rows = torch.cat(asked.batch.patches_at(upload(np.stack(places), passes.device)), 1).to(passes.dtype)
        return rows.unflatten(0, (-1, 1, _SAMPLED_PATCHES)).expand(-1, asked.requests.shape[1], -1, -1)

    requests = [task.train.where(task.train.labels == 0).images[:_SAMPLED_IMAGES] for task in tasks]
    samples = [rows.flatten(0, 1) for rows in passes.run(requests, sample, light=True)]
    return [(rows[:, :width], rows[:, width:]) for rows in samples]


def _fit(batch: list[tuple[_Fits, Tensor]], penalty: float) -> list[Tensor]:
    tags = [tag for tag, _ in batch]
    x = stacked([vectors for _, vectors in batch])
    labels = stacked_on(x.device, [tag.images.labels for tag in tags])
    weights = stacked_on(x.device, [tag.images.weights for tag in tags])
    for tag, direction in zip(tags, logistic_direction(x, labels, weights, penalty, _SHRINKAGE), strict=True):
        tag.directions.append(tag.standardised(direction))
    # The sum of all fits so far directs the attention. The last alone would swing between an object's parts.
    return [tag.standardised(torch.stack(tag.directions).sum(0)) for tag in tags]


def _finished(tag: _Fits, pool: Pool) -> Detector:
    """The query is the one whose attention scores follow the detector's most closely, in each attention head."""
    detector = tag.standardised(torch.stack(tag.directions[1:]).sum(0))
    size = pool.base.sizes.head_size
    keys = (tag.patches @ pool.keys.flatten(0, 1).T).float().unflatten(1, (-1, size))
    keys *= tag.key_scale[..., None].float() * size**-0.5
    keys = keys.sub_(keys.mean(0)).transpose(0, 1)  # [heads, patches, size]
    scores = tag.patches.float() @ detector
    gram = keys.mT @ keys
    diagonal = gram.diagonal(0, 1, 2)
    diagonal += _RIDGE * diagonal.mean(1, keepdim=True) + 1e-12
    query = torch.linalg.solve_ex(gram, keys.mT @ (scores - scores.mean())[:, None]).result
    query /= (keys @ query).std(1, keepdim=True).clamp(min=1e-12)
    return Detector(torch.stack([tag.directions[0], detector]), query[..., 0])
