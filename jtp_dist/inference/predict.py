"""The current release's probabilities for any image files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jtp_dist import metrics
from jtp_dist.data.walk import images_under
from jtp_dist.errors import InputError
from jtp_dist.inference.published import ServedHeads
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import Manifest
from jtp_dist.workspace.report import BadImage

PathLike = str | os.PathLike[str]

_MOST_NAMED = 5


@dataclass(frozen=True)
class Prediction:
    path: Path
    tag: str
    probability: float
    positive: bool  # Whether the probability reaches the tag's calibrated threshold.


def predict(
    manifest: Manifest | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    tags: Sequence[str] = (),
    device: str = "auto",
    unreadable: Callable[[BadImage], object] | None = None,
) -> Iterator[Prediction]:
    """Each tag's prediction for each image, in the order of `paths`. A folder stands for all images under it.

    A file that cannot be read goes to `unreadable`. Without that, an InputError names such files after the last
    prediction. Other bad input raises at once.
    """
    loaded = manifest if isinstance(manifest, Manifest) else load_manifest(Path(manifest))
    published = ServedHeads.open(loaded, [tags] if isinstance(tags, str) else tags)
    found = find_images([paths] if isinstance(paths, str | os.PathLike) else paths, published.tags)
    return predictions(published, found, device, unreadable)


def find_images(paths: Iterable[PathLike], tags: Sequence[str]) -> list[Path]:
    """Each path once. A folder is searched as a source is, and a file is taken whatever its name."""
    found = []
    for path in map(Path, paths):
        if path.is_dir():
            folders, _ = images_under(path, tags)
            found += [path / folder.prefix / file.name for folder in folders for file in folder.images]
        elif os.path.lexists(path):
            found.append(path)
        else:
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
    return list(dict.fromkeys(found))


def predictions(
    published: ServedHeads, paths: Sequence[Path], device: str, unreadable: Callable[[BadImage], object] | None
) -> Iterator[Prediction]:
    """The heads are loaded at once, and the images are read as the result is consumed."""
    from jtp_dist.features.extraction import ImageFile
    from jtp_dist.inference.scorer import Scorer

    served = [(head.head, published.threshold(head)) for head in map(published.checkpoint, published.tags)]
    scorer, unread = Scorer(published, [head for head, _ in served], device), list[BadImage]()

    def failed(file: ImageFile, error: Exception) -> None:
        (unreadable or unread.append)(BadImage(path=str(file.path), reason=str(error)))

    def each() -> Iterator[Prediction]:
        for file, features in scorer.features(map(ImageFile, paths), failed, published.max_seqlen):
            probabilities = metrics.probabilities(scorer.logits(features)).tolist()
            for tag, probability, (_, threshold) in zip(published.tags, probabilities, served, strict=True):
                yield Prediction(file.path, tag, probability, probability >= threshold)
        if unread:
            named = "; ".join(f"{image.path}: {image.reason}" for image in unread[:_MOST_NAMED])
            raise InputError(f"{len(unread)} of {len(paths)} files could not be read, and the rest are done. {named}")

    return each()
