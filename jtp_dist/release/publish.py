"""Write a release, and point `current` at it."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from jtp_dist import metrics
from jtp_dist.model.bases import ARCHITECTURES
from jtp_dist.model.extension import THRESHOLDS, Extension
from jtp_dist.release import figures
from jtp_dist.release.html import page
from jtp_dist.runtime import stop
from jtp_dist.storage import files, spreadsheet
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import (
    IMAGE_PATHS,
    REPORT,
    STATE,
    ImagePaths,
    ReleaseState,
    StoredRelease,
    checkpoint_name,
    extension_name,
)
from jtp_dist.workspace.report import Change, Report, TagReport


@dataclass(frozen=True, kw_only=True)
class ReleaseDraft:
    """A release that is decided, and not yet written."""

    state: ReleaseState  # `previous` and `changed_in` are filled in on publishing.
    heads: dict[str, Checkpoint]
    report: Report  # What happened. The heads' metrics are filled in on publishing.
    paths: Mapping[str, str]  # Of images, by hash.
    thumbnails: bool


def publish(workspace: Workspace, draft: ReleaseDraft, earlier: Sequence[StoredRelease]) -> Report:
    """Call it under the workspace's lock. `earlier` are releases to share files with, the current one first."""
    number, before = max(workspace.releases(), default=0) + 1, next(iter(earlier), None)
    tags = {name: _with_metrics(name, tag, draft, before) for name, tag in draft.report.tags.items()}
    removed = [name for name in before.state.heads if name not in draft.heads] if before else []
    quiet = not removed and all(tag.status != "promoted" for tag in tags.values())
    changed_in = before.state.changed_in if before and quiet else number
    state = draft.state.model_copy(update={"previous": before and before.number, "changed_in": changed_in})
    now = datetime.now(UTC).isoformat(timespec="seconds")
    report = draft.report.model_copy(
        update={"release": number, "time": now, "base": state.base.title, "tags": tags, "removed": removed}
    )
    held_out = (
        image for head in draft.heads.values() for s in ("validation", "test") for image in head.split(s).images
    )
    paths = {image: draft.paths.get(image, "") for image in sorted(set(held_out))}
    html = page.render(report, changed_in, draft.heads, paths, workspace if draft.thumbnails else None)
    documents = {
        STATE: state.dumps(),
        IMAGE_PATHS: ImagePaths(paths=paths).dumps(),
        REPORT: report.dumps(),
        "report.html": html,
    }
    with files.draft(workspace.release(number).parent) as folder:
        (folder / "extensions").mkdir(parents=True)
        shared = [release.path for release in earlier]
        _write(folder, _head_files(state, draft.heads), shared)
        _write(folder, [*_csv_files(state, draft.heads, paths), *documents.items()], shared)
        files.publish(folder, workspace.release(number))
    with files.draft(workspace.root) as link:
        link.symlink_to(workspace.release(number).relative_to(workspace.root))
        if workspace.current.is_dir() and not workspace.current.is_symlink():  # A copy that followed links made it.
            workspace.current.rename(workspace.root / f"current-before-{number:06d}")
        files.publish(link, workspace.current)
    return report


def _with_metrics(name: str, tag: TagReport, draft: ReleaseDraft, before: StoredRelease | None) -> TagReport:
    decision, head = draft.state.tags[name], draft.heads.get(name)
    warnings = [*decision.warnings, *tag.warnings]
    if head is None:
        return tag.model_copy(update={"warnings": warnings})
    thresholds = draft.state.listed[name].validation_thresholds
    now, change = figures.metrics_of(head, thresholds, decision.prevalence), None
    if tag.status == "promoted" and before and (replaced := before.checkpoint(name)):
        new, old = now.model_dump(), figures.metrics_of(replaced, thresholds).model_dump()
        change = Change(**{key: round(new[key] - old[key], 6) for key in Change.model_fields})
    facts = {
        "steps": head.candidate.steps,
        "extension": extension_name(name),
        "measured_on": figures.measured_split(head),
        "epoch": head.record.epoch,
        "start": head.candidate.start,
        "change": change,
        "warnings": warnings + figures.warnings_of(head),
    }
    splits = {split: head.split(split).counts for split in ("train", "validation", "test")}
    return tag.model_copy(update=dict(now) | splits | facts)


def _head_files(state: ReleaseState, heads: dict[str, Checkpoint]) -> Iterator[tuple[str, bytes]]:
    base = state.base
    architecture = ARCHITECTURES[base.architecture]
    for name, head in heads.items():
        split, export = head.split("validation"), state.listed[name]
        table = metrics.confusion(split.logits, split.labels, metrics.thresholds(THRESHOLDS))
        file = Extension(tag=name, category=export.category, implies=export.implies, head=head.head, validation=table)
        for version in architecture.extension_outputs:
            yield extension_name(name, version), file.dumps(version, architecture, base.title, base.attention_heads)
        yield checkpoint_name(name), head.dumps()


def _csv_files(
    state: ReleaseState, heads: dict[str, Checkpoint], paths: Mapping[str, str]
) -> Iterator[tuple[str, bytes]]:
    calibration: list[Sequence[object]] = [("tag", "threshold", "cti")]
    validation: list[Sequence[object]] = [("tag", "threshold", "tp", "fp", "tn", "fn")]
    scores: list[Sequence[object]] = [("tag", "path", "label", "logit")]
    for name, head in heads.items():
        split, count = head.split("validation"), state.listed[name].validation_thresholds
        threshold, cti = metrics.best_threshold(split.logits, split.labels, count)
        calibration.append((name, f"{threshold - 0.0001:.4f}", f"{cti:.4f}"))
        at = metrics.thresholds(count)
        table = metrics.confusion(split.logits, split.labels, at).tolist()
        validation += [(name, f"{level:.4f}", *row) for level, row in zip(at, table, strict=True)]
        rows = zip(split.images, split.labels.tolist(), split.logits.tolist(), strict=True)
        scores += [(name, paths[image], int(label), round(logit, 6)) for image, label, logit in rows]
    yield "calibration.csv", spreadsheet.dumps(calibration, for_people=False)
    yield "validation.csv", spreadsheet.dumps(validation, for_people=False)
    yield "scores.csv", spreadsheet.dumps(scores, for_people=True)


def _write(folder: Path, contents: Iterable[tuple[str, bytes]], shared: Sequence[Path]) -> None:
    for name, content in contents:
        stop.check()
        (folder / name).parent.mkdir(exist_ok=True)
        if not any(_linked(other / name, folder / name, content) for other in shared):
            (folder / name).write_bytes(content)


def _linked(old: Path, new: Path, content: bytes) -> bool:
    """The bytes are compared, so a file that was damaged since is not passed on."""
    if not old.exists() or old.stat().st_size != len(content) or files.read_bytes(old) != content:
        return False
    try:
        os.link(old, new)
    except OSError as error:
        if error.errno not in (*files.UNSUPPORTED, errno.EMLINK, errno.EXDEV):
            raise
        return False
    return True
