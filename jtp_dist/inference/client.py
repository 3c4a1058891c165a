"""The clients' arithmetic, for `verify`: one image at a time, with no cache, batch or folded weights.

It shares as little as it can with `features/scorer.py`, whose results it checks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch

from jtp_dist.features.extraction import ImageFile, Unavailable, prefetch
from jtp_dist.features.upload import as_cached
from jtp_dist.images.decoder import Preprocessing, Rejected
from jtp_dist.model.base import Base
from jtp_dist.model.pool import Pool
from jtp_dist.model.trunk import Trunk
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights
from jtp_dist.runtime import compute, progress, stop
from jtp_dist.runtime.world import LocalRank

Pair = tuple[int, ImageFile]  # A head's number, and an image.

_DECODERS = 2  # They only have to keep up with a trunk that takes one image at a time.
_SCORED = "images scored"


class Client:
    def __init__(self, base: Base, preprocessing: Preprocessing, heads: Sequence[np.ndarray], device: str) -> None:
        self._device, _ = compute.take_device(LocalRank(device))
        self._preprocessing = preprocessing
        self._weights = Weights(base, self._device)
        self._pool = UnfoldedPool(Pool(self._weights, torch.float32))
        self._heads = torch.from_numpy(np.stack(heads)).to(self._device)
        self.unreadable: dict[ImageFile, str] = {}

    @property
    def trunk_dtypes(self) -> list[torch.dtype]:
        """The dtype in which this device extracts, and then those of other devices.

        Only a GPU that extracts in fp16 tries it. Elsewhere float32 stands in, which is much nearer to it than bf16.
        """
        return list(dict.fromkeys([compute.choose_trunk_dtype(self._device), torch.float32, torch.bfloat16]))

    def logits(self, pairs: Iterable[Pair], dtype: torch.dtype, bits: int) -> dict[Pair, float]:
        """The logits of the pairs whose files can be read, on features rounded as a cache of `bits` would."""
        wanted = defaultdict[ImageFile, list[int]](list)
        for number, file in pairs:
            wanted[file].append(number)
        found: dict[Pair, float] = {}
        trunk = cache(partial(Trunk, self._weights))
        for file, pixels in self.decoded(list(wanted)):
            features = trunk(dtype)([pixels])
            if dtype == torch.float16 and not features.isfinite().all():  # An overflow is no fault of a head.
                features = trunk(torch.float32)([pixels])
            logits = self._pool.logits(self._heads[list(wanted[file])], as_cached(features.bfloat16(), bits))
            found |= {(number, file): logit for number, logit in zip(wanted[file], logits.tolist(), strict=True)}
        return found

    def unrounded_logits(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Every head, and then each of the base's own, in float32 throughout: [images, heads]."""
        trunk = Trunk(self._weights, torch.float32)
        heads = torch.cat([self._heads, self._weights.built_in_heads.float()])
        return torch.stack([self._pool.logits(heads, trunk([pixels])) for pixels in images]).cpu().numpy()

    def decoded(self, files: Sequence[ImageFile]) -> Iterator[tuple[ImageFile, np.ndarray]]:
        """The files that can be read, with their pixels."""
        progress.expect(_SCORED, len(files))
        for file, pixels in zip(files, prefetch(self._decode, files, _DECODERS, 2 * _DECODERS), strict=True):
            stop.check()
            progress.advance(_SCORED)
            if pixels is not None:
                yield file, pixels

    def _decode(self, file: ImageFile) -> np.ndarray | None:
        try:
            return file.decode(self._preprocessing).pixels
        except (Rejected, Unavailable) as error:
            self.unreadable[file] = str(error)
            return None
