"""The Python interface. docs/python.md has an example."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.errors import explaining
from jtp_dist.inference.predict import Prediction, predict, unwrite_captions, write_captions
from jtp_dist.inference.published import open_release
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.manifest import load
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import World
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.report import Report

__all__ = [
    "Manifest",
    "Prediction",
    "Release",
    "Report",
    "load_manifest",
    "predict",
    "read_release",
    "run",
    "unwrite_captions",
    "write_captions",
]

load_manifest = explaining()(load.load_manifest)


@dataclass(frozen=True)
class Release:
    """A published release, whose files never change."""

    number: int
    path: Path
    report: Report

    @property
    def extensions(self) -> dict[str, Path]:
        """The path of each tag's v2 extension file."""
        return {name: self.path / tag.extension for name, tag in self.report.tags.items() if tag.extension}


@explaining()
def run(
    manifest: Manifest,
    *,
    tags: Sequence[str] = (),
    device: str = "auto",
    force: bool = False,
    rebuild_cache: bool = False,
    allow_shrink: bool = False,
    wait: float = 0,
    retrain: bool = False,
    accept_labels: bool = False,
) -> Release:
    """Run all stages in this process, and return the new release.

    Raises InputError for bad input, and Stopped if the run ends before publishing, as on a full disk or when another
    run holds the workspace for over `wait` seconds. A failed tag raises nothing: see `report.failed`.
    """
    chosen = [tags] if isinstance(tags, str) else tags
    options = PlanOptions(
        tags=chosen,
        force=force,
        rebuild_cache=rebuild_cache,
        allow_shrink=allow_shrink,
        retrain=retrain,
        accept_labels=accept_labels,
    )
    with progress.shown():
        opened, report = run_job(manifest, options, World(), device=device, wait=wait)
    assert report
    return Release(report.release, opened.workspace.release(report.release), report)


@explaining()
def read_release(manifest: Manifest, number: int | None = None) -> Release:
    """Return the current release, or the release with this number."""
    release = open_release(Workspace.of(manifest), number)
    return Release(release.number, release.path, release.report())
