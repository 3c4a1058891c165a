"""Run all four stages, in one process or on every rank under torchrun."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from jtp_dist.launchers.sharing import share, shared_folder
from jtp_dist.library.hashes import hash_chunk
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import logs
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.stages.checks import check_chosen_tags
from jtp_dist.stages.extract import extract
from jtp_dist.stages.gather import gather
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.plan import plan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.stages.train import train
from jtp_dist.storage import files
from jtp_dist.workspace.library import open_workspace
from jtp_dist.workspace.local import LocalSettings
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.report import Report

log = logging.getLogger(__name__)


def run_job(
    manifest: Manifest,
    options: PlanOptions,
    world: World,
    *,
    device: str = "auto",
    no_train: bool = False,
    wait: float = 0,
    train_part: Callable[[OpenedPlan, int, LocalRank], None] = train,
) -> tuple[OpenedPlan, Report | None]:
    """Plan, extract, train and gather. Return the plan and the report, which is None with `no_train`.

    The plan is whole on rank 0 alone.
    `wait` is the seconds to wait for another run to release the workspace.
    """
    local = world.local(device)
    settings = LocalSettings.of(manifest)
    with ExitStack() as resources:
        world.first(lambda: check_chosen_tags(manifest, options.tags))
        world.each(lambda: _check_device(local))
        enter_workspace(manifest, world, resources, wait)
        plan_id = share(
            world,
            settings.workspace.root,
            work=hash_chunk,
            lead=lambda hash_chunks: _log_plan(plan(manifest, world.size, options, hash_chunks)),
        )
        opened = world.own(lambda: OpenedPlan.open(settings, plan_id, world.rank))
        world.each(lambda: extract(opened, world.rank, local))
        if not no_train:
            world.each(lambda: train_part(opened, world.rank, local))
        whole = world.own(lambda: OpenedPlan.open(settings, plan_id) if world.rank == 0 and world.size > 1 else opened)
        return whole, None if no_train else world.first(lambda: gather(whole, local))


def enter_workspace(manifest: Manifest, world: World, resources: ExitStack, wait: float) -> None:
    """Lock the workspace, check that every rank sees it, and open the logs. `resources` holds the lock and logs."""
    workspace = Workspace.of(manifest)

    def lock() -> None:
        open_workspace(manifest)
        resources.enter_context(files.locked(workspace.run_lock, f"the workspace {workspace.root}", wait))

    world.first(lock)
    if world.size > 1:
        with ExitStack() as markers:
            for folder in (workspace.root, workspace.cache):
                shared_folder(world, folder, markers)
    world.each(lambda: resources.enter_context(logs.to_file(workspace.logs / f"rank-{world.rank}.log")))


def _check_device(local: LocalRank) -> None:
    if local.device not in ("auto", "cpu"):  # A run without work must not import torch, so `auto` is checked later.
        from jtp_dist.runtime.compute import take_device

        take_device(local)


def _log_plan(opened: OpenedPlan) -> str:
    """Log a summary of the plan, and return its ID."""
    actions = [planned.action for planned in opened.plan.tags.values()]
    log.info(
        "plan %s: %d of %d images to extract; %d tags to train, %d unchanged, %d refused",
        *(opened.folder.id, opened.plan.to_extract, opened.plan.total),
        *(actions.count(action) for action in ("train", "keep", "refuse")),
    )
    if opened.plan.joined or opened.plan.left:
        log.info("by rule, %d tags join and %d leave", len(opened.plan.joined), len(opened.plan.left))
    for name, planned in opened.plan.tags.items():
        if planned.action == "refuse":
            log.info("%s is refused: %s", name, planned.why)
    return opened.folder.id
