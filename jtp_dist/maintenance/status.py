"""Read a workspace's state from its files and locks, without writing anything."""

from datetime import UTC, datetime

from jtp_dist.storage import files
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import STAGES, Plan, PlanFolder, PlanningRecord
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
    plans: list[PlanStatus]  # The unfinished plans and the last plan, oldest first.


def status(workspace: Workspace) -> Status:
    release = StoredRelease.current(workspace)
    report = release.report() if release else None
    folders = PlanFolder.all(workspace.root)
    plans = [
        _plan_status(folder, plan, planning)
        for folder in folders
        if (plan := Plan.read_if_intact(folder.plan)) and (planning := PlanningRecord.read_if_intact(folder.planning))
        if folder == folders[-1] or not folder.is_finished(plan)
    ]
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
    )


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
