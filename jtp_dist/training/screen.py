"""Draw the negatives that a tag is solved on: all the hard ones, and a weighed sample of the others.

Nearly all of a library sample is so easy for a tag that it changes nothing. docs/quality.md explains the draw.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.passes import Asked, Passes
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.split import mix
from jtp_dist.runtime import phases
from jtp_dist.storage import arrays
from jtp_dist.training.task import TagTask, draw_size
from jtp_dist.workspace.checkpoints import LabelledImages

SEARCH = "search.safetensors"
_FORMAT = 1
_FEWEST_VALIDATING = 50


@dataclass(frozen=True)
class Draw:
    """The images that a tag is solved and calibrated on. Each stands for itself, and for some that were not drawn."""

    task: TagTask
    representatives: np.ndarray  # For each of `task.train_and_validation`, the number of the one that stands for it.

    @classmethod
    def of_all(cls, task: TagTask) -> "Draw":
        return cls(task, np.arange(len(task.fair)))

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.bincount(self.representatives, minlength=len(self.representatives)).astype(np.int32)

    @cached_property
    def images(self) -> LabelledImages:
        """The drawn training images, and then the drawn validation images, with their weights."""
        return replace(self.task.train_and_validation, weights=self._weights).drawn

    @cached_property
    def trained(self) -> int:
        return int(np.count_nonzero(self._weights[: len(self.task.train.images)]))

    @cached_property
    def trains(self) -> np.ndarray:
        return np.arange(len(self.images.images)) < self.trained

    @cached_property
    def fair(self) -> np.ndarray:
        return self.task.fair[self._weights > 0]

    @cached_property
    def validation(self) -> LabelledImages:
        return self.images.where(~self.trains)

    def spread(self, logits: np.ndarray) -> LabelledImages:
        """All training and validation images, each with the logit of the drawn image that stands for it."""
        among_drawn = np.cumsum(self._weights > 0) - 1
        return replace(
            self.task.train_and_validation, logits=logits[among_drawn[self.representatives]], weights=self._weights
        )


@dataclass(frozen=True)
class Search:
    """What the detector and the screen have found for a tag."""

    draw: Draw
    detector_query: Tensor | None  # [heads, head size]

    def save(self) -> None:
        task = self.draw.task
        stored = {"images": np.frombuffer(task.digest.encode(), np.uint8), "representatives": self.draw.representatives}
        if self.detector_query is not None:
            stored["query"] = self.detector_query.cpu().numpy()
        with phases.timed("saving"):
            arrays.write(task.folder / SEARCH, _FORMAT, stored)

    @classmethod
    def saved(cls, task: TagTask, device: torch.device) -> "Search | None":
        stored = arrays.read_if_intact(task.folder / SEARCH, _FORMAT)
        if stored is None or stored["images"].tobytes() != task.digest.encode():
            return None
        query = torch.tensor(stored["query"], device=device) if "query" in stored else None
        return cls(Draw(task, stored["representatives"]), query)


def needs_screen(task: TagTask) -> bool:
    return task.solves and int(np.count_nonzero(task.screened)) > draw_size(task.train_and_validation.counts.positive)


@phases.timed("screening")
def screen(tasks: Sequence[TagTask], detectors: Sequence[Tensor], passes: Passes) -> list[Draw]:
    """Rank all the tags' negatives in one pass. A tag's `detectors` score an image's mean patch, and its peak."""
    if not tasks:
        return []
    on_means, on_patches = torch.stack(list(detectors)).unbind(1)
    on_patches = on_patches.to(passes.dtype)

    def scores(asked: Asked) -> Tensor:
        of_means = (on_means[asked.requests] * asked.batch.mean()).sum(2)
        return torch.stack([of_means, asked.batch.peak(on_patches[asked.requests])], 2)

    screened = [task.screened & needs_screen(task) for task in tasks]
    requests = [task.train_and_validation.where(own).images for task, own in zip(tasks, screened, strict=True)]
    found = passes.run(requests, scores, light=True)
    return [
        _draw(task, np.flatnonzero(own), two.cpu().numpy()) if own.any() else Draw.of_all(task)
        for task, own, two in zip(tasks, screened, found, strict=True)
    ]


def _draw(task: TagTask, screened: np.ndarray, scores: np.ndarray) -> Draw:
    images = task.train_and_validation
    hardness = ((scores - scores.mean(0)) / scores.std(0).clip(1e-12)).sum(1)
    ranked = screened[np.argsort(-hardness, kind="stable")]
    # An image's lot comes from its hash, so all tags draw the same easy images, and share their reading.
    halves = raw_hashes(images.images).view("<u8")
    lots = mix(halves[:, 0] ^ halves[:, 1], task.tag.seed)
    size = draw_size(images.counts.positive)
    trains = ranked < len(task.train.images)
    representatives = np.arange(len(images.images))
    for own, fewest in ((ranked[trains], 1), (ranked[~trains], max(_FEWEST_VALIDATING, task.tag.validation_samples))):
        representatives[own] = own[draw_by_rank(lots[own], max(fewest, round(size * len(own) / len(ranked))))]
    return Draw(task, representatives)


def draw_by_rank(lots: np.ndarray, size: int) -> np.ndarray:
    """Draw at least `size` of these ranked images, or all. Returns the rank of the drawn image that stands for each.

    The ranks are cut into bands, each twice as long as the last, and each band gives the same number of images: those
    with the lowest lots. So an image's chance falls as 1 / rank, and a small change of ranks hardly changes the draw.
    """
    if len(lots) <= size:
        return np.arange(len(lots))
    first = bisect_left(range(size), size, lo=1, key=lambda first: sum(count for _, count in _bands(len(lots), first)))
    representatives = np.arange(len(lots))
    for band, count in _bands(len(lots), first):
        by_lot = band.start + np.argsort(lots[band], kind="stable")
        drawn = np.sort(by_lot[:count])
        others = np.sort(by_lot[count:])
        representatives[others] = drawn[np.arange(len(others)) * count // max(len(others), 1)]
    return representatives


def _bands(total: int, first: int) -> Iterator[tuple[range, int]]:
    """Each band's ranks, and how many images it gives. The first gives all that it has."""
    start = 0
    weight = 1
    while start < total:
        band = range(start, min(start + first * weight, total))
        yield band, math.ceil(len(band) / weight)
        start = band.stop
        weight *= 2
