"""A pack's features on the device: all at once within the memory budget, or else streamed from the shards."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.extraction import prefetch
from jtp_dist.features.samples import Sample
from jtp_dist.features.upload import upload_sample
from jtp_dist.kernels import pool_attention_cpu
from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.kernels.ragged import ROW_MULTIPLE, Ragged
from jtp_dist.model.architecture import Sizes
from jtp_dist.model.pool import Pool
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.runtime import phases, stop
from jtp_dist.runtime.compute import enter_device, large_zeros, upload

_MOST_FOLDED = 32  # For more heads it is cheaper to compute each patch's keys and values.
_FOLDED_AT_ONCE = 8  # More would take more memory than a step does.


@dataclass(frozen=True, kw_only=True)
class FeatureLayout:
    """The shape, type and device of loaded features, and the kernels that read them."""

    sizes: Sizes
    max_seqlen: int
    device: torch.device
    dtype: torch.dtype
    backend: type[Ragged]

    @property
    def patch_bytes(self) -> int:
        return self.sizes.width * self.dtype.itemsize + self.sizes.attention_heads * 4

    @property
    def longest(self) -> int:
        """The rows that every image is padded to in a batch, so that a step's shapes are fixed."""
        return self.max_seqlen + -self.max_seqlen % ROW_MULTIPLE

    @property
    def by_image(self) -> bool:
        return pool_attention_cpu.suits(self.backend, self.device, self.longest, self.sizes.width)

    def batch(self, x: Tensor, key_scale: Tensor, spans: Tensor) -> Batch:
        """The images within the rows of `x` and `key_scale` that `spans` [2, images] gives: starts and lengths."""
        ragged = self.backend(x, spans[0], spans[1], self.longest)
        return pool_attention_cpu.BatchByImage(ragged, key_scale) if self.by_image else Batch(ragged, key_scale)


class FeatureLoader:
    """Serves batches from one buffer on the device, whose address never changes, as a CUDA graph needs.

    Images are numbered in the order of `patches`, which gives each one's number of patches by hash.
    """

    def __init__(
        self,
        read: Callable[[str], Sample],
        patches: Mapping[str, int],
        layout: FeatureLayout,
        budget: int,
        at_once: int,
    ) -> None:
        """`at_once` is the most images in one step. Two such steps are held, whatever the `budget` in bytes."""
        self._read = read
        self.layout = layout
        self.at_once = at_once
        self._images = list(patches)
        self._numbers = {image: number for number, image in enumerate(patches)}
        self._lengths = np.array(list(patches.values()), np.int64)
        needed = int(self._lengths.sum())
        self._half = max(budget // layout.patch_bytes // 2, at_once * int(self._lengths.max(initial=0)))
        self.resident = needed <= 2 * self._half
        rows = (needed if self.resident else 2 * self._half) + layout.longest
        self._x = large_zeros(rows, layout.sizes.width, layout.device, layout.dtype)
        self._key_scale = torch.zeros(rows, layout.sizes.attention_heads, device=layout.device)
        self._starts = np.zeros(len(patches), np.int64)
        if self.resident:
            self._starts = self._fill(np.arange(len(patches)), 0)

    def __contains__(self, image: str) -> bool:
        return image in self._numbers

    def __len__(self) -> int:
        return len(self._images)

    def numbers(self, images: Sequence[str]) -> np.ndarray:
        return np.array([self._numbers[image] for image in images], np.int64)

    def batch(self, spans: Tensor) -> Batch:
        return self.layout.batch(self._x, self._key_scale, spans)

    def batches(self, numbers: np.ndarray) -> Iterator[Batch]:
        """These images in order, a few at a time."""
        for spans in self.spans([numbers[at : at + self.at_once] for at in range(0, len(numbers), self.at_once)]):
            stop.check()
            yield self.batch(spans)

    @torch.no_grad()
    def logits(self, pool: Pool, heads: Tensor, images: Sequence[str]) -> Tensor:
        """Score heads [count, rows, pooled] on these images: [images, count], still on the device."""
        if not images:
            return heads.new_zeros(0, len(heads))
        batches = self.batches(self.numbers(images))
        if len(heads) > _MOST_FOLDED:
            return UnfoldedPool(pool).logits_of_each(heads, (image for batch in batches for image in batch.images()))
        groups = heads[None].float().split(_FOLDED_AT_ONCE, 1)
        return torch.cat([torch.cat([pool.logits(some, batch)[0] for some in groups], 1) for batch in batches])

    def spans(self, steps: Sequence[np.ndarray]) -> Generator[Tensor, None, None]:
        """Where each step's images lie, as [2, images] on the device. Each is valid until the next is asked for."""
        if not steps:
            return
        if self.resident:
            yield from self._upload(steps, self._starts)
            return
        windows = list(self._windows(steps))
        with ThreadPoolExecutor(1, initializer=enter_device, initargs=(self.layout.device,)) as loader:
            # One half of the buffer is filled while the other is used. On a GPU, the stream's order keeps them apart.
            def load(number: int) -> np.ndarray:
                return self._fill(np.unique(np.concatenate(windows[number])), number % 2 * self._half)

            filled = loader.submit(load, 0)
            for number, window in enumerate(windows):
                starts = filled.result()
                if number + 1 < len(windows):
                    filled = loader.submit(load, number + 1)
                yield from self._upload(window, starts)

    def _windows(self, steps: Sequence[np.ndarray]) -> Iterator[Sequence[np.ndarray]]:
        first, rows = 0, 0
        for number, step in enumerate(steps):
            more = self._lengths[step].sum()
            if rows + more > self._half:
                yield steps[first:number]
                first, rows = number, 0
            rows += more
        yield steps[first:]

    def _upload(self, steps: Sequence[np.ndarray], starts: np.ndarray) -> Sequence[Tensor]:
        numbers = np.concatenate(steps)
        spans = upload(np.stack([starts[numbers], self._lengths[numbers]]), self.layout.device)
        return spans.split([len(step) for step in steps], 1)

    @phases.timed("loading")
    def _fill(self, numbers: np.ndarray, at: int) -> np.ndarray:
        """Read these images into the buffer from row `at` on. Returns starts, by image number."""
        starts, device = np.zeros_like(self._lengths), self.layout.device
        workers = 4 if device.type == "cuda" else 0  # A CPU's cores are busy stepping.
        samples = prefetch(self._read, (self._images[number] for number in numbers), workers, 2 * workers)
        for number, sample in zip(numbers, samples, strict=True):
            stop.check()
            starts[number], end = at, at + len(sample.features)
            self._x[at:end], self._key_scale[at:end] = upload_sample(sample, device)
            at = end
        return starts
