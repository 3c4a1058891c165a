"""A tag's training on disk. `head` is what is served, and the other arrays are all that a resume needs."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from jtp_dist.library.image_table import hex_hashes, raw_hashes
from jtp_dist.manifest.settings import Tag
from jtp_dist.storage import arrays as array_files
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document, FrozenModel

FORMAT = 3
BUILT_IN_LOGITS = "calibration.built_in_logits"  # Those of the base's own head, if the base has the tag.
ANSWERS = "answers"  # The split of the images that a correction answers, with held-out logits.
LAST, RESULT = "last.safetensors", "result.safetensors"
METADATA_KEY = "jtp_dist.checkpoint"


def _has_known_keys(settings: dict[str, Any]) -> dict[str, Any]:
    if unknown := settings.keys() - Tag.model_fields.keys():
        raise ValueError(f'the setting "{min(unknown)}" is unknown')
    return settings


# A tag's or a recipe's settings as plain values, so that a change to the manifest's limits leaves old files readable.
SavedSettings = Annotated[dict[str, Any], AfterValidator(_has_known_keys)]


class Counts(FrozenModel):
    positive: int = 0
    negative: int = 0

    @classmethod
    def at(cls, prevalence: float, positives: int) -> "Counts":
        """A library of this prevalence, with as many of `positives` as leave its counts exact in float32."""
        positives = max(1, min(positives, int(2**24 * prevalence)))
        return cls(positive=positives, negative=max(1, round(positives * (1 - prevalence) / prevalence)))


class IncompleteLabels(FrozenModel):
    """What is known of a tag of which some negatives are so only for want of a label."""

    # The sources whose other tags tell how many labels they lack, or none if the tag's positives come from elsewhere.
    sources: tuple[int, ...]
    library: Counts  # By the labels, whatever the tag's `prevalence`.
    audit: dict[str, float]  # The chance that the audit drew each image whose answer counts.


class Epoch(FrozenModel):
    epoch: int
    train_loss: float | None  # None before the first step.
    loss: float
    cti: float
    threshold: float


class CandidateHistory(BaseModel):
    """How one candidate's training has gone."""

    model_config = ConfigDict(extra="forbid")

    recipe: SavedSettings
    start: str  # In words.
    solved_loss: float | None = None  # A solved head's left-out loss, as expected in the library.
    lift: float = 0.0  # What its logits have above the log-odds of the label, to reach the clients' thresholds.
    lr_scale: float = 1.0  # With relative_lr, the root mean square of the starting output weights.
    steps: int = 0
    history: list[Epoch] = []
    stopped: bool = False
    diverged: bool = False

    @property
    def best(self) -> Epoch | None:
        """The epoch to export: the one with the lowest validation loss, or the last if `max_steps` is set."""
        if self.recipe.get("max_steps"):
            return self.history[-1] if self.history else None
        return min(self.history, key=lambda epoch: epoch.loss, default=None)


class CheckpointRecord(Document):
    FORMAT = FORMAT

    tag: str
    key: str
    base: str
    architecture: str
    seed: int
    bits: int = 16  # Of each cached number that it was trained and scored on.
    images: str  # A digest of the images that it had, since rejected and unavailable ones are dropped.
    final: bool  # False if an image was unavailable, or training is unfinished: the tag is then trained again.
    epoch: int  # The finished epochs behind `state`.
    step: int  # The steps into the next epoch.
    candidates: list[CandidateHistory] = Field(alias="courses")
    chosen: int
    steps: int  # The chosen candidate's optimizer steps behind `state`.
    seconds: float
    near_duplicates: int = 0  # Held-out images that look like a training image.
    near_duplicate_pairs: list[tuple[str, str]] = []  # Some of them, each with that training image.
    library: Counts | None = None  # The images of each class that the head will meet. Format 1 did not record them.
    unfair: list[str] = []  # Held-out negatives that were chosen for being hard.
    incomplete: IncompleteLabels | None = None  # None if an absent label is a no.


@dataclass(frozen=True)
class LabelledImages:
    """Images by hash, with their 0/1 labels and, where they were scored, a head's logits.

    Where only a draw of the negatives was scored, `weights` says how many images each stands for. An image of weight 0
    was not drawn, and has the logit of the one that stands for it. So sums over all images are fair, and so are weighed
    sums over the `drawn` ones, but only those have logits of their own.
    """

    images: list[str]
    labels: np.ndarray
    logits: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    def __post_init__(self) -> None:
        if not len(self.weights):
            object.__setattr__(self, "weights", np.ones(len(self.labels), np.int32))

    @property
    def counts(self) -> Counts:
        """How many images of each class these stand for."""
        positive = int(self.weights[self.labels == 1].sum())
        return Counts(positive=positive, negative=int(self.weights.sum()) - positive)

    @property
    def drawn(self) -> "LabelledImages":
        return self.where(self.weights > 0)

    def __add__(self, other: "LabelledImages") -> "LabelledImages":
        """Both sets of images, without logits or weights."""
        return LabelledImages(self.images + other.images, np.concatenate([self.labels, other.labels]))

    def among(self, images: Set[str]) -> np.ndarray:
        """Which of these images are in the set."""
        return (
            np.array([image in images for image in self.images], bool) if images else np.zeros(len(self.images), bool)
        )

    def where(self, mask: Sequence[bool] | np.ndarray) -> "LabelledImages":
        """The images for which `mask` is true."""
        kept = np.asarray(mask, bool)
        logits = self.logits[kept] if len(self.logits) else self.logits
        return LabelledImages(list(compress(self.images, kept.tolist())), self.labels[kept], logits, self.weights[kept])

    def arrays(self, split: str) -> dict[str, np.ndarray]:
        packed = raw_hashes(self.images)
        arrays = {f"{split}.images": packed, f"{split}.labels": self.labels, f"{split}.logits": self.logits}
        return arrays if (self.weights == 1).all() else arrays | {f"{split}.weights": self.weights}

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray], split: str) -> "LabelledImages":
        images = hex_hashes(arrays[f"{split}.images"])
        weights = arrays.get(f"{split}.weights", np.zeros(0, np.int32))
        return cls(images, arrays[f"{split}.labels"], arrays[f"{split}.logits"], weights)


@dataclass(frozen=True)
class Checkpoint:
    record: CheckpointRecord
    arrays: dict[str, np.ndarray]

    @property
    def head(self) -> np.ndarray:
        """[rows, pooled], rounded to bf16."""
        return self.arrays["head"]

    @property
    def candidate(self) -> CandidateHistory:
        return self.record.candidates[self.record.chosen]

    def split(self, name: str) -> LabelledImages:
        return LabelledImages.of(self.arrays, name)

    @property
    def answers(self) -> LabelledImages:
        """Formats 1 and 3 stored none."""
        return self.split(ANSWERS) if f"{ANSWERS}.images" in self.arrays else LabelledImages([], np.zeros(0, np.uint8))

    @property
    def named_images(self) -> list[str]:
        """The images whose files a release names: the held-out ones, and the training copies that a warning shows."""
        copies = [copy for _, copy in self.record.near_duplicate_pairs]
        return self.split("validation").images + self.split("test").images + copies

    def fair(self, name: str) -> LabelledImages:
        """A held-out split without the negatives that were chosen for being hard."""
        split = self.split(name)
        return split.where(~split.among(set(self.record.unfair)))

    @property
    def calibration(self) -> LabelledImages:
        """A fair sample of each class, scored as though the head had never seen it."""
        return self.split(self.calibration_name)

    @property
    def calibration_name(self) -> str:
        return "calibration" if "calibration.labels" in self.arrays else "validation"  # Format 1 has only the latter.

    def dumps(self) -> bytes:
        return array_files.dumps(FORMAT, self.arrays, {METADATA_KEY: self.record.dumps().decode()})

    def write(self, path: Path) -> None:
        files.write_bytes(path, self.dumps())

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        stored, metadata = array_files.read(path, FORMAT)
        record = CheckpointRecord.loads(metadata.get(METADATA_KEY, "").encode(), path)
        return cls(record, {name: array.copy() for name, array in stored.items()})  # torch wants writable arrays.

    @classmethod
    def read_if_intact(cls, path: Path) -> "Checkpoint | None":
        return files.if_intact(cls.read, path)
