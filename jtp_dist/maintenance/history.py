"""What each release did, and the heads that each tag has had. It only reads, and takes no lock."""

from collections import defaultdict
from collections.abc import Sequence

from jtp_dist.errors import InputError
from jtp_dist.maintenance.live_set import readable
from jtp_dist.manifest.chosen_tags import choose_names
from jtp_dist.manifest.settings import Manifest
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import REPORT, STATE, ReleaseState
from jtp_dist.workspace.report import HISTORY_METRICS, HistoryEntry, Report, TagReport

EVENTS = ("promoted", "restored", "pinned", "adjusted", "held", "weak", "failed", "removed")


class ReleaseSummary(FrozenModel):
    release: int
    time: str | None  # None if its report cannot be read.
    events: dict[str, list[str]]  # The tags to which each of EVENTS happened.
    new_metadata: bool  # Whether it serves the same heads with another category, threshold or the like.
    damaged: list[str]  # What is wrong with its files.


class ServedHead(FrozenModel):
    """A head's metrics when it began to be served."""

    release: int
    precision: float
    recall: float
    average_precision: float
    cti: float
    in_library: bool = True  # Format 1 measured the held-out images as they were, rich in positives.
    why: str | None = None  # None if only a pruned or damaged release knew.


class History(FrozenModel):
    current: int | None  # None if the link is lost.
    releases: list[ReleaseSummary]  # Oldest first. A number that is missing was pruned.
    tags: dict[str, list[ServedHead]]


def history(manifest: Manifest, tags: Sequence[str] = ()) -> History:
    workspace = Workspace.of(manifest)
    if not (numbers := workspace.releases()):
        raise InputError(f"{workspace.root} has no release yet. Run the manifest first.")
    releases = []
    heads = defaultdict[str, dict[int, ServedHead]](dict, {tag.name: {} for tag in manifest.tags})
    for number in numbers:
        folder = workspace.release(number)
        report = readable(Report.read, folder / REPORT)
        state = readable(ReleaseState.read, folder / STATE)
        unread = [name for name, found in ((REPORT, report), (STATE, state)) if found is None]
        damaged = [f"{name} is {'damaged' if (folder / name).exists() else 'missing'}" for name in unread]
        releases.append(_summary(number, report, state, damaged))
        # Each file carries the earlier heads forward, so either one outlasts pruning and the other's damage.
        for name, decision in state.tags.items() if state else ():
            _add_entries(heads[name], decision.history, None if decision.held or decision.pinned else decision.reason)
        for name, entries in state.former.items() if state else ():
            _add_entries(heads[name], entries, None)
        for name, tag in report.tags.items() if report else ():
            _add_reported(heads[name], tag, number)
    names = choose_names(tags, list(heads))
    current = workspace.current.resolve()
    return History(
        current=next((number for number in numbers if workspace.release(number).resolve() == current), None),
        releases=[_only(release, names) if tags else release for release in releases],
        tags={name: [head for _, head in sorted(heads[name].items())] for name in names},
    )


def _summary(number: int, report: Report | None, state: ReleaseState | None, damaged: list[str]) -> ReleaseSummary:
    events: dict[str, list[str]] = {event: [] for event in EVENTS}
    if report:
        events["removed"] = report.removed
        for name, tag in report.tags.items():
            if tag.is_news:  # A rollback has no plan, and in format 1 nothing else marks it.
                events[tag.badge if report.plan else "restored"].append(name)
    new_heads = any(events[event] for event in ("promoted", "restored", "pinned", "weak", "removed"))
    return ReleaseSummary(
        release=number,
        time=report.time if report else None,
        events=events,
        new_metadata=bool(report and state and state.previous and state.changed_in == number and not new_heads),
        damaged=damaged,
    )


def _add_entries(heads: dict[int, ServedHead], entries: Sequence[HistoryEntry], why_last: str | None) -> None:
    for entry in entries:
        known = heads.get(entry.release)
        why = (known.why if known else None) or (why_last if entry is entries[-1] else None)
        if not known or not known.in_library or why != known.why:
            heads[entry.release] = ServedHead(
                release=entry.release, why=why, **entry.model_dump(include=HISTORY_METRICS)
            )


def _add_reported(heads: dict[int, ServedHead], tag: TagReport, number: int) -> None:
    _add_entries(heads, tag.history, None)
    promoted = tag.status == "promoted" or (tag.status == "weak" and tag.head_release == number)
    if promoted or (tag.extension and not heads):  # Format 1 does not say where an older head began.
        heads[number] = ServedHead(
            release=number,
            in_library=tag.measured is not None,
            why=(tag.head_reason or tag.why) if promoted else None,
            **tag.model_dump(include=HISTORY_METRICS),
        )


def _only(release: ReleaseSummary, names: Sequence[str]) -> ReleaseSummary:
    events = {event: [name for name in tags if name in names] for event, tags in release.events.items()}
    return release.model_copy(update={"events": events})
