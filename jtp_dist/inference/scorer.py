"""Score heads on images: one pass of the trunk serves any number of heads."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from jtp_dist.features.extraction import Extractor, ImageFile, Unavailable, prefetch
from jtp_dist.features.loader import FeatureLayout, FeatureLoader
from jtp_dist.features.samples import Sample
from jtp_dist.images.decoder import Rejected
from jtp_dist.inference.published import ServedHeads
from jtp_dist.kernels.ragged import TorchRagged
from jtp_dist.model.pool import Pool
from jtp_dist.model.trunk import Trunk
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights
from jtp_dist.runtime import compute, progress, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.workspace.report import BadImage

Failed = Callable[[ImageFile, Rejected | Unavailable], None]
Extract = Callable[[Iterable[ImageFile], Failed], Iterator[tuple[ImageFile, Tensor]]]

_PLAIN_DECODERS = 2  # They only have to keep up with a trunk that takes one image at a time.
_SCORED = "images scored"


class Scorer:
    def __init__(
        self, published: ServedHeads, heads: Sequence[np.ndarray], device: str | LocalRank, built_in: Sequence[int] = ()
    ) -> None:
        """Each head is [rows, pooled]. `built_in` are rows of the base, whose logits follow those of all `heads`."""
        self._published = published
        self._local = LocalRank(device) if isinstance(device, str) else device
        self.device, _ = compute.take_device(self._local)
        self._weights = Weights(published.base, self.device)
        self._pool = Pool(self._weights, torch.float32)
        self._unfolded = UnfoldedPool(self._pool)
        self._heads = torch.from_numpy(np.stack(heads)).to(self.device)
        self._built_in: tuple[UnfoldedPool, Tensor] | None = None
        if built_in:  # These thousands of heads cost as much as the trunk, so they run in its type, as in the clients.
            dtype = compute.choose_dtype(self.device)
            pool = self._unfolded if dtype == torch.float32 else UnfoldedPool(Pool(self._weights, dtype))
            self._built_in = pool, self._weights.built_in_heads[list(built_in)]
        self._extractor: tuple[int, Extractor] | None = None  # With its resolution.

    @property
    def trunk_types(self) -> list[torch.dtype]:
        """The types that extraction may have run the trunk in. This device's own comes first."""
        return list(dict.fromkeys([compute.choose_dtype(self.device), torch.float32, torch.bfloat16]))

    def features(
        self, wanted: Iterable[ImageFile], failed: Failed, max_seqlen: int
    ) -> Iterator[tuple[ImageFile, Tensor]]:
        """Each readable file's features [patches, width], in order, as extraction would cache them."""
        if self._extractor is None or self._extractor[0] != max_seqlen:
            self._extractor = None  # Two trunks need not fit at once.
            settings = self._published.manifest.cache
            self._extractor = max_seqlen, Extractor.load(self._published.base, max_seqlen, settings, self._local)
        for batch, features, _ in self._extractor[1].features(wanted, failed):
            for image, own in zip(batch, features.split([image.patches for image in batch]), strict=True):
                yield image.file, own

    def plain_features(
        self, wanted: Iterable[ImageFile], failed: Failed, dtype: torch.dtype
    ) -> Iterator[tuple[ImageFile, Tensor]]:
        """As `features` at the release's resolution, but with no batches and with the trunk in this type."""
        trunk = Trunk(self._weights, dtype)
        preprocessing = self._published.release.state.base.preprocessing(self._published.max_seqlen)

        def decode(file: ImageFile) -> tuple[ImageFile, np.ndarray | Rejected | Unavailable]:
            try:
                return file, file.decode(preprocessing)
            except (Rejected, Unavailable) as error:
                return file, error

        for file, pixels in prefetch(decode, wanted, _PLAIN_DECODERS, 2 * _PLAIN_DECODERS):
            stop.check()
            if isinstance(pixels, np.ndarray):
                yield file, trunk([pixels]).bfloat16()
            else:
                failed(file, pixels)

    def logits(self, features: Tensor, heads: Sequence[int] | None = None) -> np.ndarray:
        """One image under the heads with these numbers, or under all."""
        logits = self._unfolded.logits(self._heads if heads is None else self._heads[list(heads)], features)
        if self._built_in and heads is None:
            pool, built_in = self._built_in
            logits = torch.cat([logits, pool.logits(built_in, features)])
        return logits.cpu().numpy()

    def cached_logits(self, samples: Mapping[str, Sample]) -> np.ndarray:
        """A few images under all heads, [images, heads], by training's arithmetic, which uses the cached key scales."""
        layout = FeatureLayout(
            sizes=self._published.base.sizes,
            max_seqlen=self._published.max_seqlen,
            device=self.device,
            dtype=torch.float32,
            backend=TorchRagged,
        )
        patches = {image: len(sample.features) for image, sample in samples.items()}
        loader = FeatureLoader(samples.__getitem__, patches, layout, budget=0, at_once=len(samples))
        logits = loader.logits(self._pool, self._heads, list(samples))
        if self._built_in:
            pool, built_in = self._built_in
            (batch,) = loader.batches(np.arange(len(samples)))
            logits = torch.cat([logits, torch.stack([pool.logits(built_in, x) for x in batch.images()])], 1)
        return logits.cpu().numpy()

    def score(
        self, users: Mapping[ImageFile, Sequence[int]], extract: Extract
    ) -> tuple[dict[tuple[int, ImageFile], float], list[BadImage]]:
        """Each file under the heads that use it: logits by head number and file, and the files that are gone."""
        logits, gone = {}, []

        def failed(file: ImageFile, error: Exception) -> None:
            gone.append(BadImage(path=str(file.path), reason=str(error)))
            progress.advance(_SCORED)

        progress.expect(_SCORED, len(users))
        for file, features in extract(users, failed):
            for number, logit in zip(users[file], self.logits(features, users[file]).tolist(), strict=True):
                logits[number, file] = logit
            progress.advance(_SCORED)
        return logits, sorted(gone, key=lambda image: image.path)
