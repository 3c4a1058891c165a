"""The base that a workspace is on."""

from jtp_dist.model.locate import BaseId
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import Plan, PlanFolder
from jtp_dist.workspace.releases import StoredRelease


def last_base(workspace: Workspace) -> BaseId | None:
    """The current release's base or, before the first release, the newest plan's."""
    if release := StoredRelease.current(workspace):
        return release.state.base
    plans = (Plan.read_if_intact(folder.plan) for folder in reversed(PlanFolder.all(workspace.root)))
    return next((plan.base for plan in plans if plan), None)
