"""Move samples to and from a device. Codes are made and decoded there, so only the stored bytes cross the bus."""

import math

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.samples import CURVE, FULL, Array, Sample, narrow
from jtp_dist.runtime.compute import upload


def upload_sample(sample: Sample, device: torch.device) -> tuple[Tensor, Tensor]:
    """The features, bf16 [patches, width], and the key scales, float32 [patches, heads], without a wait."""
    tensors: dict[str, Array] = {
        name: upload(array.view(np.int16), device).view(torch.bfloat16)
        if array.dtype == np.uint16
        else upload(array, device)
        for name, array in sample.arrays.items()
    }
    on_device = narrow(Sample(**tensors), sample.bits, torch)
    return _decode(on_device), on_device.key_scale.float()


def download_sample(features: Tensor, key_scale: Tensor, bits: int) -> Sample:
    """The reverse, at this width. From a GPU, the arrays are filled once the work queued so far has ended."""
    tensors = narrow(Sample(features, key_scale), bits, torch).arrays
    copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
    arrays = {name: (t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).numpy() for name, t in copies.items()}
    return Sample(**arrays)


def as_cached(features: Tensor, bits: int) -> Tensor:
    """One image's bf16 features, as they would come back from a cache of this width."""
    return _decode(narrow(Sample(features, features.new_zeros(0)), bits, torch))


def _decode(sample: Sample) -> Tensor:
    codes = sample.features
    if sample.stored_bits == FULL:
        return codes
    if sample.stored_bits == 8:
        x = codes.float().sub_(127.5).mul_(sample.patch_scale / 128)
    else:
        x = torch.cat([codes & 15, codes >> 4], 1).float().sub_(7.5).mul_(CURVE / 8).sinh_()
        x.mul_(sample.patch_scale / math.sinh(CURVE))
    mean, spread = sample.channels.float()
    return x.mul_(spread).add_(mean).bfloat16()
