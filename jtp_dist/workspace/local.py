"""The settings that a plan does not freeze, since they describe the machine and may change between its stages."""

from dataclasses import dataclass
from pathlib import Path

from jtp_dist.manifest.settings import CacheSettings, Manifest, TrainSettings
from jtp_dist.workspace.paths import Workspace


@dataclass(frozen=True, kw_only=True)
class LocalSettings:
    workspace: Workspace
    model: str  # Where the base is today.
    sources: list[tuple[str, Path]]  # Each source's kind, and where it is today.
    cache: CacheSettings  # Only `batch` and `workers` count. The plan has the resolution and the bits.
    train: TrainSettings
    thumbnails: bool

    @classmethod
    def of(cls, manifest: Manifest) -> "LocalSettings":
        workspace = Workspace.of(manifest)
        return cls(
            workspace=workspace,
            model=manifest.model,
            sources=[(source.kind, source.root(workspace.demo)) for source in manifest.sources],
            cache=manifest.cache,
            train=manifest.train,
            thumbnails=manifest.report.thumbnails,
        )
