"""Predict the current release's tags for any image files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jtp_dist import metrics
from jtp_dist.data.walk import images_under
from jtp_dist.errors import InputError, explaining
from jtp_dist.inference.published import ServedHeads
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import progress
from jtp_dist.workspace.report import BadImage

PathLike = str | os.PathLike[str]

_MOST_NAMED = 5


@dataclass(frozen=True)
class Prediction:
    path: Path
    tag: str
    probability: float
    positive: bool  # Whether the probability reaches the tag's calibrated threshold.


@explaining()
def predict(
    manifest: Manifest | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    tags: Sequence[str] = (),
    device: str = "auto",
    unreadable: Callable[[BadImage], object] | None = None,
) -> Iterator[Prediction]:
    """Yield each tag's prediction for each image, in the order of `paths`. A folder stands for all images under it.

    Each file that cannot be read is passed to `unreadable`. Without that function, an InputError names such files after
    the last prediction. Other bad input raises at once.
    """
    loaded = manifest if isinstance(manifest, Manifest) else load_manifest(Path(manifest))
    with progress.shown():  # The base may need hashing.
        published = ServedHeads.open(loaded, [tags] if isinstance(tags, str) else tags)
    found = find_images([paths] if isinstance(paths, str | os.PathLike) else paths, published.tags)
    return predictions(published, found, device, unreadable, progress.Display())


def find_images(paths: Iterable[PathLike], tags: Sequence[str]) -> list[Path]:
    """List the image files, each once. Folders are searched as sources are, and a named file may have any suffix."""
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
    published: ServedHeads,
    paths: Sequence[Path],
    device: str,
    unreadable: Callable[[BadImage], object] | None,
    display: progress.Display | None = None,
) -> Iterator[Prediction]:
    """Load the heads now, and return an iterator that reads and scores the images as it is consumed."""
    from jtp_dist.features.extraction import ImageFile
    from jtp_dist.inference.scorer import Scorer

    checkpoints = [published.checkpoint(tag) for tag in published.tags]
    thresholds = [published.calibration(checkpoint).threshold for checkpoint in checkpoints]
    scorer = Scorer(published, [checkpoint.head for checkpoint in checkpoints], device)
    unread: list[BadImage] = []

    def failed(file: ImageFile, error: Exception) -> None:
        unread.append(BadImage(path=str(file.path), reason=str(error)))

    def score() -> Iterator[tuple[Path, list[float]]]:
        with explaining():
            for file, features in scorer.features(map(ImageFile, paths), failed, published.max_seqlen):
                yield file.path, metrics.probabilities(scorer.logits(features)).tolist()

    def report_unreadable() -> None:
        # Outside `explaining`, so that an error in the caller's function reaches the caller unchanged.
        while unreadable and unread:
            unreadable(unread.pop(0))

    def show(scored: int, last: bool = False) -> None:
        if display:
            display.show([{"images scored": (scored, len(paths))}], last)

    def generate() -> Iterator[Prediction]:
        scored = 0
        show(scored)
        try:
            for path, probabilities in score():
                scored += 1
                show(scored)
                report_unreadable()
                for tag, probability, threshold in zip(published.tags, probabilities, thresholds, strict=True):
                    yield Prediction(path, tag, probability, probability >= threshold)
        finally:
            show(scored, last=True)
        report_unreadable()
        if unread:
            named = "; ".join(f"{image.path}: {image.reason}" for image in unread[:_MOST_NAMED])
            raise InputError(f"{len(unread)} of {len(paths)} files could not be read, and the rest are done. {named}")

    return generate()
