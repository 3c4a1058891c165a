"""What the trainer is given for one tag. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jtp_dist.manifest.settings import Recipe, Tag
from jtp_dist.storage.documents import digest
from jtp_dist.workspace.checkpoints import Checkpoint, LabelledImages


@dataclass(frozen=True, kw_only=True)
class TagTask:
    """A tag to train, with those of its images that the cache has."""

    tag: Tag
    key: str
    base: str  # The base's key.
    recipes: list[Recipe]  # One for each candidate.
    start_files: dict[str, str]  # The planned hash of each init_from_file.
    folder: Path  # For its checkpoints.
    train: LabelledImages
    validation: LabelledImages
    test: LabelledImages
    complete: bool  # False if an image's file was unavailable. The tag is then trained again on the next run.

    @property
    def images(self) -> list[str]:
        return self.train.images + self.validation.images + self.test.images

    @property
    def step_images(self) -> int:
        return self.tag.batch * self.tag.accumulate

    @property
    def epoch_steps(self) -> int:
        return len(self.train.images) // self.step_images

    def saved(self, name: str) -> Checkpoint | None:
        """The checkpoint with this file name, if it is intact and was trained on the same images."""
        checkpoint = Checkpoint.read_if_intact(self.folder / name)
        return checkpoint if checkpoint and checkpoint.record.images == digest(self.images) else None

    def generator(self, *purpose: int) -> np.random.Generator:
        """A random generator that depends on the seed, the tag and `purpose` alone, and so on no rank or pack."""
        return np.random.default_rng([self.tag.seed, int(digest(self.tag.name), 16), *purpose])
