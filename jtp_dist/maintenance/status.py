"""Read a workspace's state from its files and locks, without writing anything."""

from datetime import UTC, datetime

from jtp_dist.maintenance.live_set import gathered_sequence
from jtp_dist.storage import files
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import STAGES, Plan, PlanFolder, PlanningRecord
from jtp_dist.workspace.records import QueueRecord
from jtp_dist.workspace.releases import StoredRelease


class PlanStatus(FrozenModel):
    plan: str
    time: str
    release: int | None  # The release that the plan was gathered into.
    extract: list[str]  # Each part's state: done, running, failed or waiting.
    train: list[str]
    errors: list[str]


class Status(FrozenModel):
    workspace: str
    running: bool
    release: int | None
    time: str | None
    tags: dict[str, str]  # Each tag's status in the current release.
    failed: dict[str, str]
    releases: list[int]
    plans: list[PlanStatus]  # The last plan, and the unfinished ones that no later plan has taken over. Oldest first.
    preview: str | None  # The newest plan, if it was neither queued nor started.


def status(workspace: Workspace) -> Status:
    release = StoredRelease.current(workspace)
    report = release.report() if release else None
    plans, preview = _plans(workspace, release)
    tags = report.tags if report else {}
    return Status(
        workspace=str(workspace.root),
        running=files.is_locked(workspace.run_lock) or any("running" in plan.extract + plan.train for plan in plans),
        release=release.number if release else None,
        time=report.time if report else None,
        tags={name: tag.status for name, tag in tags.items()},
        failed={name: str(tag.reason) for name, tag in tags.items() if tag.status == "failed"},
        releases=workspace.releases(),
        plans=plans,
        preview=preview,
    )


def _plans(workspace: Workspace, release: StoredRelease | None) -> tuple[list[PlanStatus], str | None]:
    """The plans to show, oldest first, and the ID of the newest plan if that is a preview."""
    folders, published = PlanFolder.all(workspace.root), release.state.sequence if release else 0
    shown: list[PlanStatus] = []
    preview = None
    taken_over: set[str] = set()  # The tags of later plans.
    for folder in reversed(folders):
        plan, planning = Plan.read_if_intact(folder.plan), PlanningRecord.read_if_intact(folder.planning)
        if plan is None or planning is None:
            continue
        found = _plan_status(folder, plan, planning)
        states = {*found.extract, *found.train}
        if "running" not in states and _is_preview(workspace, folder):
            preview = folder.id if folder == folders[-1] else preview
            continue
        is_last = not taken_over and planning.sequence >= published
        undecided = set(plan.tags)
        if release and planning.sequence < published:
            state = release.state
            undecided &= state.listed.keys() - {n for n, tag in state.tags.items() if tag.sequence > planning.sequence}
        is_resumed = not undecided or ("failed" in states and undecided <= taken_over)
        if is_last or "running" in states or not (folder.is_finished(plan) or is_resumed):
            shown.insert(0, found)
        taken_over |= plan.tags.keys()
    return shown, preview


def _is_preview(workspace: Workspace, folder: PlanFolder) -> bool:
    queued = QueueRecord.read_if_intact(workspace.queue_record(folder.id))
    is_queued = queued is not None and queued.sequence > gathered_sequence(folder)
    return not (is_queued or folder.release is not None or files.names_in(folder.path / "parts"))


def _plan_status(folder: PlanFolder, plan: Plan, planning: PlanningRecord) -> PlanStatus:
    states = {stage: [str(folder.state(plan, stage, part)) for part in range(plan.parts)] for stage in STAGES}
    errors = []
    for stage, part in ((s, part) for s in STAGES for part, state in enumerate(states[s]) if state == "failed"):
        record = folder.record(stage, part)
        reasons = [record.error] if record.error else [f"{tag}: {why}" for tag, why in record.failures.items()]
        errors += [f"{stage} part {part}: {reason}" for reason in reasons]
    return PlanStatus(
        plan=folder.id,
        time=datetime.fromtimestamp(planning.time, UTC).isoformat(timespec="seconds"),
        release=folder.release,
        extract=states["extract"],
        train=states["train"],
        errors=errors,
    )
