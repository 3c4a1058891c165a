"""The steps of `predict`, on any number of ranks: open the release, list the images, and score them in chunks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from jtp_dist.errors import InputError
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.tagging.inputs import InputImage, Scored, find_images
from jtp_dist.inference.tagging.vocabulary import Tagged, Vocabulary
from jtp_dist.launchers.sharing import OrderedMap, share
from jtp_dist.maintenance.unpublished import with_todays_thresholds
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.built_in import UNCALIBRATED, BuiltInTags
from jtp_dist.runtime import progress, terminal
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)
T = TypeVar("T")
Results = Iterator[Tagged | BadImage]
Score = Callable[[Sequence[InputImage]], Iterator[Scored | BadImage]]

SCORED = "images scored"
# The trunk's pipeline drains between chunks, which asks for large ones. Even shares ask for many.
_CHUNKS = 64
_CHUNK_IMAGES = (16, 1024)
_CHUNK_LOGITS = 2**22


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    tags: Sequence[str] = ()
    device: str = "auto"
    built_in: bool = False
    base_data: Path | None = None
    threshold: float | None = None
    use_cache: bool = True
    with_hashes: bool = False  # Whether every result needs its image's hash.

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(
                f"the threshold is a probability above 0 and below 1, such as 0.5, and not {self.threshold}."
            )


@dataclass(frozen=True)
class Predictor:
    world: World
    published: ServedHeads
    vocabulary: Vocabulary
    images: list[InputImage]  # Only rank 0 has them.
    score: Score

    @classmethod
    def open(cls, manifest: Manifest, paths: Sequence[Path], options: PredictOptions, world: World) -> "Predictor":
        """Check the request and load the heads. Call it on every rank."""
        release = world.first(lambda: with_todays_thresholds(manifest, StoredRelease.require(Workspace.of(manifest))))
        published = world.own(lambda: ServedHeads.open(manifest, options.tags, release))
        images = world.own(lambda: [] if world.rank else find_images(published, paths))
        vocabulary, score = world.own(lambda: _load(published, options, world.local(options.device)))
        return cls(world, published, vocabulary, images, score)

    def results(self) -> Results:
        """In one process: each image's result in order, computed as the iterator is consumed."""
        return self._tagged(result for chunk in self._chunks() for result in self.score(chunk))

    def run(self, consume: Callable[[Results], T], counted: bool = True) -> T:
        """Score on every rank, and pass all results in order to `consume` on rank 0. Every rank gets its answer."""

        def lead(score_chunks: OrderedMap[Sequence[InputImage], Scored | BadImage]) -> T:
            results = self._tagged(score_chunks(self._chunks()))
            return consume(_counted(results, len(self.images)) if counted else results)

        return share(self.world, self.published.release.workspace.root, self.score, lead)

    def _chunks(self) -> list[list[InputImage]]:
        """The number of ranks changes no chunk, and so no batch and no rounding."""
        fewest, most = _CHUNK_IMAGES
        size = max(fewest, min(most, len(self.images) // _CHUNKS, _CHUNK_LOGITS // len(self.vocabulary.names)))
        return [self.images[start : start + size] for start in range(0, len(self.images), size)]

    def _tagged(self, results: Iterable[Scored | BadImage]) -> Results:
        for result in results:
            if isinstance(result, BadImage):
                yield result
            else:
                yield self.vocabulary.tag(Path(result.path), result.hash, result.logits)


def readable(results: Results, unreadable: list[BadImage]) -> Iterator[Tagged]:
    """Yield the images that have tags. The others are named on stderr, and added to `unreadable`."""
    for result in results:
        if isinstance(result, BadImage):
            unreadable.append(result)
            log.info("%s", terminal.printable(f"unreadable: {result.path}: {result.reason}"))
        else:
            yield result


def _counted(results: Results, total: int) -> Results:
    progress.expect(SCORED, total)
    for result in results:
        progress.advance(SCORED)
        yield result


def _load(published: ServedHeads, options: PredictOptions, local: LocalRank) -> tuple[Vocabulary, Score]:
    from jtp_dist.inference.tagging.tagger import Tagger

    heads, thresholds = published.heads(published.tags)
    ours = dict(zip(published.tags, thresholds, strict=True))
    built_in = BuiltInTags.read(published.base, options.base_data) if options.built_in else None
    if built_in:
        built_in.warn_of_lacking({"tags": "the base's own tags imply no others"})
    if built_in and options.threshold is None:
        built_in.warn_of_lacking({"val": f"the base's own tags get a threshold of {UNCALIBRATED}"})
    vocabulary = Vocabulary.of(ours, published.release.state.listed, built_in, options.threshold)
    store = published.feature_store(published.manifest.cache.bits, read_only=True) if options.use_cache else None
    return vocabulary, Tagger(published, local, heads, vocabulary.built_in_rows, store, options.with_hashes).score
