"""Train one tag as the single-tag trainer does, by building a manifest from that trainer's flags."""

import os
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jtp_dist import metrics
from jtp_dist.errors import InputError, Stopped
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.manifest.settings import CacheSettings, Manifest, Tag
from jtp_dist.manifest.values import absolute
from jtp_dist.model.locate import open_base
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.sources.folders import FoldersSource, folder_name
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.stages.train import train
from jtp_dist.training import head_files
from jtp_dist.training.steps.run import TagRun
from jtp_dist.workspace.checkpoints import LAST
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease
from jtp_dist.workspace.report import Report

FROM_THE_CHECKPOINT = ("seed", "init_from_tag", *head_files.OPTIMIZER_KEYS)
_ENDLESS_EPOCHS = 10**9
# The clients' own limit changes no threshold, and with it a weak head is exported too.
_ALWAYS_SERVED = {"min_precision": metrics.CLIENT_MIN_PRECISION}
_SINGLE_TAG_DEFAULTS = {
    **_ALWAYS_SERVED,
    "validation_fraction": 0,
    "patience": 0,
    "candidates": (),
    "library_negatives": 0,
    "max_positives": None,
    "gate": False,
}


def manifest_of(
    name: str,
    folder: Path,
    model: str,
    workspace: Path | None,
    cache: dict[str, Any],
    settings: dict[str, Any],
    resume: str | None,
) -> Manifest:
    """Build a manifest with this tag first. Tags that earlier calls published follow, so that their heads stay."""
    folder = absolute(folder, Path.cwd())
    root = absolute(workspace, Path.cwd()) if workspace else folder.with_name(f"{folder.name}.workspace")
    model = model if model.startswith(("hf://", "builtin:")) else str(absolute(model, Path.cwd()))
    settings = (
        _SINGLE_TAG_DEFAULTS | settings | {"name": name, "max_epochs": settings.get("max_epochs") or _ENDLESS_EPOCHS}
    )
    if resume:
        path = folder / folder_name(name) / "checkpoints" / resume
        path = absolute(resume, Path.cwd()) if Path(resume).exists() and not path.exists() else path
        loaded = head_files.load_head(path, open_base(model, root))
        settings |= loaded.settings | {"init_from_file": path, "resume": True}
    try:
        tag = Tag.model_validate(settings)
        cache_settings = CacheSettings.model_validate(cache)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{'.'.join(map(str, problem['loc']))} cannot be {problem['input']!r}: {problem['msg']}"
        ) from None
    release = StoredRelease.current(Workspace(root, root / "cache"))
    others = [_as_published(other, release) for other in release.state.heads if other != tag.name] if release else []
    sources = (FoldersSource(path=folder),)
    return Manifest(model=model, workspace=root, sources=sources, cache=cache_settings, tags=(tag, *others))


def _as_published(name: str, release: StoredRelease) -> Tag:
    settings = release.state.listed[name].model_dump(exclude={"built_in"}, exclude_none=True)
    if name in release.state.served and "threshold" not in settings:
        settings = _ALWAYS_SERVED | settings
    return Tag(name=name, **settings)


def run(
    manifest: Manifest, options: PlanOptions, world: World, device: str, no_train: bool, show: Callable[[str], None]
) -> tuple[OpenedPlan, Report | None]:
    """Run all stages. The first Ctrl-C in training finishes the epoch and publishes, and a second exits at once."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if interrupted:
            os._exit(Stopped.exit_status)
        interrupted = True
        os.write(2, b"finishing this epoch; press Ctrl-C again to stop at once\n")  # Logging takes locks.

    def watch(run: TagRun) -> bool:
        for last in run.candidates[0].history[-1:]:
            show(f"EPOCH {last.epoch} VALIDATION: loss={last.loss:.4f}, cti={last.cti:.4f}, thr={last.threshold:.4f}")
        return not interrupted

    def train_until_interrupted(opened: OpenedPlan, part: int, local: LocalRank) -> None:
        signal.signal(signal.SIGINT, interrupt)
        train(opened, part, local, watch)

    # Other tags' folders come and go, so a smaller source is no sign of a lost disk.
    options = replace(options, allow_shrink=True, retrain=True, accept_labels=True)
    handler = signal.getsignal(signal.SIGINT)
    try:
        return run_job(manifest, options, world, device=device, no_train=no_train, train_part=train_until_interrupted)
    finally:
        signal.signal(signal.SIGINT, handler)


def last_checkpoint(opened: OpenedPlan) -> Path | None:
    ((name, planned),) = opened.plan.tags.items()
    path = opened.workspace.run(name, planned.inputs.key) / LAST
    return path if path.exists() else None
