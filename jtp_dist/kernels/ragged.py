"""The two matrix products that attention needs over images of unequal length, and their PyTorch backend.

All images' features are concatenated in one buffer, x [patches, width]. A batch is each image's start and length in
that buffer. Each product computes the other's gradient, and x itself needs no gradient.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

# `longest` is a multiple of this. The buffer has `longest` finite rows from the start of its last image.
ROW_MULTIPLE = 32


class Ragged(ABC):
    """A batch of images within the buffer x. `longest` is the length that the results are padded to."""

    def __init__(self, x: Tensor, starts: Tensor, lengths: Tensor, longest: int) -> None:
        self.x = x
        self.starts = starts
        self.lengths = lengths
        self.longest = longest

    @cached_property
    def rows(self) -> Tensor:
        """The row numbers of each image in x, padded with the rows that follow: [images, longest]."""
        return self.starts[:, None] + torch.arange(self.longest, device=self.x.device)

    @abstractmethod
    def scores(self, w: Tensor) -> Tensor:
        """Multiply each image's patches by w, giving [images, longest, m]. The padding holds arbitrary finite numbers.

        w is [groups, m, width], and each consecutive images / groups images share one matrix. The product is computed
        in w's dtype.
        """

    @abstractmethod
    def pool(self, p: Tensor) -> Tensor:
        """Sum each image's patches with the weights p, giving [images, m, width].

        p is [images, longest, m], and must be zero in the padding. The product is computed in p's dtype.
        """


class TorchRagged(Ragged):
    """Gathers the batch once, and uses batched products. pool_attention_cpu.py avoids the gather for large images."""

    @cached_property
    def _gathered(self) -> Tensor:
        return self.x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def scores(self, w: Tensor) -> Tensor:
        grouped = self._gathered.to(w.dtype).view(len(w), -1, w.shape[2])
        return torch.bmm(grouped, w.mT).view(len(self.starts), self.longest, -1)

    def pool(self, p: Tensor) -> Tensor:
        return torch.bmm(p.mT, self._gathered.to(p.dtype))
