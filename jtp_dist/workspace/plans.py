"""A frozen plan on disk, and the records that its parts leave beside it."""

import base64
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import Field, ValidationError

from jtp_dist.library.labelling import SourceCount
from jtp_dist.manifest.settings import About, Category, Recipe, Tag
from jtp_dist.model.locate import BaseId
from jtp_dist.sources.listing import Example
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document, FrozenModel, newer_field
from jtp_dist.workspace.checkpoints import Counts, IncompleteLabels, SavedSettings
from jtp_dist.workspace.keys import TagInputs

R = TypeVar("R", bound=Recipe)
Stage = Literal["extract", "train"]
STAGES: tuple[Stage, Stage] = ("extract", "train")
_FOR_GATHER = ("listed", "by_rule", "removed", "joined", "left")  # Fields of a plan that no part needs.


def encode_numbers(numbers: np.ndarray) -> str:
    """Image numbers as text. A large plan has millions, which as JSON lists take seconds to read."""
    return base64.b64encode(numbers.astype("<u4").tobytes()).decode()


def decode_numbers(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u4")


def _restored(model: type[R], settings: SavedSettings) -> R:
    """The settings as the trainer takes them."""
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise newer_field("the plan", error) from None


class ExportSettings(FrozenModel):
    """What a release takes from today's manifest. None of it trains anything."""

    category: Category
    implies: tuple[str, ...]
    validation_thresholds: int
    threshold: float | None = None
    min_precision: float | None = None
    built_in: bool = False  # Whether the base has the tag.


class PlannedTag(FrozenModel):
    tag_settings: SavedSettings = Field(alias="tag")
    recipe_settings: list[SavedSettings] = Field(alias="recipes")
    start_files: dict[str, str]  # The hash of each init_from_file.
    inputs: TagInputs
    action: Literal["train", "keep", "refuse"]
    why: str | None  # Why it is trained or refused.
    part: int | None = None
    cost: int  # Patches that its training reads, at most.
    train: Counts
    validation: Counts
    test: Counts
    prevalence: float | None
    trained_with: dict[str, Any] | None = None  # The settings that can change its head.
    curated: str | None = None  # A digest of the labels that folders give.
    agreement: float = 1.0  # Of its head with the labels, as a share of what it was when they were accepted.
    waiting: int = 0  # Changes to its positives that are too few to train it for.
    library: Counts | None = None  # The images of each class that the head will meet.
    incomplete: IncompleteLabels | None = None
    accepts_labels: bool = False  # Whether the user has said that its labels may mean something else than before.
    warnings: list[str]

    @cached_property
    def tag(self) -> Tag:
        return _restored(Tag, {"library_negatives": 0} | self.tag_settings)  # Format 1 had no library sample.

    @cached_property
    def recipes(self) -> list[Recipe]:
        return [_restored(Recipe, settings) for settings in self.recipe_settings]


class JobDescription(Document):
    """What a plan and the state of its release have in common."""

    base: BaseId
    max_seqlen: int
    bits: int = 16
    feature_key: str
    about: About = About()
    sources: list[SourceCount]
    listed: dict[str, ExportSettings]  # Every tag of the manifest, also those that --tags left out.
    by_rule: dict[str, int] = {}  # Those that a rule chose, each with that rule's min_images.
    correction_rows: int = 0


class Plan(JobDescription):
    FORMAT = 4

    parts: int
    selection: str
    tags: dict[str, PlannedTag]
    extract: list[str]  # By part: encoded image numbers.
    replaced_shards: list[str]  # The shards that --rebuild-cache replaces.
    total: int
    cached: int
    rejected: int
    disk_bytes: int
    removed: list[str] = []  # Tags whose heads its release will no longer serve.
    joined: list[str] = []  # Tags that a rule has chosen, and that the current release does not list.
    left: dict[str, str] = {}  # Why no rule chooses a tag any longer.

    @property
    def to_extract(self) -> int:
        return sum(len(decode_numbers(images)) for images in self.extract)

    @cached_property
    def _tags_by_part(self) -> dict[int | None, dict[str, PlannedTag]]:
        by_part: dict[int | None, dict[str, PlannedTag]] = {}
        for name, planned in self.tags.items():
            by_part.setdefault(planned.part, {})[name] = planned
        return by_part

    def tags_of(self, part: int) -> list[PlannedTag]:
        return list(self._tags_by_part.get(part, {}).values())

    def share_of(self, part: int) -> "Plan":
        """The plan without all that only other parts, or gather, need."""
        own = {
            "tags": self._tags_by_part.get(part, {}),
            "extract": [images if number == part else "" for number, images in enumerate(self.extract)],
        }
        fields = {name: getattr(self, name) for name in Plan.model_fields if name not in _FOR_GATHER}
        return Plan.model_validate(fields | own | {"listed": {}})


class PlanningRecord(Document):
    """The last time that this plan was made. The same content on another night is the same plan."""

    sequence: int
    time: float
    seconds: float
    skipped: dict[str, int]
    examples: list[Example] = []
    written: int = 0  # The tags that `predict` wrote, and that are no labels.
    corrections: int = 0  # Those in force.
    sets_bits: bool = False  # Whether the manifest set cache.bits, and so lets any prune narrow its features.
    warnings: list[str]


class GatherRecord(Document):
    sequence: int
    release: int


class PartRecord(Document):
    """What one stage of one part did, over all its attempts."""

    done: bool = False
    error: str | None = None
    seconds: float = 0.0
    extracted: list[str] = []
    unavailable: dict[str, str] = Field(default={}, alias="lacking")  # Why a file could not be read, by hash.
    trained: list[str] = []
    failures: dict[str, str] = {}
    warnings: list[str] = []
    phases: dict[str, float] = {}
    device: str | None = None
    dtype: str | None = None
    backend: str | None = None


@dataclass(frozen=True)
class PlanFolder:
    path: Path

    @classmethod
    def all(cls, workspace: Path) -> list["PlanFolder"]:
        """Oldest planning first."""
        folders = [cls(workspace / "plans" / name) for name in files.names_in(workspace / "plans")]
        return sorted((folder for folder in folders if folder.plan.exists()), key=lambda folder: folder.sequence)

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def planning(self) -> Path:
        return self.path / "planning.json"

    @property
    def gathered(self) -> Path:
        return self.path / "gathered.json"

    @property
    def sequence(self) -> int:
        planning = PlanningRecord.read_if_intact(self.planning)
        return planning.sequence if planning else 0

    @property
    def release(self) -> int | None:
        """The release that its last planning led to."""
        gathered = GatherRecord.read_if_intact(self.gathered)
        return gathered.release if gathered and gathered.sequence >= self.sequence else None

    def share(self, part: int) -> Path:
        """Where `Plan.share_of` is stored, if the plan has several parts."""
        return self.path / "shares" / f"{part}.json"

    def record_path(self, stage: Stage, part: int) -> Path:
        return self.path / "parts" / f"{stage}-{part}.json"

    def record(self, stage: Stage, part: int) -> PartRecord:
        return PartRecord.read_if_intact(self.record_path(stage, part)) or PartRecord()

    def lock(self, stage: Stage, part: int) -> Path:
        return self.path / "locks" / f"{stage}-{part}.lock"

    def state(self, plan: Plan, stage: Stage, part: int) -> Literal["done", "running", "failed", "waiting"]:
        if files.is_locked(self.lock(stage, part)):
            return "running"
        record = PartRecord.read_if_intact(self.record_path(stage, part))
        if record:  # A part that was killed left the record that it began with.
            return "done" if record.done and not record.failures else "failed"
        return "waiting" if has_work(plan, stage, part) else "done"

    def is_finished(self, plan: Plan) -> bool:
        """Whether the plan was gathered, with every train part done."""
        trained = (self.record("train", part).done for part in range(plan.parts) if plan.tags_of(part))
        return self.release is not None and all(trained)


def has_work(plan: Plan, stage: Stage, part: int) -> bool:
    return bool(plan.extract[part] if stage == "extract" else plan.tags_of(part))
