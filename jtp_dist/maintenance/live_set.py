"""Find the files and features that a workspace still needs. prune may delete the rest."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from jtp_dist.storage import files
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import STAGES, Plan, PlanFolder, PlanningRecord, Selection
from jtp_dist.workspace.releases import StoredRelease

# An unfinished plan may still wait in a queue after a newer one is published, but no longer than this.
ABANDONED_SECONDS = 7 * 24 * 3600


@dataclass
class LiveSet:
    paths: set[Path] = field(default_factory=set)  # Releases, plans, selections, runs and thumbnails.
    images: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # Image hashes, by feature key.
    busy: bool = False  # Whether a part of a plan is running.


def live_set_of(workspace: Workspace, keep: int) -> LiveSet:
    """Collect what the last `keep` releases, every unfinished plan and each listed tag's last gathered plan need.

    The current release is always among those kept.
    """
    live = LiveSet()
    current = StoredRelease.current(workspace)
    numbers = [number for number in workspace.releases() if not current or number != current.number]
    kept = [StoredRelease.open(workspace, number) for number in numbers[max(0, len(numbers) - keep + 1) :]]
    for release in filter(None, [current, *kept]):
        live.paths.add(release.path)
        live.paths.update(workspace.thumbnail(image) for image in release.paths)
        for name, decision in release.state.tags.items():
            keys = (decision.head, decision.decided and decision.decided.key)
            live.paths.update(workspace.run(name, key) for key in keys if key)
    if current:
        live.images[current.state.feature_key].update(current.paths)
    uncovered = set(current.state.listed) if current else set()
    for folder in reversed(PlanFolder.all(workspace.root)):
        plan = Plan.read_if_intact(folder.plan)
        planning = PlanningRecord.read_if_intact(folder.planning)
        if plan is None or planning is None:
            continue
        running = any(files.is_locked(folder.lock(stage, part)) for stage in STAGES for part in range(plan.parts))
        superseded = current is not None and planning.sequence < current.state.sequence
        abandoned = superseded and time.time() - planning.time > ABANDONED_SECONDS
        # After a run with --tags, the other tags' images are known from an earlier plan alone.
        is_latest = folder.release is not None and not uncovered.isdisjoint(plan.tags)
        if running or is_latest or not (folder.is_finished(plan) or abandoned):
            _add_plan(live, workspace, folder, plan)
        if is_latest:
            uncovered -= plan.tags.keys()
        live.busy |= running
    return live


def _add_plan(live: LiveSet, workspace: Workspace, folder: PlanFolder, plan: Plan) -> None:
    live.paths |= {folder.path, workspace.selection(plan.selection)}
    live.paths.update(workspace.run(name, planned.inputs.key) for name, planned in plan.tags.items())
    live.images[plan.feature_key].update(Selection.read(workspace.selection(plan.selection)).images)
