"""Move samples to and from a device. Codes are made and decoded there, so only the stored bytes cross the bus."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.samples import CURVE, FULL, Array, Sample, narrow
from jtp_dist.runtime.compute import upload

_ALIGNMENT = 16  # Of each array in a slab, in bytes.


def upload_samples(samples: Sequence[Sample], device: torch.device) -> list[Sample]:
    """The samples as tensors on the device, each at the width at which it is to be used. Nothing waits for a GPU."""
    stored = [torch.from_numpy(array) for sample in samples for array in sample.arrays.values()]
    stored = [tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor for tensor in stored]
    tensors = iter(_in_one_slab(stored, device) if device.type == "cuda" else [t.to(device) for t in stored])
    uploaded: list[dict[str, Array]] = [{name: next(tensors) for name in sample.arrays} for sample in samples]
    return [narrow(Sample(**own), sample.bits, torch) for own, sample in zip(uploaded, samples, strict=True)]


def _in_one_slab(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy tensors to a GPU through one piece of pinned memory."""
    starts = np.cumsum([0, *(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]).tolist()

    def within(slab: Tensor) -> list[Tensor]:
        pieces = zip(tensors, starts, strict=False)
        return [slab[start : start + like.nbytes].view(like.dtype).view(like.shape) for like, start in pieces]

    with torch.cuda.device(device):  # Pinning uses the thread's current GPU.
        slab = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)
        for place, tensor in zip(within(slab), tensors, strict=True):
            place.copy_(tensor)
        return within(slab.to(device, non_blocking=True))


def decode_samples(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """Uploaded samples of one width, end to end: bf16 features [patches, width] and float32 key scales."""
    key_scale = torch.cat([sample.key_scale for sample in samples]).float()
    if key_scale.device.type == "cpu" or samples[0].stored_bits == FULL:
        return torch.cat([_decode(sample) for sample in samples]), key_scale
    # On a GPU the number of operators counts, so all images are decoded as one, with the channels given for each patch.
    owners = np.repeat(np.arange(len(samples)), [len(sample.features) for sample in samples])
    channels = torch.stack([sample.channels for sample in samples], 1).index_select(1, upload(owners, key_scale.device))
    codes = torch.cat([sample.features for sample in samples])
    patch_scale = torch.cat([sample.patch_scale for sample in samples])
    return _decode(Sample(codes, key_scale, channels, patch_scale)), key_scale


def upload_sample(sample: Sample, device: torch.device) -> tuple[Tensor, Tensor]:
    """One image's features, bf16 [patches, width], and its key scales, float32 [patches, heads]."""
    (uploaded,) = upload_samples([sample], device)
    return _decode(uploaded), uploaded.key_scale.float()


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
    mean, spread = sample.channels
    return x.mul_(spread.float()).add_(mean.float()).bfloat16()
