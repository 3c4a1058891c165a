"""Solves run in batches of tags: as many as fit the memory on a GPU, and one for each thread on a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jtp_dist.features.passes import in_parallel
from jtp_dist.runtime import stop
from jtp_dist.runtime.compute import upload
from jtp_dist.training.solve import solve_bytes

T = TypeVar("T")
R = TypeVar("R")

_MOST_PADDING = 1.25  # A batch's largest solve over its smallest.


@dataclass(frozen=True)
class SolveBatches:
    device: torch.device
    budget: int  # Bytes for the solves that run at once. One solve runs whatever it takes.

    def map(self, work: Callable[[list[T]], list[R]], items: Sequence[T], sizes: Sequence[int], width: int) -> list[R]:
        """The results of `work`, in the order of `items`. Each item is a solve on `sizes` vectors of this `width`."""
        batches: list[list[int]] = []
        for number in sorted(range(len(items)), key=lambda number: -sizes[number]):
            largest = sizes[batches[-1][0]] if batches else 0
            fits = batches and (len(batches[-1]) + 1) * solve_bytes(largest, width) <= self.budget
            if fits and self.device.type == "cuda" and largest <= _MOST_PADDING * sizes[number]:
                batches[-1].append(number)
            else:
                batches.append([number])
        at_once = max(1, self.budget // solve_bytes(max(sizes, default=1), width))

        def solve(batch: list[int]) -> list[R]:
            stop.check()
            return work([items[number] for number in batch])

        results: dict[int, R] = {}
        for batch, found in zip(batches, list(in_parallel(solve, batches, self.device, at_once)), strict=True):
            results.update(zip(batch, found, strict=True))
        return [results[number] for number in range(len(items))]


def stacked(tensors: Sequence[Tensor], padding: int = 0) -> Tensor:
    """Tensors of unequal lengths as one batch."""
    return pad_sequence(list(tensors), batch_first=True, padding_value=padding)


def stacked_on(device: torch.device, arrays: Sequence[np.ndarray]) -> Tensor:
    """Labels or weights as one float32 batch on the device, padded with zeros."""
    return upload(stacked([torch.from_numpy(array.astype(np.float32)) for array in arrays]).numpy(), device)
