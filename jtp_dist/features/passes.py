"""Passes over cached images for many tags at once. A pass reads each image once, for all the tags that ask for it."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.features.extraction import prefetch
from jtp_dist.features.loader import FeatureLayout
from jtp_dist.features.samples import Sample
from jtp_dist.features.upload import decode_samples, upload_samples
from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.kernels.pool_attention_codes import CodedBatch, Codes
from jtp_dist.runtime import stop
from jtp_dist.runtime.compute import upload

T = TypeVar("T")
R = TypeVar("R")

# A batch's most images, and its most pairs of an image and a request. A GPU's operators must outlast their launches.
_BATCH_LIMITS = {"cpu": (16, 96), "cuda": (32, 512)}
_READERS = 4  # Threads that read ahead of a GPU.


@dataclass(frozen=True)
class Asked:
    """A batch of a pass, in which equally many requests ask for each image."""

    batch: Batch
    images: Sequence[str]
    requests: Tensor  # Their numbers: [images, count].


def in_parallel(
    work: Callable[[T], R], items: Iterable[T], device: torch.device, most: int | None = None
) -> Generator[R, None, None]:
    """`map`, with an item for each of torch's threads on a CPU, and at `most` so many.

    Small operators gain little from being split among threads, and a split changes the order of their sums.
    """

    def alone(item: T) -> R:
        torch.set_num_threads(1)
        return work(item)

    threads = torch.get_num_threads()
    if device.type != "cpu" or threads == 1:
        yield from map(work, items)
        return
    torch.set_num_threads(1)  # Or what the caller does with each result would wake more threads than there are cores.
    try:
        yield from prefetch(alone, items, min(threads, most or threads), 2 * threads)
    finally:
        torch.set_num_threads(threads)  # It also sets the number that later threads begin with.


class Passes:
    """Samples that had to be uploaded or narrowed are held for the next pass, as codes, within `budget` bytes.

    A CPU reads the others from the page cache, which costs no more than holding them would.
    """

    def __init__(self, read: Callable[[str], Sample], layout: FeatureLayout, budget: int) -> None:
        self._read = read
        self._layout = layout
        self._budget = budget
        self._room = budget
        self._held: dict[str, Sample] = {}
        self.device = layout.device
        self.dtype = layout.dtype

    def run(
        self,
        requests: Sequence[Sequence[str]],
        work: Callable[[Asked], Tensor],
        *,
        light: bool = False,
        decoded: bool = False,
    ) -> list[Tensor]:
        """Each request's results [images, ...]. `work` takes a batch to its results [images, count, ...].

        `light` says that a pair of an image and a request takes little memory. `decoded` asks for the very features
        that a client would see, rounded to bf16, where a CPU would otherwise work on the codes.
        """
        counts = [len(images) for images in requests]
        owners = np.repeat(np.arange(len(requests)), counts)
        batches = list(self._batches([image for images in requests for image in images], light))

        def load(batch: tuple[list[str], np.ndarray]) -> tuple[list[str], np.ndarray, list[Sample]]:
            return *batch, self._samples(batch[0])

        def compute(images: list[str], rows: np.ndarray, samples: list[Sample]) -> Tensor:
            return work(Asked(self._batch(samples, decoded), images, upload(owners[rows], self.device)))

        if self.device.type == "cuda":
            found = (compute(*loaded) for loaded in prefetch(load, batches, _READERS, _READERS, self.device))
        else:
            found = in_parallel(lambda batch: compute(*load(batch)), batches, self.device)
        results = None
        with closing(found):
            for (_, rows), own in zip(batches, found, strict=True):
                stop.check()
                results = own.new_empty(len(owners), *own.shape[2:]) if results is None else results
                results[upload(rows, self.device)] = own
        return list((torch.zeros(0, device=self.device) if results is None else results).split(counts))

    def release(self) -> None:
        """Let go of the held samples."""
        self._held = {}
        self._room = self._budget

    def _batches(self, asked: Sequence[str], light: bool) -> Iterator[tuple[list[str], np.ndarray]]:
        """Images that are asked for equally often, with their rows of `asked` [images, count]."""
        rows: dict[str, list[int]] = {}
        for row, image in enumerate(asked):
            rows.setdefault(image, []).append(row)
        by_count: dict[int, list[str]] = {}
        for image, own in rows.items():
            by_count.setdefault(len(own), []).append(image)
        most_images, most_pairs = _BATCH_LIMITS[self.device.type]
        for count, images in sorted(by_count.items(), reverse=True):
            size = most_images if light else min(most_images, max(1, most_pairs // count))
            for some in (images[at : at + size] for at in range(0, len(images), size)):
                yield some, np.array([rows[image] for image in some])

    def _samples(self, images: Sequence[str]) -> list[Sample]:
        stored = {image: self._read(image) for image in images if image not in self._held}
        new = dict(zip(stored, upload_samples(list(stored.values()), self.device), strict=True)) if stored else {}
        if self.device.type == "cuda" or any(sample.stored_bits > sample.bits for sample in stored.values()):
            size = sum(array.nbytes for sample in new.values() for array in sample.arrays.values())
            if size <= self._room:
                self._room -= size
                self._held |= new
        return [new.get(image) or self._held[image] for image in images]

    def _batch(self, samples: Sequence[Sample], decoded: bool) -> Batch:
        layout = self._layout
        if layout.by_image and not decoded and samples[0].stored_bits == 8:
            return CodedBatch([Codes(**sample.arrays) for sample in samples], layout.dtype)
        x, key_scale = (F.pad(rows, (0, 0, 0, layout.longest)) for rows in decode_samples(samples))
        lengths = np.array([len(sample.features) for sample in samples])
        spans = upload(np.stack([lengths.cumsum() - lengths, lengths]), self.device)
        return layout.batch(x.to(layout.dtype), key_scale, spans)
