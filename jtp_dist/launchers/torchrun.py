"""All four stages in one go, on one process or on every rank of a world."""

import logging
import socket
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import logs, progress, stop
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.stages.extract import extract
from jtp_dist.stages.gather import gather
from jtp_dist.stages.library import choose_tags, open_workspace
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.plan import PlanOptions, plan
from jtp_dist.stages.train import train
from jtp_dist.storage import files
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import decode_numbers
from jtp_dist.workspace.report import Report

log = logging.getLogger(__name__)

SIGHTING_SECONDS = 10  # For a network disk to show another node's new file.


def run_job(
    manifest: Manifest,
    options: PlanOptions,
    world: World,
    *,
    device: str = "auto",
    no_train: bool = False,
    wait: float = 0,
) -> tuple[OpenedPlan, Report | None]:
    """`wait` is the seconds to wait for another run to leave the workspace. With `no_train` there is no report."""
    local = world.local(device)
    progress.reset()
    with ExitStack() as held:
        world.first(lambda: choose_tags(manifest, options.tags))
        world.each(lambda: _check_device(local))
        enter_workspace(manifest, world, held, wait)
        plan_id = world.first(lambda: _announced(plan(manifest, world.size, options)))
        opened = world.own(lambda: OpenedPlan.open(manifest, plan_id))
        world.each(lambda: extract(opened, world.rank, local))
        if no_train:
            return opened, None
        world.each(lambda: train(opened, world.rank, local))
        return opened, world.first(lambda: gather(opened, local))


def enter_workspace(manifest: Manifest, world: World, held: ExitStack, wait: float) -> None:
    """Rank 0 takes the run's lock, and every rank makes sure that it sees the same disk and opens its log."""
    workspace = Workspace.of(manifest)

    def lock() -> None:
        open_workspace(manifest)
        held.enter_context(files.locked(workspace.run_lock, f"the workspace {workspace.root}", wait))

    world.first(lock)
    if world.size > 1:
        with ExitStack() as signs:
            for folder in (workspace.root, workspace.cache):
                name = world.first(partial(_leave_sign, folder, signs))
                world.each(partial(_look_for, folder / name))
    world.each(lambda: held.enter_context(logs.to_file(workspace.logs / f"rank-{world.rank}.log")))


def _leave_sign(folder: Path, signs: ExitStack) -> str:
    path = signs.enter_context(files.draft(folder))
    path.touch()
    return path.name


def _look_for(sign: Path) -> None:
    deadline, pattern = time.monotonic() + SIGHTING_SECONDS, sign.name[:-1] + "*"  # A listing makes NFS ask its server.
    while not files.retried(lambda: any(sign.parent.glob(pattern)), sign.parent):
        if time.monotonic() > deadline:
            raise InputError(
                f"{socket.gethostname()} cannot see the workspace, or its cache, that rank 0 sees at {sign.parent}. "
                "Put it on a disk that every node mounts."
            )
        stop.check()
        time.sleep(0.2)


def _check_device(local: LocalRank) -> None:
    if local.device not in ("auto", "cpu"):  # These two always exist, and a quiet night need not import torch.
        from jtp_dist.runtime.compute import take_device

        take_device(local)


def _announced(opened: OpenedPlan) -> str:
    actions = [planned.action for planned in opened.plan.tags.values()]
    log.info(
        "plan %s: %d of %d images to extract; %d tags to train, %d unchanged, %d refused",
        *(opened.folder.id, sum(len(decode_numbers(images)) for images in opened.plan.extract), opened.plan.total),
        *(actions.count(action) for action in ("train", "keep", "refuse")),
    )
    return opened.folder.id
