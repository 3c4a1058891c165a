"""One rank's scoring for `predict`: from the cache where it has an image, and otherwise through the trunk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jtp_dist.features.extraction import ImageFile, Unavailable, prefetch
from jtp_dist.features.scorer import where_intact
from jtp_dist.features.store import FeatureStore
from jtp_dist.images.decoder import Rejected
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.tagging.inputs import InputImage, Scored
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.runtime import stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.workspace.report import BadImage

_HASHERS = 8
_CACHED_AT_ONCE = 64


class Tagger:
    """It only reads the cache, so it needs no lock, and a library of any size adds nothing to the disk."""

    def __init__(
        self,
        published: ServedHeads,
        local: LocalRank,
        heads: Sequence[np.ndarray],
        built_in: list[int],
        store: FeatureStore | None,
        with_hashes: bool,
    ) -> None:
        """`built_in` are rows of the base, whose logits follow those of `heads`."""
        self._published = published
        self._scorer = published.scorer(local)
        self._store = store
        self._with_hashes = with_hashes or store is not None
        self._heads = {"fp32": self._scorer.upload(heads)}  # By precision.
        if built_in:  # These thousands of heads cost as much as the trunk, so they run in its type, as in the clients.
            self._heads["auto"] = self._scorer.pool("fp32").weights.built_in_heads[built_in]

    def score(self, images: Sequence[InputImage]) -> Iterator[Scored | BadImage]:
        """Yield one result for each image, in order."""
        images = list(prefetch(self._hashed, images, _HASHERS, 4 * _HASHERS)) if self._with_hashes else images
        cached = [bool(known and self._store is not None and known in self._store) for _, known in images]
        from_cache = self._from_cache([image for image, has in zip(images, cached, strict=True) if has])
        from_files = self._from_files([image for image, has in zip(images, cached, strict=True) if not has])
        for is_cached in cached:
            stop.check()
            yield next(from_cache if is_cached else from_files)

    def _from_cache(self, images: Sequence[InputImage]) -> Iterator[Scored | BadImage]:
        def score(hashes: Sequence[str]) -> np.ndarray:
            assert self._store is not None
            groups = self._heads.items()
            return np.hstack(
                [self._scorer.logits(heads, self._store, hashes, precision) for precision, heads in groups]
            )

        for start in range(0, len(images), _CACHED_AT_ONCE):
            some = images[start : start + _CACHED_AT_ONCE]
            logits = where_intact(score, [image.hash for image in some])
            damaged = self._from_files([image for image in some if image.hash not in logits])
            for image in some:
                yield Scored(*image, logits[image.hash]) if image.hash in logits else next(damaged)

    def _from_files(self, images: Sequence[InputImage]) -> Iterator[Scored | BadImage]:
        """The results are in order, although a failure is reported while earlier images wait for their batch."""
        failed: dict[ImageFile, Exception] = {}
        files = [self._file(image) for image in images]
        extracted = self._scorer.extract(files, failed.__setitem__, self._published.manifest.cache)
        ahead = None
        for image, file in zip(images, files, strict=True):
            ahead = ahead or next(extracted, None)
            if ahead and ahead[0] == file:
                groups = self._heads.items()
                logits = [self._scorer.logits_of_features(heads, ahead[1], precision) for precision, heads in groups]
                yield Scored(*image, np.hstack(logits))
                ahead = None
            else:
                yield BadImage(path=image.path, reason=str(failed[file]))

    def _file(self, image: InputImage) -> ImageFile:
        return ImageFile(Path(image.path), None, self._published.release.workspace.hashes)

    def _hashed(self, image: InputImage) -> InputImage:
        stop.check()
        try:
            return image if image.hash else InputImage(image.path, hash_bytes(self._file(image).read()))
        except (Rejected, Unavailable):  # Extraction gives the reason.
            return image
