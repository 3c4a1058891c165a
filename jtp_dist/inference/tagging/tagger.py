"""One rank's scoring for `predict`: from the cache where it has a picture, and otherwise through the trunk."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jtp_dist.errors import Damaged
from jtp_dist.features.extraction import ImageFile, Unavailable, prefetch
from jtp_dist.features.samples import Sample
from jtp_dist.features.store import FeatureStore
from jtp_dist.images.decoder import Rejected
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scorer import Scorer
from jtp_dist.inference.tagging.pictures import Picture, Scored
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.runtime import stop
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)

_HASHERS = 8
_SAMPLES_AT_ONCE = 16  # They share one pass over the pool's weights.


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
        from_cache = self._from_cache(images)
        from_files = self._from_files([picture for picture, has in zip(pictures, cached, strict=True) if not has])
        for picture, is_cached in zip(pictures, cached, strict=True):
            stop.check()
            logits = next(from_cache) if is_cached else next(from_files)
            if logits is None:
                logits = next(self._from_files([picture]))
            if isinstance(logits, BadImage):
                yield logits
            elif np.isfinite(logits).all():
                yield Scored(*picture, logits)
            else:
                yield BadImage(path=picture.path, reason="the model gives it a score that is not finite")

    def _from_cache(self, images: Sequence[str]) -> Iterator[np.ndarray | None]:
        """Each image's logits in order, or None if its sample is damaged."""
        samples = prefetch(self._read, images, 1, _SAMPLES_AT_ONCE)
        for start in range(0, len(images), _SAMPLES_AT_ONCE):
            batch = images[start : start + _SAMPLES_AT_ONCE]
            intact = {image: sample for image in batch if (sample := next(samples))}
            logits = dict(zip(intact, self._scorer.cached_logits(intact), strict=True)) if intact else {}
            yield from map(logits.get, batch)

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

    def _from_files(self, pictures: Sequence[Picture]) -> Iterator[np.ndarray | BadImage]:
        """Logits in order, although the extractor reports a failure while earlier pictures wait for their batch."""
        failed: dict[Path, str] = {}
        files = [self._file(picture) for picture in pictures]
        results = self._scorer.features(
            files, lambda file, error: failed.update({file.path: str(error)}), self._published.max_seqlen
        )
        ahead = None
        for file in files:
            ahead = ahead or next(results, None)
            if ahead and ahead[0] == file:
                yield self._scorer.logits(ahead[1])
                ahead = None
            else:
                yield BadImage(path=str(file.path), reason=failed[file.path])
