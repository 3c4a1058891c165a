"""Run all four stages, in one process or on every rank under torchrun."""

import logging
import socket
import time
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.library.hashes import hash_share
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import logs, progress, stop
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

VISIBILITY_SECONDS = 10  # How long a network disk may take to show another node's new file.


def run_job(
    manifest: Manifest,
    options: PlanOptions,
    world: World,
    *,
    device: str = "auto",
    no_train: bool = False,
    wait: float = 0,
) -> tuple[OpenedPlan, Report | None]:
    """Plan, extract, train and gather. Return the plan and the report, which is None with `no_train`.

    The plan is whole on rank 0 alone.
    `wait` is the seconds to wait for another run to release the workspace.
    """
    local = world.local(device)
    settings = LocalSettings.of(manifest)
    progress.reset()
    with ExitStack() as resources:
        world.first(lambda: check_chosen_tags(manifest, options.tags))
        world.each(lambda: _check_device(local))
        enter_workspace(manifest, world, resources, wait)
        plan_id = _plan_together(manifest, options, world)
        opened = world.own(lambda: OpenedPlan.open(settings, plan_id, world.rank))
        world.each(lambda: extract(opened, world.rank, local))
        if not no_train:
            world.each(lambda: train(opened, world.rank, local))
        whole = world.own(lambda: OpenedPlan.open(settings, plan_id) if world.rank == 0 and world.size > 1 else opened)
        return whole, None if no_train else world.first(lambda: gather(whole, local))


def _plan_together(manifest: Manifest, options: PlanOptions, world: World) -> str:
    """Plan on rank 0, and return the plan's ID. Until then the other ranks hash the files that rank 0 hands out."""
    if world.size == 1:
        return world.first(lambda: _log_plan(plan(manifest, 1, options)))

    def hash_own_share(work: Path) -> None:
        world.each(lambda: hash_share(work, world.rank, world.size))

    if world.rank:
        while isinstance(message := world.first(lambda: ""), Path):
            hash_own_share(message)
        return message
    sharing = False

    def share_out(work: Path) -> None:
        nonlocal sharing
        sharing = True
        hash_own_share(world.first(lambda: work))
        sharing = False

    planned: Future[str] = Future()
    try:
        planned.set_result(_log_plan(plan(manifest, world.size, options, share_out)))
    except Exception as error:
        if sharing:  # Every rank has raised this error already.
            raise
        planned.set_exception(error)
    return world.first(planned.result)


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
                name = world.first(partial(_write_marker, folder, markers))
                world.each(partial(_require_visible, folder / name))
    world.each(lambda: resources.enter_context(logs.to_file(workspace.logs / f"rank-{world.rank}.log")))


def _write_marker(folder: Path, markers: ExitStack) -> str:
    path = markers.enter_context(files.draft(folder))
    path.touch()
    return path.name


def _require_visible(marker: Path) -> None:
    deadline = time.monotonic() + VISIBILITY_SECONDS
    pattern = marker.name[:-1] + "*"
    # List the folder, since that makes NFS ask its server.
    while not files.retried(lambda: any(marker.parent.glob(pattern)), marker.parent):
        if time.monotonic() > deadline:
            raise InputError(
                f"{socket.gethostname()} cannot see the workspace, or its cache, that rank 0 sees at {marker.parent}. "
                "Put it on a disk that every node mounts."
            )
        stop.check()
        time.sleep(0.2)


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
