"""A release as later nights read it: what was decided for each tag, and the heads in force."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.model.bases import ARCHITECTURES
from jtp_dist.model.locate import BaseId
from jtp_dist.sources.labels import normalise
from jtp_dist.storage.documents import Document, FrozenModel
from jtp_dist.workspace.checkpoints import RESULT, Checkpoint
from jtp_dist.workspace.keys import TagInputs, slug
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import JobDescription, Plan, PlanFolder
from jtp_dist.workspace.report import HistoryEntry, Report, Standing

log = logging.getLogger(__name__)

STATE, IMAGE_PATHS, REPORT = "state.json", "images.json", "report.json"
CHECKPOINTS = "checkpoints"


class Decision(FrozenModel):
    sequence: int  # The sequence number of the last plan or rollback that decided this tag.
    decided: TagInputs | None = None  # The tag is unchanged for as long as its inputs are these.
    head: str | None = None  # The tag key of its head.
    weak: bool = False  # Whether that head is kept without being served. Publishing decides it.
    held: bool = False  # Whether the gate held back the head of `decided`.
    prevalence: float | None = None
    warnings: list[str] = []
    # The settings, the folders' labels and the agreement with the labels that `decided` was planned with.
    trained_with: dict[str, Any] | None = None
    curated: str | None = None
    agreement: float = 1.0
    waiting: int = 0
    restored: bool = False  # Whether a rollback put the head here.
    pinned: int | None = None  # The release whose head the manifest pins.
    reason: str | None = None  # Why this head is the one that is served.
    failure: tuple[int, str] | None = None  # The release in which its last run failed, and why.
    history: list[HistoryEntry] = []  # Each time that the served head changed, oldest first.

    @property
    def standing(self) -> Standing:
        return "pinned" if self.pinned else "held" if self.held else "restored" if self.restored else "newest"

    @property
    def is_reported(self) -> bool:
        """Whether a release that does not try the tag again still has something to say of it."""
        return bool(self.head or self.held or self.failure)


class ReleaseState(JobDescription):
    FORMAT = 2

    sequence: int  # The sequence number of the newest plan that was gathered.
    previous: int | None  # The release that was current before.
    changed_in: int  # The last release, up to this one, whose heads differ from those before it.
    tags: dict[str, Decision]
    rolled_back: int = 0  # The sequence number of a rollback of the whole release since that plan.
    former: dict[str, list[HistoryEntry]] = {}  # The histories of the tags that have left, in case they return.

    @property
    def heads(self) -> dict[str, str]:
        """The tag key of each tag's head, weak or not."""
        return {tag: decision.head for tag, decision in self.tags.items() if decision.head}

    @property
    def served(self) -> dict[str, str]:
        """The same without the weak heads."""
        return {tag: head for tag, head in self.heads.items() if not self.tags[tag].weak}

    @property
    def histories(self) -> dict[str, list[HistoryEntry]]:
        """Of every tag that has had a head."""
        return self.former | {tag: decision.history for tag, decision in self.tags.items() if decision.history}

    def extension_versions(self, tag: str) -> list[int]:
        """The older client crashes on an extension for a tag that the base has, so it gets none."""
        versions = ARCHITECTURES[self.base.architecture].extension_outputs
        return [version for version in versions if version > 1 or not self.listed[tag].built_in]

    @property
    def last_sequence(self) -> int:
        return max([self.sequence, self.rolled_back, *(decision.sequence for decision in self.tags.values())])


class ImagePaths(Document):
    """Where the heads' validation and test images were last seen, by hash."""

    paths: dict[str, str]


def checkpoint_name(tag: str) -> str:
    return f"{CHECKPOINTS}/{slug(tag)}.safetensors"


def extension_folder(version: int) -> str:
    return "extensions-v1" if version == 1 else "extensions"


def extension_name(tag: str, version: int = 2) -> str:
    return f"{extension_folder(version)}/{slug(tag)}.safetensors"


@dataclass(frozen=True)
class StoredRelease:
    workspace: Workspace
    number: int
    state: ReleaseState

    @classmethod
    def open(cls, workspace: Workspace, number: int) -> "StoredRelease | None":
        state = ReleaseState.read_if_intact(workspace.release(number) / STATE)
        return cls(workspace, number, state) if state else None

    @classmethod
    def current(cls, workspace: Workspace) -> "StoredRelease | None":
        """The release that `current` points at. If that link or its release is lost, the newest intact one."""
        name = workspace.current.readlink().name if workspace.current.is_symlink() else ""
        linked = [int(name)] if name.isdecimal() else []
        for number in dict.fromkeys([*linked, *reversed(workspace.releases())]):
            if release := cls.open(workspace, number):
                if [number] != linked:
                    log.warning("%s does not lead to an intact release; using release %d", workspace.current, number)
                return release
        return None

    @classmethod
    def require(cls, workspace: Workspace) -> "StoredRelease":
        release = cls.current(workspace)
        if release is None:
            raise InputError(f"{workspace.root} has no release yet. Run the manifest first.")
        return release

    @property
    def path(self) -> Path:
        return self.workspace.release(self.number)

    @cached_property
    def paths(self) -> dict[str, str]:
        stored = ImagePaths.read_if_intact(self.path / IMAGE_PATHS)
        return stored.paths if stored else {}

    def report(self) -> Report:
        return Report.read(self.path / REPORT)

    def checkpoint(self, tag: str) -> Checkpoint | None:
        """The checkpoint of the tag's head. If the release's copy is damaged, the copy in the run's folder."""
        return next(filter(None, map(Checkpoint.read_if_intact, self._copies(tag))), None)

    def checkpoint_path(self, tag: str) -> Path | None:
        """The file that `checkpoint` would return."""
        return next(filter(Checkpoint.read_if_intact, self._copies(tag)), None)

    def _copies(self, tag: str) -> list[Path]:
        head = self.state.tags[tag].head if tag in self.state.tags else None
        return [self.path / checkpoint_name(tag), self.workspace.run(tag, head) / RESULT] if head else []

    def last_trained(self, tag: str) -> Checkpoint | None:
        """The result of the tag's last training, even if it was held or rolled back. Failing that, the served head."""
        decision = self.state.tags.get(tag)
        if decision and decision.decided and decision.decided.key != decision.head:
            result = Checkpoint.read_if_intact(self.workspace.run(tag, decision.decided.key) / RESULT)
            return result or self.checkpoint(tag)
        return self.checkpoint(tag)


def last_base(workspace: Workspace) -> BaseId | None:
    """The current release's base or, before the first release, the newest plan's."""
    if release := StoredRelease.current(workspace):
        return release.state.base
    plans = (Plan.read_if_intact(folder.plan) for folder in reversed(PlanFolder.all(workspace.root)))
    return next((plan.base for plan in plans if plan), None)


def listed_tags(manifest: Manifest, release: StoredRelease | None) -> dict[str, Tag]:
    """The named tags, and those of the release that a rule chose and still takes, each with today's settings.

    This serves the commands that read no sources first, and so cannot apply the rules to today's labels.
    """
    tags = {tag.name: tag for tag in manifest.tags}
    if release is None:
        return tags
    for name, min_images in release.state.by_rule.items():
        fitting = [rule for rule in manifest.rules if rule.fits(normalise(name), release.state.listed[name].built_in)]
        if fitting and name not in tags:
            tags[name] = next((rule for rule in fitting if rule.min_images <= min_images), fitting[0]).tag(name)
    return tags
