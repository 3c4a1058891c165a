"""One rank's scoring for `predict`: from the cache where it has a picture, and otherwise through the trunk."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from jtp_dist.data.hashes import hash_bytes
from jtp_dist.data.images.decoder import Rejected
from jtp_dist.errors import Damaged
from jtp_dist.features.extraction import ImageFile, Unavailable, prefetch
from jtp_dist.features.samples import Sample
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import upload_sample
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scorer import Scorer
from jtp_dist.inference.tagging.pictures import Picture, Scored
from jtp_dist.runtime import stop
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)

_HASHERS = 8
_SAMPLES_AHEAD = 8


class Tagger:
    """It only reads the cache, so it needs no lock, and a library of any size adds nothing to the disk."""

    def __init__(self, published: ServedHeads, scorer: Scorer, store: FeatureStore | None, with_hashes: bool) -> None:
        self._published = published
        self._scorer = scorer
        self._store = store
        self._with_hashes = with_hashes or store is not None
        self._hashes_folder = published.release.workspace.hashes

    def score(self, pictures: Sequence[Picture]) -> Iterator[Scored | BadImage]:
        """Yield one result for each picture, in order."""
        pictures = list(prefetch(self._hashed, pictures, _HASHERS, 4 * _HASHERS)) if self._with_hashes else pictures
        cached = [bool(image and self._store is not None and image in self._store) for _, image in pictures]
        images = [picture.image for picture, is_cached in zip(pictures, cached, strict=True) if is_cached]
        samples = prefetch(self._read, images, 1, _SAMPLES_AHEAD)
        extracted = self._extract(
            [picture for picture, is_cached in zip(pictures, cached, strict=True) if not is_cached]
        )
        for picture, is_cached in zip(pictures, cached, strict=True):
            stop.check()
            features: Tensor | BadImage
            if not is_cached:
                features = next(extracted)
            elif sample := next(samples):
                features = upload_sample(sample, self._scorer.device)[0]
            else:
                features = next(self._extract([picture]))
            if isinstance(features, BadImage):
                yield features
            elif np.isfinite(logits := self._scorer.logits(features)).all():
                yield Scored(*picture, logits)
            else:
                yield BadImage(path=picture.path, reason="the model gives it a score that is not finite")

    def _file(self, picture: Picture) -> ImageFile:
        return ImageFile(Path(picture.path), None, self._hashes_folder)

    def _hashed(self, picture: Picture) -> Picture:
        stop.check()
        try:
            return picture if picture.image else Picture(picture.path, hash_bytes(self._file(picture).read()))
        except (Rejected, Unavailable):  # Extraction gives the reason.
            return picture

    def _read(self, image: str) -> Sample | None:
        assert self._store is not None
        try:
            return self._store.read(image)
        except Damaged as error:
            log.warning("%s, so its picture is read instead", error)
            return None

    def _extract(self, pictures: Sequence[Picture]) -> Iterator[Tensor | BadImage]:
        """In order, although the extractor reports a failure while earlier pictures still wait for their batch."""
        failed: dict[Path, str] = {}
        files = [self._file(picture) for picture in pictures]
        results = self._scorer.features(
            files, lambda file, error: failed.update({file.path: str(error)}), self._published.max_seqlen
        )
        ahead = None
        for file in files:
            ahead = ahead or next(results, None)
            if ahead and ahead[0] == file:
                yield ahead[1]
                ahead = None
            else:
                yield BadImage(path=str(file.path), reason=failed[file.path])
