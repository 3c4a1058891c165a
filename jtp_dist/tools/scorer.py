"""Heads on image files, past the cache: one pass of the trunk serves any number of heads."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from jtp_dist import stop
from jtp_dist.cache.extraction import ImageFile, Lacking, ahead
from jtp_dist.data import images
from jtp_dist.data.images import Rejected
from jtp_dist.model.pool import Pool
from jtp_dist.model.trunk import Trunk
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights
from jtp_dist.stages.worker import load_extractor, take_device
from jtp_dist.tools.published import Published
from jtp_dist.world import Seat

Failed = Callable[[ImageFile, Rejected | Lacking], None]

_EXACT_DECODERS = 2  # They only have to keep up with a float32 trunk that takes one image at a time.


class Scorer:
    def __init__(self, published: Published, heads: Sequence[np.ndarray], device: str) -> None:
        """Each head is [rows, pooled]."""
        self._published, self._seat = published, Seat(device)
        self._device, _ = take_device(self._seat)
        self._weights = Weights(published.base, self._device)
        self._pool = UnfoldedPool(Pool(self._weights, torch.float32), self._weights)
        self._heads = torch.from_numpy(np.stack(heads)).to(self._device)

    def features(
        self, wanted: Iterable[ImageFile], max_seqlen: int, failed: Failed
    ) -> Iterator[tuple[ImageFile, Tensor]]:
        """Each readable file's features [patches, width], in order, as extraction would cache them."""
        extractor = load_extractor(self._published.manifest, self._published.base, max_seqlen, self._seat)
        for batch, features, _ in extractor.features(wanted, failed):
            for image, own in zip(batch, features.split([image.patches for image in batch]), strict=True):
                yield image.file, own

    def exact_features(self, wanted: Iterable[ImageFile], failed: Failed) -> Iterator[tuple[ImageFile, Tensor]]:
        """As `features` at the release's resolution, but in float32 throughout and with no batches."""
        trunk = Trunk(self._weights, torch.float32)
        preprocessing = self._published.release.state.base.preprocessing(self._published.max_seqlen)

        def decode(file: ImageFile) -> tuple[ImageFile, np.ndarray | Rejected | Lacking]:
            try:
                return file, images.decode(file.read(), preprocessing)
            except (Rejected, Lacking) as error:
                return file, error

        for file, pixels in ahead(decode, wanted, _EXACT_DECODERS, 2 * _EXACT_DECODERS):
            stop.check()
            if isinstance(pixels, np.ndarray):
                yield file, trunk([pixels])
            else:
                failed(file, pixels)

    def logits(self, features: Tensor, heads: Sequence[int] | None = None) -> np.ndarray:
        """One image under the heads with these numbers, or under all."""
        return self._pool.logits(self._heads if heads is None else self._heads[list(heads)], features).cpu().numpy()
