"""One image's features at 16, 8 or 4 bits a number. docs/cache.md describes the codes.

A sample holds all that decoding it needs, and depends on its image alone. Four bits are made from the eight, so
narrowing a sample later gives what extracting it at that width would have.
"""

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from jtp_dist.storage import tensorfile

WIDTHS = (16, 8, 4)
FULL = 16
# The 16 levels of 4 bits are spaced as sinh(CURVE · u) for even u: closer near 0, where most values lie.
CURVE = 1.5
_FLOAT16_MAX = 65504
_LEAST_SPREAD = 1e-4  # For a constant channel. It is a normal float16.

Array = Any  # A NumPy array, or within features/upload.py a tensor.


@dataclass(frozen=True)
class Sample:
    # The bits of bf16 as uint16 [patches, width], or codes as uint8 [patches, width] or [patches, width / 2].
    features: Array
    key_scale: Array  # [patches, heads]: float32, or float16 beside codes.
    channels: Array = None  # Beside codes: each channel's mean and standard deviation, float16 [2, width].
    patch_scale: Array = None  # Beside codes: each patch's largest standardised magnitude, float32 [patches, 1].
    bits: int = FULL  # The width at which a reader is to use the sample, if it is stored at a greater one.

    @property
    def stored_bits(self) -> int:
        return FULL if self.channels is None else 8 * self.features.shape[1] // self.channels.shape[-1]

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if name != "bits" and array is not None}


def sample_bytes(patches: np.ndarray, width: int, heads: int, bits: int) -> np.ndarray:
    """The size of each sample's arrays."""
    if bits == FULL:
        return patches * (2 * width + 4 * heads)
    return patches * (width * bits // 8 + 2 * heads + 4) + 4 * width


def narrow(sample: Sample, bits: int, xp: ModuleType = np) -> Sample:
    """Round a sample to at most `bits`. `xp` is torch for tensors, and NumPy where torch must not be imported."""
    if sample.stored_bits > 8 >= bits:
        sample = _to_8_bits(sample, xp)
    if sample.stored_bits > 4 >= bits:
        sample = _to_4_bits(sample, xp)
    return sample


def _to_8_bits(sample: Sample, xp: ModuleType) -> Sample:
    def float32(array: Array) -> Array:
        return xp.asarray(array, dtype=xp.float32)

    def float16(array: Array, least: float) -> Array:
        return xp.asarray(float32(array).clip(least, _FLOAT16_MAX), dtype=xp.float16)

    x = tensorfile.from_bf16(sample.features) if xp is np else sample.features.float()
    # Sums in float64 do not depend on the order in which a library or a device adds.
    mean = float16(x.mean(0, dtype=xp.float64), -_FLOAT16_MAX)
    x -= float32(mean)
    spread = float16(xp.sqrt((x * x).mean(0, dtype=xp.float64)), _LEAST_SPREAD)
    x /= float32(spread)
    patch_scale = xp.amax(abs(x), 1)[:, None].clip(_LEAST_SPREAD, None)
    x /= patch_scale / 128
    codes = xp.asarray(xp.floor(x).clip(-128, 127) + 128, dtype=xp.uint8)
    return Sample(codes, float16(sample.key_scale, 0), xp.stack([mean, spread]), patch_scale)


def _to_4_bits(sample: Sample, xp: ModuleType) -> Sample:
    x = (xp.asarray(sample.features, dtype=xp.float32) - 127.5) * (math.sinh(CURVE) / 128)
    codes = xp.asarray(xp.arcsinh(x) * (8 / CURVE) + 8, dtype=xp.uint8)
    half = codes.shape[1] // 2
    return replace(sample, features=codes[:, :half] | (codes[:, half:] << 4))
