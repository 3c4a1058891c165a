"""Show where on an image a head looks."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from jtp_dist.features.samples import Sample
from jtp_dist.features.upload import upload_sample
from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.model.pool import Pool

_DARKEST = 0.35  # The share of its brightness that the rest of the image keeps.


class _BiasedImage(Batch):
    """One image, each of whose patches has a bias on its attention scores."""

    def __init__(self, x: Tensor, key_scale: Tensor) -> None:
        self._x = x.float()
        self.key_scale = key_scale
        self.bias = self._x.new_zeros(len(x), requires_grad=True)

    def attend(self, u: Tensor) -> Tensor:
        return (u @ self._x.T * self.key_scale.T + self.bias).softmax(3) @ self._x


def evidence(pool: Pool, head: np.ndarray, sample: Sample) -> np.ndarray:
    """How fast the logit rises as the attention to each patch does: [patches]. The pool is in float32.

    That is a patch's attention weight times how much better it speaks for the tag than the others. The weights alone
    would show nothing for a head that attends evenly.
    """
    image = _BiasedImage(*upload_sample(sample, pool.device))
    logit = pool.logits(torch.from_numpy(head).to(pool.device)[None, None], image)
    return torch.autograd.grad(logit.sum(), image.bias)[0].cpu().numpy()


def spotlight(thumbnail: bytes, by_patch: np.ndarray) -> bytes:
    """The thumbnail as a WebP, darkened except where the evidence [rows, columns] is for the tag."""
    image = Image.open(io.BytesIO(thumbnail)).convert("RGB")
    shares = np.sqrt(by_patch.clip(0) / max(by_patch.max(), 1e-30))  # Or one patch would outshine the rest of a thing.
    light = Image.fromarray((255 * (_DARKEST + (1 - _DARKEST) * shares)).astype(np.uint8))
    lit = Image.composite(image, Image.new("RGB", image.size), light.resize(image.size, Image.Resampling.BICUBIC))
    content = io.BytesIO()
    lit.save(content, "webp", method=2)
    return content.getvalue()
