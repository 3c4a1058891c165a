"""The steps of a scan, on any number of ranks: read the labels, extract what is missing, score, and write the lists."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.costs import balance, extraction_costs, patch_counts
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scan.findings import (
    FINDING,
    LabelState,
    LabelTable,
    TopFindings,
    disagreements,
    label_states,
    left_out_scores,
)
from jtp_dist.launchers.sharing import OrderedMap, share
from jtp_dist.launchers.torchrun import enter_workspace
from jtp_dist.library.image_table import hex_hashes, raw_hashes
from jtp_dist.library.tag_labels import Labeller
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.runtime import progress, stop
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.stages.checks import check_disk
from jtp_dist.storage import files, spreadsheet
from jtp_dist.storage.documents import FrozenModel, digest
from jtp_dist.workspace.library import read_library
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.records import ScanRecord, TagFindings
from jtp_dist.workspace.releases import StoredRelease, listed_tags
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)

TOP = 500
_HEADER = ("tag", "path", "label", "probability", "threshold", "judged_by")
_ROWS_AT_ONCE = 10_000
_CHUNK = 128  # Images. Chunks are cut before they are dealt out, so the number of ranks changes no batch.
_SCORED = "images scored"


class FindingCounts(FrozenModel):
    """The numbers of a tag's findings, including those beyond the top."""

    missing: int
    suspect: int


class Scan(FrozenModel):
    release: int
    missing: Path
    suspect: Path
    scored: int
    extracted: int
    unreadable: list[BadImage]
    top: int
    tags: dict[str, FindingCounts]


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    tags: Sequence[str] = ()
    top: int = TOP  # Rows for each tag, in each file.
    refit: bool = True  # Whether training images are judged by their left-out scores.
    device: str = "auto"
    wait: float = 0  # Seconds to wait for another run to release the workspace.


@dataclass(frozen=True)
class Chunk:
    paths: dict[str, str]  # Each image's file, by hash.
    numbers: np.ndarray  # The images' numbers in the library.
    states: np.ndarray | None = None  # Their LabelStates [images, tags]. Without these they are only extracted.


@dataclass(frozen=True)
class ChunkResult:
    findings: np.ndarray
    extracted: int
    unreadable: dict[str, str]  # Reasons, by hash.


def scan(manifest: Manifest, options: ScanOptions, world: World) -> Scan:
    # Check the request before anything is created.
    world.first(lambda: _tags_to_scan(ServedHeads.open(manifest, options.tags, weak=True), options))
    from jtp_dist.runtime.compute import take_device

    local = world.local(options.device)
    world.own(lambda: take_device(local))
    with ExitStack() as held:
        enter_workspace(manifest, world, held, options.wait)
        release = world.first(lambda: StoredRelease.require(Workspace.of(manifest)))
        published = world.own(lambda: ServedHeads.open(manifest, options.tags, release, weak=True))
        tags = world.first(lambda: _tags_to_scan(published, options))
        scanner = world.own(lambda: Scanner(published, [tag.name for tag in tags], local))

        def lead(work: OrderedMap[Chunk, ChunkResult]) -> Scan:
            return _Scan(published, tags, scanner.thresholds, options).run(work, world.size)

        return share(world, release.workspace.root, scanner.work, lead)


def _tags_to_scan(published: ServedHeads, options: ScanOptions) -> list[Tag]:
    """Return the tags' settings, which define their labels. A tag that has left the manifest cannot be scanned."""
    listed = listed_tags(published.manifest, published.release)
    if dropped := [name for name in published.tags if name not in listed]:
        problem = f"the manifest no longer lists these tags of release {published.release.number}: {', '.join(dropped)}"
        if options.tags or len(dropped) == len(published.tags):
            raise InputError(f"{problem}. List them again, or run the manifest first.")
        log.warning("%s; they are not scanned", problem)
    return [listed[name] for name in published.tags if name in listed]


class _Scan:
    """Rank 0's side: it knows the labels, hands out the images, and keeps the findings."""

    def __init__(self, published: ServedHeads, tags: list[Tag], thresholds: np.ndarray, options: ScanOptions) -> None:
        self._published = published
        self._workspace = published.release.workspace
        self._tags = tags
        self._thresholds = thresholds
        self._options = options
        self._library = read_library(published.manifest, tags)
        for warning in self._library.warnings:
            log.warning("%s", warning)
        self._images = self._library.catalog.images
        self._missing = TopFindings(len(tags), options.top)  # The head gives the tag, and no source does.
        self._suspect = TopFindings(len(tags), options.top)  # The head contradicts a source's label.
        self._extracted = 0
        self._unreadable: dict[str, str] = {}  # Reasons, by hash.

    def run(self, work: OrderedMap[Chunk, ChunkResult], ranks: int) -> Scan:
        count = len(self._images)
        for result in work(map(self._chunk, self._to_extract(ranks))):
            self._add(result)
        log.info("scanning %d images for %d tags", count, len(self._tags))
        with files.draft(self._workspace.scans) as path:
            table = LabelTable(path, count, self._states_by_tag())
            spans = [range(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK)]
            progress.expect(_SCORED, count)
            results = work(self._chunk(np.array(span), table.states(span)) for span in spans)
            for span, result in zip(spans, results, strict=True):
                self._add(result)
                progress.advance(_SCORED, len(span))
        if len(self._unreadable) == count:
            raise InputError(f"none of the sources' {count} images can be read. Check their disk.")
        return self._write()

    def _to_extract(self, ranks: int) -> list[np.ndarray]:
        """Each rank's share of the images that the cache lacks. It also tells `prune` to keep the images' features."""
        published, workspace, catalog = self._published, self._workspace, self._library.catalog
        sizes = published.base.sizes
        store = published.feature_store(published.manifest.cache.bits)
        missing = self._images.search.numbers(raw_hashes(store.missing(catalog.hashes)))
        patches = patch_counts(catalog.shapes[missing].tolist(), published.max_seqlen)
        needed = check_disk(workspace, patches, sizes, store.bits)
        log.info("%d images need extracting, which adds %.0f MiB to the cache", len(missing), needed / 2**20)
        workspace.register_with_cache()
        record = ScanRecord(release=published.release.number, feature_key=store.folder.name, images=catalog.hashes)
        record.write(workspace.scan_record)
        extractors = balance(extraction_costs(patches, sizes.width), ranks)
        return [missing[extractors == rank] for rank in range(ranks)]

    def _chunk(self, numbers: np.ndarray, states: np.ndarray | None = None) -> Chunk:
        """These images, without those that some rank has failed to read."""
        images = hex_hashes(self._images.hashes[numbers])
        kept = np.array([image not in self._unreadable for image in images], bool)
        paths = {images[at]: str(self._library.path(numbers[at])) for at in np.flatnonzero(kept)}
        return Chunk(paths, numbers[kept], None if states is None else states[kept])

    def _states_by_tag(self) -> Iterator[np.ndarray]:
        """Yield each tag's LabelStates for its head. Images with left-out scores are judged here, and ignored there."""
        labeller = Labeller(self._library.catalog, self._library.relations)
        unsolved = []
        for number, tag in enumerate(self._tags):
            stop.check()
            states = label_states(labeller.label(tag), len(self._images))
            if self._options.refit:
                left_out = left_out_scores(self._published.checkpoint(tag.name))
                if not left_out.images:
                    unsolved.append(tag.name)
                images = self._images.search.numbers(raw_hashes(left_out.images))
                logits = left_out.logits[images >= 0]
                images = images[images >= 0]
                self._keep(disagreements(number, images, states[images], logits, self._thresholds[number], True))
                states[images] = LabelState.IGNORED
            yield states
        if unsolved:
            log.warning(
                "%d heads, such as that of %s, were trained without a solve, so they judge labels they have learnt",
                *(len(unsolved), unsolved[0]),
            )

    def _add(self, result: ChunkResult) -> None:
        self._extracted += result.extracted
        self._unreadable |= result.unreadable
        self._keep(result.findings)

    def _keep(self, findings: np.ndarray) -> None:
        untagged = findings["state"] == LabelState.UNTAGGED
        self._missing.add(findings[untagged])
        self._suspect.add(findings[~untagged])

    def _write(self) -> Scan:
        release = self._published.release
        names = [tag.name for tag in self._tags]
        numbers = self._images.search.numbers(raw_hashes(self._unreadable))
        unreadable = sorted(zip(map(str, map(self._library.path, numbers)), self._unreadable.values(), strict=True))
        missing = self._missing.ranked()
        suspect = self._suspect.ranked()
        for name, own_missing, own_suspect in zip(names, self._by_tag(missing), self._by_tag(suspect), strict=True):
            stop.check()
            findings = TagFindings(head=str(release.state.tags[name].head), missing=own_missing, suspect=own_suspect)
            findings.write(TagFindings.path(self._workspace, name))
        # A scan of a few tags does not replace one of all.
        folder = self._workspace.scans / (release.path.name + (f"-{digest(names)[:8]}" if self._options.tags else ""))
        contents = {
            "missing.csv": self._csv_chunks(missing),
            "suspect.csv": self._csv_chunks(suspect),
            "unreadable.csv": iter([spreadsheet.dumps([("path", "reason"), *unreadable], for_people=True)]),
        }
        for filename, content in contents.items():
            with files.draft(folder) as draft:
                with draft.open("wb") as file:
                    file.writelines(content)
                files.publish(draft, folder / filename)
        counts = zip(names, self._missing.counts.tolist(), self._suspect.counts.tolist(), strict=True)
        return Scan(
            release=release.number,
            missing=folder / "missing.csv",
            suspect=folder / "suspect.csv",
            scored=len(self._images) - len(unreadable),
            extracted=self._extracted,
            unreadable=[BadImage(path=path, reason=reason) for path, reason in unreadable],
            top=self._options.top,
            tags={tag: FindingCounts(missing=missing, suspect=suspect) for tag, missing, suspect in counts},
        )

    def _by_tag(self, findings: np.ndarray) -> Iterator[dict[str, float]]:
        """Yield each tag's findings in their order, as logits by hash."""
        findings = findings[np.argsort(findings["tag"], kind="stable")]
        for own in np.split(findings, np.searchsorted(findings["tag"], np.arange(1, len(self._tags)))):
            yield dict(zip(hex_hashes(self._images.hashes[own["image"]]), own["logit"].tolist(), strict=True))

    def _csv_chunks(self, findings: np.ndarray) -> Iterator[bytes]:
        yield spreadsheet.dumps([_HEADER], for_people=True)
        for at in range(0, len(findings), _ROWS_AT_ONCE):
            stop.check()
            some = findings[at : at + _ROWS_AT_ONCE]
            probabilities = metrics.probabilities(some["logit"]).tolist()
            rows = [
                (
                    *(self._tags[tag].name, str(self._library.path(image)), int(state == LabelState.POSITIVE)),
                    *(f"{probability:.6f}", f"{self._thresholds[tag]:.4f}", "refit" if left_out else "head"),
                )
                for (tag, image, state, left_out, _), probability in zip(some.tolist(), probabilities, strict=True)
            ]
            yield spreadsheet.dumps(rows, for_people=True)


class Scanner:
    """Every rank's side: heads on cached features, with the cache filled and repaired on the way."""

    def __init__(self, published: ServedHeads, tags: list[str], local: LocalRank) -> None:
        self._paths: dict[str, str] = {}
        self._cache = published.feature_cache(published.manifest.cache.bits, local, lambda: self._paths)
        self._scorer = published.scorer(local)
        heads, thresholds = published.heads(tags)
        self._heads = self._scorer.upload(heads)
        self.thresholds = np.array(thresholds)

    def work(self, chunk: Chunk) -> list[ChunkResult]:
        stop.check()
        cache = self._cache
        images = list(chunk.paths)
        self._paths = chunk.paths
        cache.extracted.clear()
        if cache.store.missing(images):  # Another rank may have extracted them.
            cache.store.refresh()
        findings = cache.with_repair(images, lambda: self._findings(chunk))
        lacking = compress(images, ~cache.store.has(images))
        unreadable = {image: cache.store.rejected.get(image) or cache.unavailable[image] for image in lacking}
        return [ChunkResult(findings, len(set(cache.extracted)), unreadable)]

    def _findings(self, chunk: Chunk) -> np.ndarray:
        store = self._cache.store
        present = store.has(list(chunk.paths))
        if chunk.states is None or not present.any():
            return np.zeros(0, FINDING)
        logits = self._scorer.logits(self._heads, store, list(compress(chunk.paths, present)))
        tags = np.arange(len(self._heads))
        return disagreements(tags, chunk.numbers[present, None], chunk.states[present], logits, self.thresholds)
