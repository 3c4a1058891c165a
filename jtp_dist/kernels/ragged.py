"""The interface of the two ragged operations, and their PyTorch backend.

Features lie end to end in one buffer, x [patches, width]. A batch is each image's start and length in it.
Each operation is the other's gradient, and x needs none.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

# `longest` is a multiple of this, and the buffer has that many finite rows past the start of its last image.
ROW_MULTIPLE = 32


class Ragged(ABC):
    def __init__(self, x: Tensor, starts: Tensor, lengths: Tensor, longest: int) -> None:
        self.x, self.starts, self.lengths, self.longest = x, starts, lengths, longest

    @cached_property
    def rows(self) -> Tensor:
        """Each image's rows of x, and those that follow it: [images, longest]."""
        return self.starts[:, None] + torch.arange(self.longest, device=self.x.device)

    @abstractmethod
    def scores(self, w: Tensor) -> Tensor:
        """Each image's patches times a matrix: [images, longest, m], and some finite number past an image's length.

        w is [groups, m, width], and each run of images / groups images shares one matrix. Its type is the compute type.
        """

    @abstractmethod
    def pool(self, p: Tensor) -> Tensor:
        """Weighted sums of each image's patches: [images, m, width].

        p is [images, longest, m], and zero past an image's length. Its type is the compute type.
        """


class TorchRagged(Ragged):
    """One gather of the batch, then batched products. by_image.py does without the gather where that pays."""

    @cached_property
    def _gathered(self) -> Tensor:
        return self.x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def scores(self, w: Tensor) -> Tensor:
        grouped = self._gathered.to(w.dtype).view(len(w), -1, w.shape[2])
        return torch.bmm(grouped, w.mT).view(len(self.starts), self.longest, -1)

    def pool(self, p: Tensor) -> Tensor:
        return torch.bmm(p.mT, self._gathered.to(p.dtype))
