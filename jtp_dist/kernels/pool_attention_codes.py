"""The pool's attention on a CPU, straight from 8-bit codes, one image at a time.

A patch is x = step · (code + 0.5) · spread + mean, with a step for each patch and a mean and a spread for each channel.
Both products of attention are linear in x, so those terms are applied to their small operands and results. Decoding the
features first would cost several times as much as a detector's products.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from jtp_dist.kernels.pool_attention import Batch


class CodedImage:
    """The products run in the compute type `dtype`."""

    def __init__(self, codes: Tensor, patch_scale: Tensor, channels: Tensor, dtype: torch.dtype) -> None:
        """`codes` is uint8 [patches, width], `patch_scale` [patches, 1], and `channels` [2, width]."""
        self._codes = (codes ^ 128).view(torch.int8).to(dtype)  # Exact in every type, and centred on zero.
        self._step = patch_scale[:, 0] / 128
        self._mean, self._spread = channels.float()

    def scores(self, w: Tensor) -> Tensor:
        """The patches' products with w [m, width], less the mean patch's, which no softmax sees: [m, patches]."""
        w = w * self._spread.to(w.dtype)
        return torch.addmm(w.sum(1, keepdim=True) / 2, w, self._codes.T).float().mul_(self._step)

    def offset(self, w: Tensor) -> Tensor:
        """What `scores` leaves out: float32 [m, 1]."""
        return (w * self._mean).sum(1, keepdim=True)

    def pool(self, p: Tensor, out: Tensor) -> None:
        """Write the sums of the patches with the weights p [m, patches] to `out`. Each row of p sums to 1."""
        p = p.mul_(self._step)
        sums = torch.addmm((p.sum(1, keepdim=True) / 2).to(self._codes.dtype), p.to(self._codes.dtype), self._codes)
        torch.addcmul(self._mean.to(out.dtype), sums.to(out.dtype), self._spread.to(out.dtype), out=out)

    def patches_at(self, rows: Tensor) -> Tensor:
        return torch.addcmul(self._mean, (self._codes[rows].float() + 0.5) * self._step[rows, None], self._spread)


class CodedBatch(Batch):
    """What a solve asks of a `Batch`. Nothing here has a gradient."""

    def __init__(self, images: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> None:
        """Each image is its codes, key scales, channels and patch scales."""
        self._images = images
        self._dtype = dtype
        self._width = images[0][0].shape[1]
        self.count = len(images)

    def _each(self) -> Iterator[tuple[CodedImage, Tensor]]:
        for codes, key_scale, channels, patch_scale in self._images:
            yield CodedImage(codes, patch_scale, channels, self._dtype), key_scale

    def attend(self, u: Tensor) -> Tensor:
        return self.attend_sharpened(u, torch.ones(*u.shape[:2], 1, u.shape[2]))[:, :, 0]

    def attend_sharpened(self, u: Tensor, factors: Tensor) -> Tensor:
        out = u.new_empty(*factors.shape, self._width)
        for (image, key_scale), queries, own, result in zip(self._each(), u, factors, out, strict=True):
            w = queries.flatten(0, 1)
            scores = image.scores(w).add_(image.offset(w)).unflatten(0, queries.shape[:2]).mul_(key_scale.T.float())
            image.pool((scores[:, None] * own[..., None]).flatten(0, 2).softmax(1), result.flatten(0, 2))
        return out

    def attend_plainly(self, w: Tensor) -> Tensor:
        out = torch.empty(w.shape)
        for (image, _), own, result in zip(self._each(), w, out, strict=True):
            image.pool(image.scores(own).softmax(1), result)
        return out

    def mean_and_peak(self, w: Tensor) -> Tensor:
        found = []
        for (image, _), own in zip(self._each(), w, strict=True):
            scores = image.scores(own).add_(image.offset(own))
            found.append(torch.stack([scores.mean(1), (scores.softmax(1) * scores).sum(1)], 1))
        return torch.stack(found)

    def mean(self, scaled: bool = False) -> Tensor:
        assert not scaled, "only the steps' loader has the scaled mean"
        # The codes were standardised by each channel's mean over this very image.
        return torch.stack([channels[:1] for _, _, channels, _ in self._images]).float()

    def patches_at(self, places: Tensor) -> tuple[Tensor, Tensor]:
        found = []
        for (image, key_scale), own in zip(self._each(), places, strict=True):
            rows = (own * len(key_scale)).long().clamp(max=len(key_scale) - 1)
            found.append((image.patches_at(rows), key_scale[rows].float()))
        x, key_scales = zip(*found, strict=True)
        return torch.cat(x), torch.cat(key_scales)
