"""The pool's attention on a CPU, straight from 8-bit codes.

A patch is x = step · (code + 0.5) · spread + mean, with a step for each patch and a mean and a spread for each channel.
Both products of attention are linear in x, so those terms are applied to their small operands and results. Decoding the
features first would cost several times as much as a detector's products.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.kernels.products import multiplies_8_bits

_ROWS_AT_ONCE = 128  # Of scores, which then stay in the processor's cache.


class Codes(NamedTuple):
    """One image, as a sample of 8 bits holds it."""

    features: Tensor
    key_scale: Tensor
    channels: Tensor
    patch_scale: Tensor


class _Products:
    """The two products for some images. All but the products themselves is one operator for all the images.

    They run in the compute type `dtype`, or in place of bf16 in int8, where that is native. Rounding the queries and
    the weights to 8 bits adds about as much noise as the features' own rounding does.
    """

    def __init__(self, images: Sequence[Codes], dtype: torch.dtype) -> None:
        self._dtype = torch.int8 if dtype == torch.bfloat16 and multiplies_8_bits() else dtype
        self._images = images
        self._centred: dict[int, Tensor] = {}
        self._lengths = [len(image.features) for image in images]
        self._step = pad_sequence([image.patch_scale for image in images], batch_first=True).mT / 128
        self._mean, self._spread = torch.stack([image.channels for image in images]).float().split(1, 1)

    def scores(self, w: Tensor) -> Tensor:
        """The patches' products with w [images, m, width]: float32 [images, m, longest], and -inf in the padding."""
        w = w.float()
        scores = self._product(w * self._spread, transposed=True)
        torch.addcmul(w @ self._mean.mT, scores, self._step, out=scores)
        return scores if len(set(self._lengths)) == 1 else scores.masked_fill_(self._step == 0, -torch.inf)

    def pool(self, p: Tensor) -> Tensor:
        """The sums of the patches with the weights p [images, m, longest], whose rows sum to 1. It overwrites p."""
        sums = self._product(p.mul_(self._step), transposed=False)
        return torch.addcmul(self._mean, sums, self._spread, out=sums)

    def _product(self, left: Tensor, transposed: bool) -> Tensor:
        """left · (codes + 0.5), or with the codes transposed. It overwrites `left`."""
        halves = left.sum(2, keepdim=True).div_(2)
        unit = left.new_ones(())
        if self._dtype == torch.int8:
            unit = left.abs().amax(2, keepdim=True).clamp_(min=1e-30).div_(127)
            left = left.div_(unit).round_()
        multiply = torch._int_mm if self._dtype == torch.int8 else torch.mm
        longest = self._step.shape[2]
        products = []
        for number, (own, length) in enumerate(zip(left.to(self._dtype), self._lengths, strict=True)):
            codes = self._codes(number)
            if transposed:
                product = multiply(own, codes.T)
                products.append(product if length == longest else F.pad(product, (0, longest - length)))
            else:
                products.append(multiply(own if length == longest else own[:, :length].contiguous(), codes))
        found = (torch.stack(products) if len(products) > 1 else products[0][None]).float()
        return torch.addcmul(halves, found, unit, out=found)

    def _codes(self, number: int) -> Tensor:
        """Centred on zero, they are exact in every type."""
        if number not in self._centred:
            centred = (self._images[number].features.numpy() ^ 128).view(np.int8)
            self._centred[number] = torch.from_numpy(centred).to(self._dtype)
        return self._centred[number]


class CodedBatch(Batch):
    """What the detector, the screen and the solves ask of a `Batch`. Nothing here has a gradient."""

    def __init__(self, images: Sequence[Codes], dtype: torch.dtype) -> None:
        self._images = images
        self._dtype = dtype
        self.count = len(images)

    def attend(self, u: Tensor) -> Tensor:
        return self.attend_sharpened(u, torch.ones(*u.shape[:2], 1, u.shape[2]))[:, :, 0]

    def attend_sharpened(self, u: Tensor, factors: Tensor) -> Tensor:
        out = u.new_empty(*factors.shape, u.shape[3])
        step = max(1, _ROWS_AT_ONCE // u.shape[2])
        for image, *own in zip(self._images, u, factors, out, strict=True):
            products = _Products([image], self._dtype)
            key_scale = image.key_scale.T.contiguous().float()
            for queries, multiples, result in zip(*(tensor.split(step) for tensor in own), strict=True):
                scores = products.scores(queries.flatten(0, 1)[None]).view(len(queries), 1, *key_scale.shape)
                weights = (scores.mul_(key_scale) * multiples[..., None]).softmax(3)
                result.copy_(products.pool(weights.flatten(0, 2)[None]).view_as(result))
        return out

    def attend_plainly(self, w: Tensor) -> Tensor:
        products = _Products(self._images, self._dtype)
        return products.pool(products.scores(w).softmax(2))

    def peak(self, w: Tensor) -> Tensor:
        found = []
        step = max(1, _ROWS_AT_ONCE // w.shape[1])
        for at in range(0, self.count, step):
            scores = _Products(self._images[at : at + step], self._dtype).scores(w[at : at + step])
            found.append(scores.softmax(2).mul_(scores.nan_to_num_(neginf=0)).sum(2))
        return torch.cat(found)

    def mean(self, scaled: bool = False) -> Tensor:
        assert not scaled, "the scaled mean needs decoded features"
        # The codes were standardised by each channel's mean over this very image.
        return torch.stack([image.channels for image in self._images])[:, :1].float()

    def patches_at(self, places: Tensor) -> tuple[Tensor, Tensor]:
        x = []
        key_scales = []
        for (codes, key_scale, channels, patch_scale), own in zip(self._images, places, strict=True):
            rows = (own * len(codes)).long().clamp(max=len(codes) - 1)
            mean, spread = channels.float()
            x.append((codes[rows] - 127.5) * (patch_scale[rows] / 128) * spread + mean)
            key_scales.append(key_scale[rows].float())
        return torch.cat(x), torch.cat(key_scales)
