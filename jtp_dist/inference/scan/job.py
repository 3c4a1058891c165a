"""The steps of a scan, on any number of ranks: read the labels, extract what is missing, score, and write the lists."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.costs import balance, cache_bytes, extraction_costs, patch_counts
from jtp_dist.features.store import FeatureStore
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scan.findings import Findings
from jtp_dist.inference.scan.label_matrix import LabelMatrix
from jtp_dist.launchers.torchrun import enter_workspace
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.runtime import progress, stop
from jtp_dist.runtime.world import World
from jtp_dist.stages.checks import check_disk
from jtp_dist.storage import files, spreadsheet
from jtp_dist.storage.documents import FrozenModel, digest
from jtp_dist.workspace.keys import feature_key
from jtp_dist.workspace.library import read_library
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.records import ScanRecord
from jtp_dist.workspace.releases import StoredRelease
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)

TOP = 500
_HEADER = ("tag", "path", "label", "probability", "threshold", "judged_by")
_ROWS_AT_ONCE = 10_000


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
    refit: bool = True
    device: str = "auto"
    wait: float = 0  # Seconds to wait for another run to release the workspace.


def scan(manifest: Manifest, options: ScanOptions, world: World) -> Scan:
    progress.reset()
    # Check the request before anything is created.
    world.first(lambda: _tags_to_scan(ServedHeads.open(manifest, options.tags), options))
    from jtp_dist.inference.scan.scanner import Scanner
    from jtp_dist.runtime.compute import take_device

    local = world.local(options.device)
    world.own(lambda: take_device(local))
    with ExitStack() as held:
        enter_workspace(manifest, world, held, options.wait)
        release = world.first(lambda: StoredRelease.require(Workspace.of(manifest)))
        published = world.own(lambda: ServedHeads.open(manifest, options.tags, release))
        matrix, shares = world.first(lambda: _prepare(published, _tags_to_scan(published, options), world.size))
        scanner = world.own(lambda: Scanner(published, matrix, _store(published), local, options.refit))
        for unavailable in world.each(lambda: scanner.fill(shares[world.rank])):
            scanner.skip(unavailable)
        found = world.each(lambda: scanner.scan(world.rank, world.size, options.top))
        return world.first(lambda: _write(published, matrix, found, options))


def _tags_to_scan(published: ServedHeads, options: ScanOptions) -> list[Tag]:
    """Return the tags' settings, which define their labels. A tag that has left the manifest cannot be scanned."""
    listed = {tag.name: tag for tag in published.manifest.tags}
    if dropped := [name for name in published.tags if name not in listed]:
        problem = f"the manifest no longer lists these tags of release {published.release.number}: {', '.join(dropped)}"
        if options.tags or len(dropped) == len(published.tags):
            raise InputError(f"{problem}. List them again, or run the manifest first.")
        log.warning("%s; they are not scanned", problem)
    return [listed[name] for name in published.tags if name in listed]


def _store(published: ServedHeads) -> FeatureStore:
    base = published.release.state.base
    tag = published.manifest.cache.tag
    key = feature_key(base.trunk, base.trunk_heads, base.preprocessing(published.max_seqlen), tag)
    return FeatureStore(published.release.workspace.features(key))


def _prepare(published: ServedHeads, tags: Sequence[Tag], ranks: int) -> tuple[LabelMatrix, list[list[str]]]:
    """Read the sources, and return the label matrix and the images that each rank must extract."""
    library = read_library(published.manifest, tags)
    workspace = published.release.workspace
    sizes = published.base.sizes
    for warning in library.warnings:
        log.warning("%s", warning)
    matrix = LabelMatrix.of(library, tags)
    store = _store(published)
    absent = set(store.missing(matrix.images))
    missing = [number for number, image in enumerate(matrix.images) if image in absent]
    patches = patch_counts([library.catalog.shapes[number] for number in missing], published.max_seqlen)
    needed = cache_bytes(patches, sizes)
    log.info(
        "scanning %d images for %d tags; %d need extracting, which adds %.0f MiB to the cache",
        *(len(matrix.images), len(tags), len(missing), needed / 2**20),
    )
    check_disk(workspace, needed)
    workspace.register_with_cache()
    record = ScanRecord(release=published.release.number, feature_key=store.folder.name, images=matrix.images)
    record.write(workspace.scan_record)
    shares: list[list[str]] = [[] for _ in range(ranks)]
    for number, rank in zip(missing, balance(extraction_costs(patches, sizes.width), ranks).tolist(), strict=True):
        shares[rank].append(matrix.images[number])
    return matrix, shares


def _write(published: ServedHeads, matrix: LabelMatrix, by_rank: Sequence[Findings], options: ScanOptions) -> Scan:
    found = Findings.empty(len(matrix.tags), options.top)
    release = published.release
    found.merge(by_rank)
    unreadable = sorted(
        (path, found.unreadable[image])
        for image, path in zip(matrix.images, matrix.paths, strict=True)
        if image in found.unreadable
    )
    if not found.scored:
        raise InputError(f"none of the sources' {len(matrix.images)} images can be read. Check their disk.")
    # A scan of a few tags does not replace one of all.
    name = release.path.name + (f"-{digest(matrix.tags)[:8]}" if options.tags else "")
    folder = release.workspace.scans / name
    contents = {
        "missing.csv": _csv_chunks(matrix, found.missing.ranked()),
        "suspect.csv": _csv_chunks(matrix, found.suspect.ranked()),
        "unreadable.csv": iter([spreadsheet.dumps([("path", "reason"), *unreadable], for_people=True)]),
    }
    for filename, content in contents.items():
        with files.draft(folder) as draft:
            with draft.open("wb") as file:
                file.writelines(content)
            files.publish(draft, folder / filename)
    counts = zip(matrix.tags, found.missing.counts.tolist(), found.suspect.counts.tolist(), strict=True)
    return Scan(
        release=release.number,
        missing=folder / "missing.csv",
        suspect=folder / "suspect.csv",
        scored=found.scored,
        extracted=len(found.extracted),
        unreadable=[BadImage(path=path, reason=reason) for path, reason in unreadable],
        top=options.top,
        tags={tag: FindingCounts(missing=missing, suspect=suspect) for tag, missing, suspect in counts},
    )


def _csv_chunks(matrix: LabelMatrix, findings: np.ndarray) -> Iterator[bytes]:
    yield spreadsheet.dumps([_HEADER], for_people=True)
    for at in range(0, len(findings), _ROWS_AT_ONCE):
        stop.check()
        some = findings[at : at + _ROWS_AT_ONCE]
        rows = [
            (
                *(matrix.tags[tag], matrix.paths[image], int(positive), f"{probability:.6f}", f"{threshold:.4f}"),
                "refit" if refitted else "head",
            )
            for (tag, image, positive, refitted, _, threshold), probability in zip(
                some.tolist(), metrics.probabilities(some["logit"]).tolist(), strict=True
            )
        ]
        yield spreadsheet.dumps(rows, for_people=True)
