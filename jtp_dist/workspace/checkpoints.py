"""A tag's training on disk. `head` is what is served, and the other arrays are all that a resume needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict, Field

from jtp_dist.errors import Damaged
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.documents import Document, FrozenModel, refuse_newer
from jtp_dist.workspace.saved_settings import SavedSettings

FORMAT = 1
LAST, RESULT = "last.safetensors", "result.safetensors"
METADATA_KEY = "jtp_dist.checkpoint"


class Counts(FrozenModel):
    positive: int = 0
    negative: int = 0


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
    solved_loss: float | None = None  # A solved start's loss in cross-validation on the training images.
    steps: int = 0
    history: list[Epoch] = []
    stopped: bool = False
    diverged: bool = False

    @property
    def best(self) -> Epoch | None:
        return min(self.history, key=lambda epoch: epoch.loss, default=None)


class CheckpointRecord(Document):
    tag: str
    key: str
    base: str
    architecture: str
    seed: int
    images: str  # A digest of the images that it had, since rejected and unavailable ones are dropped.
    final: bool  # False if an image was unavailable, or training is unfinished: the tag is then trained again.
    epoch: int  # The finished epochs behind `state`.
    step: int  # The steps into the next epoch.
    candidates: list[CandidateHistory] = Field(alias="courses")
    chosen: int
    steps: int  # The chosen candidate's optimizer steps behind `state`.
    seconds: float
    near_duplicates: int = 0  # Held-out images that look like a training image.


@dataclass(frozen=True)
class LabelledImages:
    """Images by hash, with their 0/1 labels and, where they were scored, a head's logits."""

    images: list[str]
    labels: np.ndarray
    logits: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @property
    def counts(self) -> Counts:
        positive = int(self.labels.sum())
        return Counts(positive=positive, negative=len(self.labels) - positive)

    def where(self, mask: Sequence[bool] | np.ndarray) -> "LabelledImages":
        """The images for which `mask` is true."""
        kept = np.asarray(mask, bool)
        logits = self.logits[kept] if len(self.logits) else self.logits
        return LabelledImages(list(compress(self.images, kept)), self.labels[kept], logits)

    def arrays(self, split: str) -> dict[str, np.ndarray]:
        packed = np.frombuffer(bytes.fromhex("".join(self.images)), np.uint8).reshape(-1, 16)
        return {f"{split}.images": packed, f"{split}.labels": self.labels, f"{split}.logits": self.logits}

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray], split: str) -> "LabelledImages":
        text = arrays[f"{split}.images"].tobytes().hex()
        images = [text[at : at + 32] for at in range(0, len(text), 32)]
        return cls(images, arrays[f"{split}.labels"], arrays[f"{split}.logits"])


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

    def dumps(self) -> bytes:
        record = self.record.dumps().decode()
        metadata = {"format": str(FORMAT), METADATA_KEY: record, "checksum": _checksum(self.arrays)}
        return tensorfile.dumps(self.arrays, metadata)

    def write(self, path: Path) -> None:
        files.write_bytes(path, self.dumps())

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            arrays, metadata = tensorfile.loads(files.read_bytes(path))
            refuse_newer(int(metadata["format"]), FORMAT, path)
            if metadata["checksum"] != _checksum(arrays):
                raise ValueError
            return cls(CheckpointRecord.loads(metadata[METADATA_KEY].encode(), path), arrays)
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{path} is damaged") from None

    @classmethod
    def read_if_intact(cls, path: Path) -> "Checkpoint | None":
        return files.if_intact(cls.read, path)


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
