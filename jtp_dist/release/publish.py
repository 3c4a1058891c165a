"""Write a release, and point `current` at it."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from jtp_dist.errors import InputError
from jtp_dist.model.bases import ARCHITECTURES
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import calibrate
from jtp_dist.release.heads import WrittenHeads, write_heads, write_or_link
from jtp_dist.release.html import page
from jtp_dist.storage import files
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import ExportSettings
from jtp_dist.workspace.releases import (
    CHECKPOINTS,
    IMAGE_PATHS,
    REPORT,
    STATE,
    Decision,
    ImagePaths,
    ReleaseState,
    StoredRelease,
    extension_folder,
)
from jtp_dist.workspace.report import HISTORY_METRICS, HistoryEntry, MetricsChange, Report, TagReport

log = logging.getLogger(__name__)

_LONGEST_HISTORY = 100
# The figures of a tag's row, each with the format in which people see it.
_SHOWN = {"threshold": ".4g", "precision": ".2f", "recall": ".2f", "average_precision": ".2f", "cti": ".2f"}


@dataclass(frozen=True, kw_only=True)
class ReleaseDraft:
    """A release that is decided, and not yet written."""

    state: ReleaseState  # `previous`, `changed_in` and the histories are filled in on publishing.
    heads: dict[str, Path]  # Each head's checkpoint. They are read one at a time.
    report: Report  # What happened. The heads' metrics are filled in on publishing.
    paths: Mapping[str, str]  # Of images, by hash.
    thumbnails: bool


def publish(workspace: Workspace, draft: ReleaseDraft, earlier: Sequence[StoredRelease]) -> Report:
    """Call it under the workspace's lock. `earlier` are releases to share files with, the current one first."""
    began = time.monotonic()
    number = max(workspace.releases(), default=0) + 1
    with files.draft(workspace.release(number).parent) as folder:
        versions = ARCHITECTURES[draft.state.base.architecture].extension_outputs
        for name in (CHECKPOINTS, *map(extension_folder, versions)):
            (folder / name).mkdir(parents=True)
        heads = write_heads(folder, draft.state, draft.heads, draft.paths, earlier, _must_serve(draft))
        state, report = _complete(workspace, draft, heads, number, next(iter(earlier), None))
        seconds = round(report.gather_seconds + time.monotonic() - began, 3)
        report = report.model_copy(update={"gather_seconds": seconds})
        details = {name: summary.details for name, summary in heads.summaries.items()}
        html = page.render(report, state.changed_in, details, heads.paths, workspace if draft.thumbnails else None)
        documents = {
            STATE: state.dumps(),
            IMAGE_PATHS: ImagePaths(paths=heads.paths).dumps(),
            REPORT: report.dumps(),
            "report.html": html,
        }
        for name, content in documents.items():
            write_or_link(folder, name, content, [release.path for release in earlier])
        files.publish(folder, workspace.release(number))
    with files.draft(workspace.root) as link:
        link.symlink_to(workspace.release(number).relative_to(workspace.root))
        if workspace.current.is_dir() and not workspace.current.is_symlink():  # A copy that followed links made it.
            workspace.current.rename(workspace.root / f"current-before-{number:06d}")
        files.publish(link, workspace.current)
    return report


def _must_serve(draft: ReleaseDraft) -> set[str]:
    """A pin or a rollback asks for what an earlier release served, whatever the heads' precision."""
    is_rollback = draft.report.plan is None
    decisions = draft.state.tags
    return {name for name in draft.state.served if is_rollback or decisions[name].pinned or decisions[name].restored}


def _complete(
    workspace: Workspace, draft: ReleaseDraft, heads: WrittenHeads, number: int, before: StoredRelease | None
) -> tuple[ReleaseState, Report]:
    """Add to the draft's state and report what follows from the heads, and from the release before."""
    first_releases = cache(partial(_first_releases, workspace))
    histories = before.state.histories if before else {}
    report_before = before and _report_if_readable(before)
    decisions = {
        name: decision.model_copy(update={"history": histories.get(name, [])})
        for name, decision in draft.state.tags.items()
    }
    tags = {}
    for name, happened in draft.report.tags.items():
        decision = decisions[name]
        of_head = heads.summaries[name].report if name in heads.summaries else {}
        promoted = happened.status == "promoted"
        learnt: dict[str, Any] = {"weak": of_head.get("status") == "weak"}
        if happened.status == "failed":
            learnt["failure"] = number, happened.reason
        if decision.head and of_head and [entry.head for entry in decision.history[-1:]] != [decision.head]:
            since = number if promoted else first_releases().get(decision.head, number)
            entry = HistoryEntry(release=since, head=decision.head, **{key: of_head[key] for key in HISTORY_METRICS})
            learnt["history"] = [*decision.history, entry][-_LONGEST_HISTORY:]
        decisions[name] = decision.model_copy(update=learnt)
        replaced = before.checkpoint(name) if before and promoted and of_head else None
        tags[name] = _tag_report(happened, of_head, decisions[name], draft.state.listed[name], replaced)
        if happened.status == "unchanged" and report_before and name in report_before.tags:
            tags[name] = _with_adjustment(tags[name], report_before.tags[name])
    former = {name: history for name, history in histories.items() if name not in decisions}
    state = draft.state.model_copy(update={"previous": before and before.number, "tags": decisions, "former": former})
    served = state.served
    removed = [name for name in before.state.served if name not in served] if before else []
    changed_in = before.state.changed_in if before and _has_the_same_heads(state, draft.report, before) else number
    state = state.model_copy(update={"changed_in": changed_in})
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return state, draft.report.model_copy(
        update={"release": number, "time": now, "base": state.base.title, "tags": tags, "removed": removed}
    )


def _has_the_same_heads(state: ReleaseState, happened: Report, before: StoredRelease) -> bool:
    """Whether every head is the one of the release before, with the same metadata and threshold."""
    promoted = any(tag.status == "promoted" for tag in happened.tags.values())
    same_heads = (state.heads, state.served) == (before.state.heads, before.state.served)
    same_settings = all(state.listed[name] == before.state.listed.get(name) for name in state.heads)
    same_metadata = (state.base.title, state.about) == (before.state.base.title, before.state.about)
    return not promoted and same_heads and same_settings and same_metadata


def _report_if_readable(release: StoredRelease) -> Report | None:
    """A report has no checksum, so a damaged name looks like a newer version's field. Neither may stop a release."""
    try:
        return files.if_intact(Report.read, release.path / REPORT)
    except InputError:
        log.warning("the report of release %d cannot be read, so no figure is compared with it", release.number)
        return None


def _first_releases(workspace: Workspace) -> dict[str, int]:
    """By tag key, for the heads of format 1, which kept no history."""
    releases = filter(None, (StoredRelease.open(workspace, earlier) for earlier in reversed(workspace.releases())))
    return {head: release.number for release in releases for head in release.state.heads.values()}


def _tag_report(
    happened: TagReport,
    of_head: dict[str, Any],
    decision: Decision,
    export: ExportSettings,
    replaced: Checkpoint | None,
) -> TagReport:
    """Join what happened to a tag in this release, its head's figures, and where that head comes from."""
    own: dict[str, Any] = {
        "status": happened.status,
        "reason": happened.reason,
        "warnings": [*decision.warnings, *happened.warnings, *of_head.get("warnings", ())],
        "built_in": export.built_in,
        "standing": decision.standing if decision.head or decision.held else None,
        "head_release": next((entry.release for entry in decision.history if entry.head == decision.head), None),
        "head_reason": decision.reason,
        "waiting": decision.waiting,
        "history": decision.history,
    }
    if decision.failure:
        release, reason = decision.failure
        own |= {"status": "failed", "reason": reason, "failed_in": None if happened.status == "failed" else release}
        if decision.weak:
            own["warnings"].append(f"its earlier head is weak, and not served: {of_head['reason']}")
    elif decision.weak:
        own |= {"status": "weak", "reason": of_head["reason"]}
    if replaced:
        calibration = calibrate(replaced, export)
        sample = head_metrics.measured_sample(replaced, calibration, decision.prevalence)
        old = head_metrics.measure(sample, calibration.threshold)
        own["change"] = {key: round(of_head[key] - getattr(old, key), 6) for key in MetricsChange.model_fields}
    return TagReport.model_validate(dict(happened) | of_head | own)


def _with_adjustment(tag: TagReport, before: TagReport) -> TagReport:
    """Say what has moved for a head that was not trained again, as a new threshold makes it."""
    if not (tag.has_head and before.has_head):
        return tag
    moved = []
    for name, shown in _SHOWN.items():
        old, new = format(getattr(before, name), shown), format(getattr(tag, name), shown)
        if old != new:
            moved.append(f"{name} {old} to {new}")
    if bool(tag.extension) != bool(before.extension):
        moved.append("an extension now" if tag.extension else "no extension now")
    if not moved:
        return tag
    change = {key: round(getattr(tag, key) - getattr(before, key), 6) for key in MetricsChange.model_fields}
    return tag.model_copy(update={"why": f"the same head, with {', '.join(moved)}", "change": MetricsChange(**change)})
