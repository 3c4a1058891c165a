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

    @cached_property
    def mask(self) -> Tensor:
        """The attention mask, which is 0 on an image's patches and -inf on padding: [images, longest]."""
        return torch.where(self.rows >= (self.starts + self.lengths)[:, None], -torch.inf, 0.0)

    def gather(self, key_scale: Tensor) -> Tensor:
        """The batch's rows of `key_scale` [patches, heads], as [images, heads, longest]."""
        return key_scale.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape).mT.contiguous()

    @abstractmethod
    def scores(self, w: Tensor) -> Tensor:
        """Multiply each image's patches by w, giving [images, m, longest]. The padding holds arbitrary finite numbers.

        w is [groups, m, width], and each consecutive images / groups images share one matrix. The product is computed
        in w's dtype.
        """

    def scaled_scores(self, w: Tensor, key_scale: Tensor) -> Tensor:
        """`scores` as a softmax takes them: float32, times `key_scale` [patches, heads], and -inf in the padding.

        The m rows of w are each candidate's heads in turn.
        """
        scores = self.scores(w).unflatten(1, (-1, key_scale.shape[1]))
        return torch.addcmul(self.mask[:, None, None], scores, self.gather(key_scale)[:, None]).flatten(1, 2)

    @abstractmethod
    def pool(self, p: Tensor) -> Tensor:
        """Sum each image's patches with the weights p, giving [images, m, width].

        p is [images, m, longest], and must be zero in the padding. The product is computed in p's dtype.
        """


class TorchRagged(Ragged):
    """Gathers the batch once, and uses batched products. pool_attention_cpu.py avoids the gather for large images."""

    @cached_property
    def _gathered(self) -> Tensor:
        return self.x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def scores(self, w: Tensor) -> Tensor:
        grouped = self._gathered.to(w.dtype).view(len(w), -1, w.shape[2])
        return torch.bmm(w, grouped.mT).unflatten(2, (-1, self.longest)).transpose(1, 2).flatten(0, 1).contiguous()

    def pool(self, p: Tensor) -> Tensor:
        return torch.bmm(p, self._gathered.to(p.dtype))
