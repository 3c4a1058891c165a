"""Find the files and features that a workspace still needs. prune may delete the rest. Nothing here writes.

A file that cannot be read proves nothing, so all that it might have named is spared until a run has replaced it.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from jtp_dist.errors import Damaged, InputError
from jtp_dist.features.samples import FULL
from jtp_dist.maintenance.rollback import last_different
from jtp_dist.storage import files
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.paths import Workspace, WorkspaceMarker
from jtp_dist.workspace.plans import GatherRecord, Plan, PlanFolder, PlanningRecord
from jtp_dist.workspace.records import ScanRecord
from jtp_dist.workspace.releases import IMAGE_PATHS, STATE, ImagePaths, ReleaseState, StoredRelease, checkpoint_name
from jtp_dist.workspace.selections import Selection

T = TypeVar("T")

# An unfinished plan may still wait in a queue after a newer one is published, but no longer than this.
ABANDONED_SECONDS = 7 * 24 * 3600
RUN_AGAIN = "Run the manifest, and then prune again"
_NAMED_BY_A_PLAN = ("selection", "run", "vector folder", "cache")


@dataclass
class LiveSet:
    root: Path
    paths: set[Path] = field(default_factory=set)  # Releases, plans, selections, runs, thumbnails and review's files.
    images: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # Image hashes, by feature key.
    bits: int = 0  # The width that its features must keep.
    sets_bits: bool = False  # Whether its last plan's manifest asked for that width.
    busy: bool = False  # Whether a part of a plan is running.
    spared: set[str] = field(default_factory=set)  # The kinds of which nothing may be deleted.
    problems: list[str] = field(default_factory=list)  # What could not be read, what that spares, and how to recover.

    def spare(self, kinds: Collection[str], problem: str) -> None:
        self.spared.update(kinds)
        self.problems.append(problem)


def readable(read: Callable[[Path], T], path: Path) -> T | None:
    """Read a stored file. Return None, and leave the message to the caller, if the file is lost or damaged."""
    try:
        return read(path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, Damaged):
        return None


def live_set_of(workspace: Workspace, keep: int, pinned: Collection[int] = (), bits: int | None = None) -> LiveSet:
    """Collect what the kept releases, the current heads, the plans in use and the last scan need.

    `bits` is the manifest's. For another workspace, whose manifest is unknown, its last release stands in.
    Raises InputError if the current release cannot be read, since anything might then be needed.
    """
    WorkspaceMarker.read_if_intact(workspace.marker)  # This refuses the workspace of a newer version.
    current = _current(workspace)
    live = LiveSet(workspace.root, bits=bits or (current.state.bits if current else 0))
    if current:
        for number in _kept_releases(current, keep, pinned):
            _add_release(live, workspace, number)
        _add_heads(live, current)
    _add_plans(live, workspace, current)
    _add_scan(live, workspace, current)
    return live


def _current(workspace: Workspace) -> StoredRelease | None:
    """The release that `current` leads to, and never an earlier one in its place. None before the first release."""
    name = workspace.current.readlink().name if workspace.current.is_symlink() else ""
    if name.isdecimal():
        path = workspace.release(int(name)) / STATE
        if state := readable(ReleaseState.read, path):
            return StoredRelease(workspace, int(name), state)
        problem = f"{path} is lost or damaged"
    elif name or workspace.releases() or any(folder.gathered.exists() for folder in _plan_folders(workspace)):
        problem = f"{workspace.current} is not a link to a release"
    else:
        return None
    raise InputError(f"{problem}, so prune cannot tell what the workspace needs, and deletes none of it. {RUN_AGAIN}.")


def _kept_releases(current: StoredRelease, keep: int, pinned: Collection[int]) -> list[int]:
    """The current release and any later one, the last `keep`, the pinned ones, and rollback's default target."""
    workspace, target = current.workspace, last_different(current)
    numbers = workspace.releases()
    kept = {*numbers[max(0, len(numbers) - keep) :], *pinned, *([target.number] if target else [])}
    return [
        number
        for number in numbers
        if number in kept
        or number >= current.number
        # An unreadable release after the target might be the true target.
        or (number > (target.number if target else 0) and not StoredRelease.open(workspace, number))
    ]


def _add_release(live: LiveSet, workspace: Workspace, number: int) -> None:
    folder = workspace.release(number)
    live.paths.add(folder)
    state, image_paths = readable(ReleaseState.read, folder / STATE), readable(ImagePaths.read, folder / IMAGE_PATHS)
    for name, decision in state.tags.items() if state else ():
        keys = (decision.head, decision.decided and decision.decided.key)
        live.paths.update(workspace.run(name, key) for key in keys if key)
    live.paths.update(map(workspace.thumbnail, image_paths.paths if image_paths else ()))
    if state and image_paths:
        return
    live.problems.append(
        f"{folder / (IMAGE_PATHS if state else STATE)} is lost or damaged, so release {number} is kept with all that "
        "its checkpoints name. Restore the file from a backup, or delete that release once it is not the current one."
    )
    for name in files.names_in(folder / "checkpoints"):
        if head := readable(Checkpoint.read, folder / "checkpoints" / name):
            live.paths.add(workspace.run(head.record.tag, head.record.key))
            live.paths.update(map(workspace.thumbnail, head.split("validation").images + head.split("test").images))


def _add_heads(live: LiveSet, current: StoredRelease) -> None:
    """Keep every image of every served head, whatever later plans say: their labels may be broken."""
    for name in current.state.heads:
        live.paths.add(current.workspace.review_scores(name))
        head, decided = current.checkpoint(name), current.state.tags[name].decided
        if head is None:
            lost = current.path / checkpoint_name(name)
            live.spare(["cache"], f"{lost} is lost or damaged, so the cache is left alone. {RUN_AGAIN}.")
            continue
        images = [image for split in ("train", "validation", "test") for image in head.split(split).images]
        for key in {current.state.feature_key, *([decided.features] if decided else [])}:
            live.images[key].update(images)


def gathered_sequence(folder: PlanFolder) -> int:
    """The last planning of this plan that was gathered, or 0. Planning the same work again does not change it."""
    gathered = readable(GatherRecord.read, folder.gathered)
    return gathered.sequence if gathered else 0


def _sequence(folder: PlanFolder) -> int:
    return folder.sequence or gathered_sequence(folder)  # The second stands in for a lost planning.json.


def _plan_folders(workspace: Workspace) -> list[PlanFolder]:
    """Newest first. Unlike `PlanFolder.all`, this includes a folder that has lost its plan."""
    names = [name for name in files.names_in(workspace.root / "plans") if re.fullmatch(r"[0-9a-f]{16}", name)]
    return sorted((PlanFolder(workspace.plan(name)) for name in names), key=_sequence, reverse=True)


def _add_plans(live: LiveSet, workspace: Workspace, current: StoredRelease | None) -> None:
    """Keep the running and the unfinished plans, and each tag's last gathered plan."""
    folders, published = _plan_folders(workspace), current.state.sequence if current else 0
    # After a run with --tags, the other tags' images are known from an earlier plan alone.
    uncovered = set(current.state.tags) if current else set()
    unseen = set(uncovered)
    for folder in folders:
        plan, planning = readable(Plan.read, folder.plan), readable(PlanningRecord.read, folder.planning)
        running = any(files.is_locked(folder.path / "locks" / name) for name in files.names_in(folder.path / "locks"))
        superseded = _sequence(folder) < published
        age = time.time() - (planning.time if planning else folder.path.stat().st_mtime)
        finished = folder.is_finished(plan) if plan else superseded and folder.release is not None
        is_latest = folder.gathered.exists() and bool(uncovered & plan.tags.keys() if plan else uncovered)
        is_queued = workspace.queue_record(folder.id).exists() and folder.release is None and age <= ABANDONED_SECONDS
        if running or is_queued or folder == folders[0]:
            live.bits = max(live.bits, plan.bits if plan else FULL)
        if folder == folders[0]:
            live.sets_bits = bool(planning and planning.sets_bits)
        if running or is_latest or not ((planning and finished) or (superseded and age > ABANDONED_SECONDS)):
            _add_plan(live, workspace, folder, plan)
            unseen -= plan.tags.keys() if plan else set()
            if planning is None:
                live.problems.append(f"{folder.planning} is lost or damaged, so its plan is kept. {RUN_AGAIN}.")
        if plan and folder.release is not None:
            uncovered -= plan.tags.keys()
        live.busy |= running
    known = {sequence for folder in folders for sequence in (folder.sequence, gathered_sequence(folder))}
    if unseen or not folders or (current and published not in known):
        live.spare(
            ["plan", *_NAMED_BY_A_PLAN],
            f"the last plan in {workspace.root / 'plans'} is lost or damaged, so the plans, the runs and the cache "
            f"are left alone. {RUN_AGAIN}.",
        )


def _add_plan(live: LiveSet, workspace: Workspace, folder: PlanFolder, plan: Plan | None) -> None:
    live.paths.add(folder.path)
    advice = f"{RUN_AGAIN}. If this message stays, the plan is an old one: delete {folder.path}."
    if plan is None:
        problem = f"{folder.plan} is lost or damaged, so the runs and the cache are left alone. {advice}"
        live.spare(_NAMED_BY_A_PLAN, problem)
        return
    path = workspace.selection(plan.selection)
    live.paths.update((path, workspace.review_vectors(plan.feature_key, plan.base.pool)))
    live.paths.update(workspace.run(name, planned.inputs.key) for name, planned in plan.tags.items())
    if selection := readable(Selection.read, path):
        live.images[plan.feature_key].update(selection.images)
    else:
        live.spare(["cache"], f"{path} is lost or damaged, so the cache is left alone. {advice}")


def _add_scan(live: LiveSet, workspace: Workspace, current: StoredRelease | None) -> None:
    """Keep the last scan's features, until a later release has moved on to another feature key."""
    if scan := readable(ScanRecord.read, workspace.scan_record):
        if scan.feature_key in live.images or (current and scan.release == current.number):
            live.images[scan.feature_key].update(scan.images)
    elif files.names_in(workspace.scans):
        live.spare(
            ["cache"],
            f"{workspace.scan_record} is lost or damaged, so the cache is left alone. "
            f"Scan again, or delete {workspace.scans} to give up the features that scans have extracted.",
        )
