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
    """Large images on a CPU are multiplied where they lie. Otherwise one gather and batched products cost less."""

    _IN_PLACE_FROM = 200_000  # Numbers in the longest image.

    @cached_property
    def _in_place(self) -> bool:
        return self.x.device.type == "cpu" and self.longest * self.x.shape[1] >= self._IN_PLACE_FROM

    @cached_property
    def _images(self) -> list[Tensor]:
        # oneDNN compiles a kernel for each shape, so lengths are rounded up into the rows that follow.
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [self.x[start : start + length + -length % ROW_MULTIPLE] for start, length in spans]

    @cached_property
    def _gathered(self) -> Tensor:
        return self.x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def scores(self, w: Tensor) -> Tensor:
        count = len(self.starts)
        if not self._in_place:
            grouped = self._gathered.to(w.dtype).view(len(w), -1, w.shape[2])
            return torch.bmm(grouped, w.mT).view(count, self.longest, -1)
        out, columns = w.new_zeros(count, self.longest, w.shape[1]), w.mT.contiguous()
        for number, image in enumerate(self._images):
            torch.mm(image.to(w.dtype), columns[number * len(w) // count], out=out[number, : len(image)])
        return out

    def pool(self, p: Tensor) -> Tensor:
        if not self._in_place:
            return torch.bmm(p.mT, self._gathered.to(p.dtype))
        out = p.new_empty(len(p), p.shape[2], self.x.shape[1])
        for number, image in enumerate(self._images):
            torch.mm(p[number, : len(image)].T, image.to(p.dtype), out=out[number])
        return out
