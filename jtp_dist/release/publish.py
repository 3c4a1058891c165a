"""Write a release, and point `current` at it."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.model.bases import ARCHITECTURES
from jtp_dist.model.extension import THRESHOLDS, Extension, provenance
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import Calibration, calibrate
from jtp_dist.release.html import page
from jtp_dist.runtime import stop
from jtp_dist.storage import files, spreadsheet
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import (
    IMAGE_PATHS,
    REPORT,
    STATE,
    Decision,
    ImagePaths,
    ReleaseState,
    StoredRelease,
    checkpoint_name,
    extension_folder,
    extension_name,
)
from jtp_dist.workspace.report import Change, HistoryEntry, Report, TagReport

_HISTORY_METRICS = {"precision", "recall", "average_precision", "cti"}
_LONGEST_HISTORY = 100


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
    calibrations = {name: calibrate(head, draft.state.listed[name]) for name, head in draft.heads.items()}
    tags = {
        name: _with_metrics(name, tag, draft, calibrations.get(name), before) for name, tag in draft.report.tags.items()
    }
    removed = [name for name in before.state.heads if name not in draft.heads] if before else []
    decisions = _with_history(workspace, draft.state.tags, tags, number)
    tags = {name: _with_origin(tag, decisions[name]) for name, tag in tags.items()}
    changed_in = before.state.changed_in if before and not removed and _serves_the_same(draft, before) else number
    state = draft.state.model_copy(
        update={"previous": before and before.number, "changed_in": changed_in, "tags": decisions}
    )
    now = datetime.now(UTC).isoformat(timespec="seconds")
    report = draft.report.model_copy(
        update={"release": number, "time": now, "base": state.base.title, "tags": tags, "removed": removed}
    )
    held_out = (image for head in draft.heads.values() for image in head.named_images)
    paths = {image: draft.paths.get(image, "") for image in sorted(set(held_out))}
    html = page.render(report, changed_in, draft.heads, paths, workspace if draft.thumbnails else None)
    documents = {
        STATE: state.dumps(),
        IMAGE_PATHS: ImagePaths(paths=paths).dumps(),
        REPORT: report.dumps(),
        "report.html": html,
    }
    with files.draft(workspace.release(number).parent) as folder:
        for version in ARCHITECTURES[state.base.architecture].extension_outputs:
            (folder / extension_folder(version)).mkdir(parents=True)
        shared = [release.path for release in earlier]
        _write(folder, _head_files(state, draft.heads, calibrations), shared)
        _write(folder, [*_csv_files(state, draft.heads, calibrations, paths), *documents.items()], shared)
        files.publish(folder, workspace.release(number))
    with files.draft(workspace.root) as link:
        link.symlink_to(workspace.release(number).relative_to(workspace.root))
        if workspace.current.is_dir() and not workspace.current.is_symlink():  # A copy that followed links made it.
            workspace.current.rename(workspace.root / f"current-before-{number:06d}")
        files.publish(link, workspace.current)
    return report


def _serves_the_same(draft: ReleaseDraft, before: StoredRelease) -> bool:
    """Whether every head is the one of the release before, with the same metadata and threshold."""
    promoted = any(tag.status == "promoted" for tag in draft.report.tags.values())
    same_settings = all(draft.state.listed[name] == before.state.listed.get(name) for name in draft.heads)
    same_metadata = (draft.state.base.title, draft.state.about) == (before.state.base.title, before.state.about)
    return not promoted and same_settings and same_metadata


def _with_history(
    workspace: Workspace, decisions: Mapping[str, Decision], tags: Mapping[str, TagReport], number: int
) -> dict[str, Decision]:
    """Add an entry to the history of each tag whose served head is not that of its last entry."""

    @cache
    def first_releases() -> dict[str, int]:
        """By tag key, for the heads of format 1, which kept no history."""
        releases = filter(None, (StoredRelease.open(workspace, earlier) for earlier in reversed(workspace.releases())))
        return {head: release.number for release in releases for head in release.state.heads.values()}

    updated = dict(decisions)
    for name, tag in tags.items():
        decision = decisions[name]
        if decision.head and tag.extension and [entry.head for entry in decision.history[-1:]] != [decision.head]:
            since = number if tag.status == "promoted" else first_releases().get(decision.head, number)
            entry = HistoryEntry(release=since, head=decision.head, **tag.model_dump(include=_HISTORY_METRICS))
            updated[name] = decision.model_copy(update={"history": [*decision.history[1 - _LONGEST_HISTORY :], entry]})
    return updated


def _with_origin(tag: TagReport, decision: Decision) -> TagReport:
    first = next((entry.release for entry in decision.history if entry.head == decision.head), None)
    origin = {
        "head_release": first,
        "head_reason": decision.reason,
        "waiting": decision.waiting,
        "history": decision.history,
    }
    return tag.model_copy(update=origin | {"standing": decision.standing if decision.head or decision.held else None})


def _with_metrics(
    name: str, tag: TagReport, draft: ReleaseDraft, calibration: Calibration | None, before: StoredRelease | None
) -> TagReport:
    decision, export = draft.state.tags[name], draft.state.listed[name]
    warnings = [*decision.warnings, *tag.warnings]
    if calibration is None:
        return tag.model_copy(update={"warnings": warnings, "built_in": export.built_in})
    head = draft.heads[name]
    sample = head_metrics.measured_sample(head, decision.prevalence)
    now = head_metrics.measure(sample, calibration.threshold)
    change = None
    if tag.status == "promoted" and before and (replaced := before.checkpoint(name)):
        replaced_sample = head_metrics.measured_sample(replaced, decision.prevalence)
        old = head_metrics.measure(replaced_sample, calibrate(replaced, export).threshold)
        change = Change(**{key: round(getattr(now, key) - getattr(old, key), 6) for key in Change.model_fields})
    facts = {
        "steps": head.candidate.steps,
        "extension": extension_name(name),
        "client_threshold": calibration.client_threshold,
        "built_in": export.built_in,
        "measured_on": head_metrics.measured_on(head),
        "epoch": head.record.epoch,
        "start": head.candidate.start,
        "change": change,
        "warnings": warnings + head_metrics.warnings_of(head, calibration, sample, now, draft.paths),
    }
    splits = {split: head.split(split).counts for split in ("train", "validation", "test")}
    return tag.model_copy(update=dict(now) | splits | facts)


def _head_files(
    state: ReleaseState, heads: Mapping[str, Checkpoint], calibrations: Mapping[str, Calibration]
) -> Iterator[tuple[str, bytes]]:
    base = state.base
    architecture = ARCHITECTURES[base.architecture]
    extra = provenance(dict(state.about), state.max_seqlen, base.sha256)
    for name, head in heads.items():
        export, table = state.listed[name], calibrations[name].table
        file = Extension(tag=name, category=export.category, implies=export.implies, head=head.head, validation=table)
        for version in state.extension_versions(name):
            yield (
                extension_name(name, version),
                file.dumps(version, architecture, base.title, base.attention_heads, extra),
            )
        yield checkpoint_name(name), head.dumps()


def _csv_files(
    state: ReleaseState,
    heads: Mapping[str, Checkpoint],
    calibrations: Mapping[str, Calibration],
    paths: Mapping[str, str],
) -> Iterator[tuple[str, bytes]]:
    thresholds: list[Sequence[object]] = [("tag", "threshold", "cti")]
    validation: list[Sequence[object]] = [("tag", "threshold", "tp", "fp", "tn", "fn")]
    scores: list[Sequence[object]] = [("tag", "path", "label", "logit")]
    for name, head in heads.items():
        sample, threshold = calibrations[name].sample, calibrations[name].threshold
        tp, fp, _, fn = sample.table_at(np.array([threshold]))[0]
        thresholds.append((name, f"{max(threshold - 0.0001, 0):.4f}", f"{tp / (tp + fp + fn):.4f}"))
        count = state.listed[name].validation_thresholds
        table = calibrations[name].table if count == THRESHOLDS else sample.table(count)
        validation += [
            (name, f"{at:.4f}", *row) for at, row in zip(metrics.thresholds(count), table.tolist(), strict=True)
        ]
        split = head.split("validation")
        rows = zip(split.images, split.labels.tolist(), split.logits.tolist(), strict=True)
        scores += [(name, paths[image], int(label), round(logit, 6)) for image, label, logit in rows]
    yield "calibration.csv", spreadsheet.dumps(thresholds, for_people=False)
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
