"""Write each head's part of a release: its files, its rows of the tables, and what the report says of it.

Calibrating a head takes tens of milliseconds. So a release keeps a summary of each, and the next release takes over the
part of a head for which nothing has changed. It goes by checksums, so a file that was damaged since is not passed on.
"""

import errno
import filecmp
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from pydantic import Field

from jtp_dist import metrics
from jtp_dist.library.image_table import HashSearch, raw_hashes
from jtp_dist.model.bases import ARCHITECTURES
from jtp_dist.model.extension import THRESHOLDS, Extension, provenance
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import Calibration, calibrate, calibration_row
from jtp_dist.release.html import page
from jtp_dist.release.weak import why_weak
from jtp_dist.runtime import stop
from jtp_dist.storage import files, spreadsheet, tensorfile
from jtp_dist.storage.documents import Document, FrozenModel, digest
from jtp_dist.version import VERSION
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.releases import ReleaseState, StoredRelease, checkpoint_name, extension_name
from jtp_dist.workspace.report import TagReport

SUMMARIES = "summaries.json"
_SUMMARY_VERSION = 4  # Raise it when the same head would get other files, rows, metrics or details.
_TABLES = {
    "calibration.csv": b"tag,threshold,cti\n",
    "validation.csv": b"tag,threshold,tp,fp,tn,fn\n",
    "scores.csv": b"tag,path,label,logit\n",
}
_ANY_PREVALENCE = "any"  # For a head that recorded its library. Format 1 did not, and is measured at today's.


class HeadSummary(FrozenModel):
    key: str  # A digest of all that the rest follows from, apart from the paths of its images.
    report: dict[str, Any]  # The fields of its TagReport that describe the head.
    details: dict[str, Any]  # For the page.
    extensions: dict[str, str]  # Each file's checksum.
    rows: list[tuple[int, str]]  # For each table, the bytes and the checksum of its rows.
    training_images: list[str] = Field(alias="copies")  # Those that a warning or the page may name.
    unfit: bool = False  # Whether the head is weak, unless its release must serve it.

    def is_served_rightly(self, must_serve: bool) -> bool:
        return bool(self.extensions) == (must_serve or not self.unfit)


class HeadSummaries(Document):
    tags: dict[str, HeadSummary]  # In the order of the tables' rows.


@dataclass(frozen=True)
class WrittenHeads:
    summaries: dict[str, HeadSummary]
    paths: dict[str, str]  # Of the images that the heads name, by hash and in that order.


def write_heads(
    folder: Path,
    state: ReleaseState,
    checkpoints: Mapping[str, Path],
    paths: Mapping[str, str],
    earlier: Sequence[StoredRelease],
    must_serve: Collection[str],
) -> WrittenHeads:
    """`earlier` are releases to share files with, the current one first. The tags `must_serve` are never weak."""
    shared = [release.path for release in earlier]
    before = _Carrier(earlier[0], paths) if earlier else None
    base = state.base
    common = digest(VERSION, _SUMMARY_VERSION, base.key, base.title, base.sha256, state.max_seqlen, dict(state.about))
    summaries = {}
    named: dict[str, str] = {}
    with _tables(folder, shared) as tables:
        for name, path in checkpoints.items():
            stop.check()
            content = files.read_bytes(path)
            prevalence = state.tags[name].prevalence
            inputs = common, _checksum(content), dict(state.listed[name])
            keys = digest(inputs, _ANY_PREVALENCE), digest(inputs, prevalence)
            if before and (carried := before.carry(name, keys, name in must_serve, content, folder)):
                summaries[name], rows = carried
            else:
                head = Checkpoint.read(path)
                images = head.named_images + page.shown_images(head)
                named |= {image: paths.get(image, "") for image in images if image not in named}
                key = keys[0] if head.record.library else keys[1]
                summaries[name], rows = _write_head(folder, state, name, head, key, name in must_serve, named, shared)
            write_or_link(folder, checkpoint_name(name), content, shared)
            for table, own in zip(tables, rows, strict=True):
                table.write(own)
    write_or_link(folder, SUMMARIES, HeadSummaries(tags=summaries).dumps(), shared)
    return WrittenHeads(summaries, dict(sorted((named | (before.carried_paths() if before else {})).items())))


def _write_head(
    folder: Path,
    state: ReleaseState,
    name: str,
    head: Checkpoint,
    key: str,
    must_serve: bool,
    paths: Mapping[str, str],
    shared: Sequence[Path],
) -> tuple[HeadSummary, list[bytes]]:
    export = state.listed[name]
    calibration = calibrate(head, export)
    report = _describe(name, head, calibration, state.tags[name].prevalence, paths)
    weak_because = why_weak(report, calibration, export)
    count = export.validation_thresholds
    table = calibration.table if count == THRESHOLDS else calibration.sample.table(count)
    calibration_rows, validation_rows, scores = _rows(name, head, calibration, table, paths)
    checksums = {}
    if weak_because and not must_serve:
        report = report.model_copy(update={"status": "weak", "reason": weak_because, "extension": None})
        rows = [b"", b"", scores]  # Clients read the first two tables.
    else:
        rows = [calibration_rows, validation_rows, scores]
        for file, content in extension_files(name, head.head, calibration.table, state):
            write_or_link(folder, file, content, shared)
            checksums[file] = _checksum(content)
    summary = HeadSummary(
        key=key,
        report=report.model_dump(exclude_unset=True),
        details=page.head_details(report, head, table),
        extensions=checksums,
        rows=[(len(own), _checksum(own)) for own in rows],
        training_images=[copy for _, copy in head.record.near_duplicate_pairs] + page.shown_images(head),
        unfit=weak_because is not None,
    )
    return summary, rows


def extension_files(tag: str, head: np.ndarray, table: np.ndarray, state: ReleaseState) -> Iterator[tuple[str, bytes]]:
    """The name and the content of a head's extension for each client."""
    base = state.base
    export = state.listed[tag]
    extension = Extension(tag=tag, category=export.category, implies=export.implies, head=head, validation=table)
    extra = provenance(dict(state.about), state.max_seqlen, base.sha256)
    for version in state.extension_versions(tag):
        content = extension.dumps(version, ARCHITECTURES[base.architecture], base.title, base.attention_heads, extra)
        yield extension_name(tag, version), content


def _describe(
    name: str, head: Checkpoint, calibration: Calibration, prevalence: float | None, paths: Mapping[str, str]
) -> TagReport:
    sample = head_metrics.measured_sample(head, calibration, prevalence)
    measured = head_metrics.measure(sample, calibration.threshold)
    return TagReport(
        status="unchanged",
        steps=head.candidate.steps,
        extension=extension_name(name),
        client_threshold=calibration.client_threshold,
        measured_on=head_metrics.measured_on(head),
        epoch=head.record.epoch,
        start=head.candidate.start,
        warnings=head_metrics.warnings_of(head, calibration, sample, measured, paths),
        train=head.split("train").counts,
        validation=head.split("validation").counts,
        test=head.split("test").counts,
        **dict(measured),
    )


def _rows(
    name: str, head: Checkpoint, calibration: Calibration, table: np.ndarray, paths: Mapping[str, str]
) -> list[bytes]:
    """The head's rows of each of _TABLES. `table` has the counts of the second."""
    thresholds = metrics.thresholds(len(table))
    validation = [(name, f"{at:.4f}", *row) for at, row in zip(thresholds, table.tolist(), strict=True)]
    split = head.split("validation").drawn
    scored = zip(split.images, split.labels.tolist(), split.logits.tolist(), strict=True)
    scores = [(name, paths[image], int(label), round(logit, 6)) for image, label, logit in scored]
    return [
        spreadsheet.dumps([calibration_row(name, calibration.threshold, calibration.cti)], for_people=False),
        spreadsheet.dumps(validation, for_people=False),
        spreadsheet.dumps(scores, for_people=True),
    ]


@contextmanager
def _tables(folder: Path, shared: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Open the tables for their rows, which can be a gigabyte. One that ends up as an earlier release's is shared."""
    with ExitStack() as opened:
        tables: list[BinaryIO] = [opened.enter_context((folder / name).open("wb")) for name in _TABLES]
        for table, header in zip(tables, _TABLES.values(), strict=True):
            table.write(header)
        yield tables
    for name, release in itertools.product(_TABLES, shared):
        is_equal = partial(filecmp.cmp, release / name, folder / name, shallow=False)
        if (release / name).exists() and files.retried(is_equal, release / name):
            with files.draft(folder) as linked:
                if _link(release / name, linked):
                    linked.replace(folder / name)


class _Carrier:
    """Takes heads' parts over from the release before."""

    def __init__(self, release: StoredRelease, paths: Mapping[str, str]) -> None:
        stored = HeadSummaries.read_if_intact(release.path / SUMMARIES)
        self._release = release
        self._summaries = stored.tags if stored else {}
        sizes = [[len(header) for header in _TABLES.values()]]
        sizes += [[size for size, _ in summary.rows] for summary in self._summaries.values()]
        self._starts = dict(zip(self._summaries, np.cumsum(sizes, 0).tolist(), strict=False))
        self._unmoved = {image: path for image, path in sorted(release.paths.items()) if paths.get(image, "") == path}
        self._search = HashSearch(raw_hashes(self._unmoved))
        self._named = np.zeros(len(self._unmoved), bool)

    def carry(
        self, name: str, keys: Sequence[str], must_serve: bool, checkpoint: bytes, folder: Path
    ) -> tuple[HeadSummary, list[bytes]] | None:
        """If the head's part is intact and up to date, put its extensions in `folder` and return the rest."""
        summary = self._summaries.get(name)
        if summary is None or summary.key not in keys or not summary.is_served_rightly(must_serve):
            return None
        arrays, _ = tensorfile.views(checkpoint)
        held_out = arrays["validation.images"], arrays["test.images"]
        images = np.concatenate([*held_out, raw_hashes(summary.training_images)])
        if ((numbers := self._search.numbers(images)) < 0).any():
            return None
        old = self._release.path
        with suppress(FileNotFoundError):
            extensions = {file: files.read_bytes(old / file) for file in summary.extensions}
            spans = zip(_TABLES, self._starts[name], summary.rows, strict=True)
            rows = [bytes(files.read_range(old / table, start, size)) for table, start, (size, _) in spans]
            wanted = [*summary.extensions.values(), *(checksum for _, checksum in summary.rows)]
            if [_checksum(content) for content in (*extensions.values(), *rows)] == wanted:
                for file, content in extensions.items():
                    if not _link(old / file, folder / file):
                        (folder / file).write_bytes(content)
                self._named[numbers] = True
                return summary, rows
        return None

    def carried_paths(self) -> dict[str, str]:
        return dict(itertools.compress(self._unmoved.items(), self._named))


def write_or_link(folder: Path, name: str, content: bytes, shared: Sequence[Path]) -> None:
    """Link to a file of the `shared` releases that has these bytes, so that a damaged one is not passed on."""
    for old in (release / name for release in shared):
        is_same = old.exists() and old.stat().st_size == len(content) and files.read_bytes(old) == content
        if is_same and _link(old, folder / name):
            return
    (folder / name).write_bytes(content)


def _link(old: Path, new: Path) -> bool:
    """False if the disk cannot make this link."""
    try:
        os.link(old, new)
    except OSError as error:
        if error.errno not in (*files.UNSUPPORTED, errno.EMLINK, errno.EXDEV):
            raise
        return False
    return True


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
