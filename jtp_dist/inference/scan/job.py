"""The steps of a scan, on any number of ranks: read the labels, extract what is missing, score, and write the lists."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.costs import advice_on_bits, balance, cache_bytes, extraction_costs, patch_counts
from jtp_dist.inference.published import ServedHeads
from jtp_dist.inference.scan.findings import Findings, RankResult
from jtp_dist.inference.scan.work import ScanWork, write_work
from jtp_dist.launchers.torchrun import enter_workspace
from jtp_dist.library.catalog import Catalog
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.runtime import progress, stop
from jtp_dist.runtime.world import World
from jtp_dist.stages.checks import check_disk
from jtp_dist.storage import files, spreadsheet
from jtp_dist.storage.documents import FrozenModel, digest
from jtp_dist.workspace.library import read_library
from jtp_dist.workspace.listed_tags import listed_tags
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
        folder, tags, roots = world.first(lambda: _prepare(published, options, world.size, held))
        work = world.own(lambda: ScanWork(folder, tags, roots))
        scanner = world.own(lambda: Scanner(published, work, local))
        for unavailable in world.each(lambda: scanner.fill(world.rank)):
            scanner.skip(unavailable)
        results = world.each(lambda: scanner.scan(world.rank, world.size, options.top))
        return world.first(lambda: _write(published, work, results, options))


def _tags_to_scan(published: ServedHeads, options: ScanOptions) -> list[Tag]:
    """Return the tags' settings, which define their labels. A tag that has left the manifest cannot be scanned."""
    listed = listed_tags(published.manifest, published.release)
    if dropped := [name for name in published.tags if name not in listed]:
        problem = f"the manifest no longer lists these tags of release {published.release.number}: {', '.join(dropped)}"
        if options.tags or len(dropped) == len(published.tags):
            raise InputError(f"{problem}. List them again, or run the manifest first.")
        log.warning("%s; they are not scanned", problem)
    return [listed[name] for name in published.tags if name in listed]


def _prepare(
    published: ServedHeads, options: ScanOptions, ranks: int, held: ExitStack
) -> tuple[Path, list[str], list[Path]]:
    """Read the sources, and write the ranks' work into a folder that lasts as long as `held`.

    Returns that folder, the tags and the sources' roots.
    """
    tags = _tags_to_scan(published, options)
    library = read_library(published.manifest, tags)
    for warning in library.warnings:
        log.warning("%s", warning)
    extractors = _share_extraction(published, library.catalog, ranks)
    log.info("scanning %d images for %d tags", len(extractors), len(tags))

    def trained_on(tag: str) -> list[str]:
        return published.checkpoint(tag).split("train").images if options.refit else []

    folder = held.enter_context(files.draft(published.release.workspace.scans))
    folder.mkdir()
    write_work(folder, library, tags, trained_on, extractors)
    return folder, [tag.name for tag in tags], [source.root for source in library.sources]


def _share_extraction(published: ServedHeads, catalog: Catalog, ranks: int) -> np.ndarray:
    """The rank that must extract each image, or -1. It also tells `prune` to keep the images' features."""
    workspace = published.release.workspace
    sizes = published.base.sizes
    store = published.feature_store(published.manifest.cache.bits)
    missing = catalog.images.search.numbers(raw_hashes(store.missing(catalog.hashes)))
    patches = patch_counts(catalog.shapes[missing].tolist(), published.max_seqlen)
    needed = cache_bytes(patches, sizes, store.bits)
    log.info("%d images need extracting, which adds %.0f MiB to the cache", len(missing), needed / 2**20)
    check_disk(workspace, needed, advice_on_bits(patches, sizes, store.bits, shutil.disk_usage(workspace.cache).free))
    workspace.register_with_cache()
    record = ScanRecord(release=published.release.number, feature_key=store.folder.name, images=catalog.hashes)
    record.write(workspace.scan_record)
    extractors = np.full(len(catalog.images), -1, np.int32)
    extractors[missing] = balance(extraction_costs(patches, sizes.width), ranks)
    return extractors


def _write(published: ServedHeads, work: ScanWork, results: Sequence[RankResult], options: ScanOptions) -> Scan:
    release = published.release
    scored = sum(result.scored for result in results)
    if not scored:
        raise InputError(f"none of the sources' {len(work)} images can be read. Check their disk.")
    unreadable = sorted(item for result in results for item in result.unreadable.items())
    found = Findings.empty(len(work.tags), options.top)
    for result in results:
        found.merge(result.findings)
    # A scan of a few tags does not replace one of all.
    name = release.path.name + (f"-{digest(work.tags)[:8]}" if options.tags else "")
    folder = release.workspace.scans / name
    contents = {
        "missing.csv": _csv_chunks(work, found.missing.ranked()),
        "suspect.csv": _csv_chunks(work, found.suspect.ranked()),
        "unreadable.csv": iter([spreadsheet.dumps([("path", "reason"), *unreadable], for_people=True)]),
    }
    for filename, content in contents.items():
        with files.draft(folder) as draft:
            with draft.open("wb") as file:
                file.writelines(content)
            files.publish(draft, folder / filename)
    counts = zip(work.tags, found.missing.counts.tolist(), found.suspect.counts.tolist(), strict=True)
    return Scan(
        release=release.number,
        missing=folder / "missing.csv",
        suspect=folder / "suspect.csv",
        scored=scored,
        extracted=sum(result.extracted for result in results),
        unreadable=[BadImage(path=path, reason=reason) for path, reason in unreadable],
        top=options.top,
        tags={tag: FindingCounts(missing=missing, suspect=suspect) for tag, missing, suspect in counts},
    )


def _csv_chunks(work: ScanWork, findings: np.ndarray) -> Iterator[bytes]:
    yield spreadsheet.dumps([_HEADER], for_people=True)
    for at in range(0, len(findings), _ROWS_AT_ONCE):
        stop.check()
        some = findings[at : at + _ROWS_AT_ONCE]
        rows = [
            (
                *(work.tags[tag], work.path(image), int(positive), f"{probability:.6f}", f"{threshold:.4f}"),
                "refit" if refitted else "head",
            )
            for (tag, image, positive, refitted, _, threshold), probability in zip(
                some.tolist(), metrics.probabilities(some["logit"]).tolist(), strict=True
            )
        ]
        yield spreadsheet.dumps(rows, for_people=True)
