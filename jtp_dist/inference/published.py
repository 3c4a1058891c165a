"""Open the current release together with its base, as every command that applies the heads does first."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.store import FeatureStore
from jtp_dist.maintenance.unpublished import warn_of_unpublished
from jtp_dist.manifest.chosen_tags import choose_names
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.base import Base
from jtp_dist.model.locate import BaseId, identify, open_base
from jtp_dist.release.calibration import Calibration, calibrate
from jtp_dist.runtime import stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources.listing import some_of
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.keys import feature_key
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease, checkpoint_name
from jtp_dist.workspace.report import BadImage

if TYPE_CHECKING:
    from jtp_dist.features.scorer import Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedHeads:
    manifest: Manifest
    release: StoredRelease
    base: Base
    base_id: BaseId  # Of today's file, whose weights are the release's.
    tags: list[str]  # The requested tags, in the release's order. Each has a head.

    @classmethod
    def open(
        cls, manifest: Manifest, asked: Sequence[str] = (), release: StoredRelease | None = None, weak: bool = False
    ) -> "ServedHeads":
        """Open the heads of the tags `asked`, or all. Pass `release` to keep several ranks on the same release.

        With `weak`, the heads that the release keeps without serving them are opened too.
        """
        workspace = Workspace.of(manifest)
        release = release or StoredRelease.require(workspace)
        tags = tags_with_heads(manifest, [release], asked)
        if not weak:
            tags = _without_weak(tags, release, strict=bool(asked))
        base = open_base(manifest.model, workspace.root, release.state.base)
        base_id = identify(base, workspace.hashes)
        if base_id.key != release.state.base.key:
            raise InputError(
                f"model: {manifest.model} is not the base that release {release.number} was trained on, "
                f'"{release.state.base.title}". Name that base, or run the manifest to train heads for this one.'
            )
        warn_of_unpublished(manifest, release)
        return cls(manifest, release, base, base_id, tags)

    @property
    def max_seqlen(self) -> int:
        """The resolution at which the release was trained, which the manifest may have changed since."""
        return self.release.state.max_seqlen

    def feature_store(self, bits: int, read_only: bool = False) -> FeatureStore:
        """The cache for the release's base and resolution, under today's `cache.tag`."""
        base = self.release.state.base
        key = feature_key(base.trunk, base.trunk_heads, base.preprocessing(self.max_seqlen), self.manifest.cache.tag)
        return FeatureStore(self.release.workspace.features(key), bits=bits, read_only=read_only)

    def feature_cache(self, bits: int, local: LocalRank, paths: Callable[[], Mapping[str, str]]) -> FeatureCache:
        """That store, which extracts what it lacks from the files that `paths` gives by hash."""
        return FeatureCache(
            store=self.feature_store(bits),
            workspace=self.release.workspace,
            settings=self.manifest.cache,
            open_base=lambda: self.base,
            max_seqlen=self.max_seqlen,
            local=local,
            paths=paths,
        )

    def scorer(self, local: LocalRank, max_seqlen: int | None = None) -> "Scorer":
        """This imports torch."""
        from jtp_dist.features.scorer import Scorer

        return Scorer(self.base, max_seqlen or self.max_seqlen, local, self.manifest.train)

    def checkpoint(self, tag: str) -> Checkpoint:
        return intact_checkpoint(self.release, tag)

    def calibration(self, checkpoint: Checkpoint) -> Calibration:
        return calibrate(checkpoint, self.release.state.listed[checkpoint.record.tag])

    def heads(self, tags: Sequence[str]) -> tuple[list[np.ndarray], list[float]]:
        """These tags' heads, and their thresholds."""
        heads = []
        thresholds = []
        for checkpoint in map(self.checkpoint, tags):
            stop.check()
            heads.append(checkpoint.head.copy())  # The rest of the checkpoint can then be freed.
            thresholds.append(self.calibration(checkpoint).threshold)
        return heads, thresholds


def open_release(workspace: Workspace, number: int | None) -> StoredRelease:
    """The release with this number, or else the current one."""
    if number is None:
        return StoredRelease.require(workspace)
    if release := StoredRelease.open(workspace, number):
        return release
    kept = workspace.releases()
    cause = "is damaged" if number in kept else "was pruned" if number < max(kept, default=0) else "does not exist"
    raise InputError(f"release {number} {cause}. `jtp-dist history` lists those of {workspace.root}.")


def intact_checkpoint(release: StoredRelease, tag: str) -> Checkpoint:
    checkpoint = release.checkpoint(tag)
    if checkpoint is None:
        is_current = release.workspace.current.resolve() == release.path.resolve()
        cure = "Run the manifest to train it again" if is_current else "Leave out that tag, or that release"
        raise InputError(f"{release.path / checkpoint_name(tag)} is lost or damaged. {cure}.")
    return checkpoint


def all_gone(release: StoredRelease, gone: Sequence[BadImage]) -> InputError:
    """Build the error for a release none of whose validation images can be read."""
    return InputError(
        f"none of the {len(gone)} validation images of release {release.number} can be read, as "
        f"{gone[0].path}: {gone[0].reason}. Mount their disk, or run the manifest if they have moved."
    )


def tags_with_heads(manifest: Manifest, releases: Sequence[StoredRelease], asked: Sequence[str]) -> list[str]:
    """The tags `asked`, or all, that have a head in one of the releases. The newest release is last."""
    listed = [name for release in reversed(releases) for name in release.state.listed]
    names = choose_names(asked, list(dict.fromkeys([*listed, *(tag.name for tag in manifest.tags)])))
    with_heads = {name for release in releases for name in release.state.heads}
    numbers = " or ".join(str(release.number) for release in releases)
    why = f"Its report says why: {releases[-1].path / 'report.html'}"
    if asked and (headless := [name for name in names if name not in with_heads]):
        raise InputError(f'--tags: "{headless[0]}" has no head in release {numbers}. {why}')
    if not with_heads:
        raise InputError(f"release {numbers} has no heads. {why}")
    return [name for name in names if name in with_heads]


def _without_weak(tags: Sequence[str], release: StoredRelease, strict: bool) -> list[str]:
    served = [name for name in tags if not release.state.tags[name].weak]
    weak = [name for name in tags if release.state.tags[name].weak]
    cure = f"To serve a weak head, give its tag a threshold or a min_precision. See {release.path / 'report.html'}"
    if weak and strict:
        raise InputError(f'--tags: "{weak[0]}" is weak, so release {release.number} does not serve it. {cure}')
    if not served:
        raise InputError(f"every head of release {release.number} is weak, so it serves none. {cure}")
    if weak:
        log.info("left out as weak: %s", some_of(weak))
    return served
