"""`predict` for Python programs, in one process."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.errors import InputError, explaining
from jtp_dist.inference.captions.job import Captioning, CaptionOptions, CaptionsWritten
from jtp_dist.inference.captions.ledger import Changed
from jtp_dist.inference.captions.unwrite import CaptionsUnwritten, unwrite
from jtp_dist.inference.tagging.job import SCORED, PredictOptions, Predictor, Results
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import World
from jtp_dist.workspace.report import BadImage

PathLike = str | os.PathLike[str]
OnTags = Callable[[Path, list[str]], object]

_MOST_NAMED = 5


@dataclass(frozen=True)
class Prediction:
    path: Path
    tag: str
    probability: float
    positive: bool  # Whether the probability reaches the tag's threshold, or such a tag implies this one.


@explaining()
def predict(
    manifest: Manifest | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    tags: Sequence[str] = (),
    device: str = "auto",
    unreadable: Callable[[BadImage], object] | None = None,
    positive: bool = False,
    built_in: bool = False,
    base_data: PathLike | None = None,
    threshold: float | None = None,
    use_cache: bool = True,
) -> Iterator[Prediction]:
    """Yield each tag's prediction for each image, in the order of `paths`. A folder stands for all images under it.

    Each file that cannot be read is passed to `unreadable`. Without that function, an InputError names such files after
    the last prediction. Other bad input raises at once. With `positive`, only the tags that apply are yielded.
    """
    options = _options(tags, device, built_in, base_data, threshold, use_cache)
    with progress.shown():  # The base may need hashing.
        predictor = Predictor.open(_loaded(manifest), _listed(paths), options, World())
    return _predictions(predictor, positive, unreadable)


@explaining()
def write_captions(
    manifest: Manifest | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    dry_run: bool = False,
    restore: bool = False,
    changed: OnTags | None = None,
    withdrawn: OnTags | None = None,
    tags: Sequence[str] = (),
    device: str = "auto",
    built_in: bool = False,
    base_data: PathLike | None = None,
    threshold: float | None = None,
    use_cache: bool = True,
) -> CaptionsWritten:
    """Bring our tags in the images' caption files up to date, as `predict --write captions` does.

    `changed` is called with each caption's path and the tags that it gained, and `withdrawn` with those that it lost.
    """
    options = _options(tags, device, built_in, base_data, threshold, use_cache)
    captions = CaptionOptions(out=None if out is None else Path(out), dry_run=dry_run, restore=restore)
    with progress.shown():
        return Captioning(_loaded(manifest), _listed(paths), options, captions).run(
            World(), _calling(changed, withdrawn)
        )


@explaining()
def unwrite_captions(
    manifest: Manifest | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    tags: Sequence[str] = (),
    release: int | None = None,
    dry_run: bool = False,
    withdrawn: OnTags | None = None,
) -> CaptionsUnwritten:
    """Take our tags out of the captions again, as `unwrite` does."""
    chosen = [tags] if isinstance(tags, str) else tags
    with progress.shown():
        return unwrite(_loaded(manifest), _listed(paths), chosen, release, dry_run, _calling(None, withdrawn))


def _calling(on_added: OnTags | None, on_withdrawn: OnTags | None) -> Changed:
    def changed(caption: Path, added: list[str], withdrawn: list[str]) -> None:
        if on_added and added:
            on_added(caption, added)
        if on_withdrawn and withdrawn:
            on_withdrawn(caption, withdrawn)

    return changed


def _loaded(manifest: Manifest | PathLike) -> Manifest:
    return manifest if isinstance(manifest, Manifest) else load_manifest(Path(manifest))


def _listed(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _options(
    tags: Sequence[str],
    device: str,
    built_in: bool,
    base_data: PathLike | None,
    threshold: float | None,
    use_cache: bool,
) -> PredictOptions:
    return PredictOptions(
        tags=[tags] if isinstance(tags, str) else tags,
        device=device,
        built_in=built_in,
        base_data=None if base_data is None else Path(base_data),
        threshold=threshold,
        use_cache=use_cache,
    )


def _predictions(
    predictor: Predictor, only_positive: bool, unreadable: Callable[[BadImage], object] | None
) -> Iterator[Prediction]:
    def explained() -> Results:
        # The loop below is outside `explaining`, so an error in the caller's function reaches the caller unchanged.
        with explaining():
            yield from predictor.results()

    names = predictor.vocabulary.names
    total = len(predictor.images)
    display = progress.Display()
    unread = []
    done = 0
    try:
        for done, result in enumerate(explained(), 1):
            display.show([{SCORED: (done, total)}])
            if not isinstance(result, BadImage):
                for tag, probability, positive in result.by_tag(only_positive):
                    yield Prediction(result.path, names[tag], probability, positive)
            elif unreadable:
                unreadable(result)
            else:
                unread.append(result)
    finally:
        display.show([{SCORED: (done, total)}], last=True)
    if unread:
        named = "; ".join(f"{image.path}: {image.reason}" for image in unread[:_MOST_NAMED])
        raise InputError(f"{len(unread)} of {total} files could not be read, and the rest are done. {named}")
