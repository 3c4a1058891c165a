"""What the trainer is given for one tag. Nothing here imports torch."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jtp_dist.manifest.settings import Recipe, Tag
from jtp_dist.storage.documents import digest
from jtp_dist.workspace.checkpoints import (
    CandidateHistory,
    Checkpoint,
    CheckpointRecord,
    Counts,
    IncompleteLabels,
    LabelledImages,
)

_DRAWN = 750
_DRAWN_PER_POSITIVE = 2


def draw_size(positives: int) -> int:
    """How many negatives of the library sample a tag with this many positives is solved on."""
    return max(_DRAWN, _DRAWN_PER_POSITIVE * positives)


def epoch_counts(tag: Tag, counts: Counts, least: int) -> Counts:
    """How many of a split's images one epoch uses: with a library sample, `least` negatives or the tag's ratio."""
    if not tag.library_negatives:
        return counts
    negatives = max(round(tag.negatives_per_positive * counts.positive), least)
    return Counts(positive=counts.positive, negative=min(negatives, counts.negative))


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
    library: Counts | None = None  # The images of each class that the head will meet.
    bits: int = 16  # Of each cached number.
    unfair: frozenset[str] = frozenset()  # Images that somebody chose, such as hard negatives.
    answered: frozenset[str] = frozenset()  # Images that a correction answers.
    incomplete: IncompleteLabels | None = None  # None if an absent label is a no.
    sure: frozenset[str] = frozenset()  # Otherwise, the negatives that are known to lack the tag.

    @property
    def images(self) -> list[str]:
        return self.train.images + self.validation.images + self.test.images

    @cached_property
    def digest(self) -> str:
        return digest(self.images)

    @cached_property
    def train_and_validation(self) -> LabelledImages:
        return self.train + self.validation

    @cached_property
    def fair(self) -> np.ndarray:
        """Which of `train_and_validation` are a fair sample of their class."""
        return ~self.train_and_validation.among(self.unfair)

    @cached_property
    def screened(self) -> np.ndarray:
        """Which of `train_and_validation` the draw may pass over. Chosen and answered images are all kept."""
        images = self.train_and_validation
        screened = (images.labels == 0) & self.fair & ~images.among(self.answered)
        if not all(recipe.solve for recipe in self.recipes):  # A head without a solve has only its validation scores.
            screened[len(self.train.images) :] = False
        return screened

    @property
    def can_validate(self) -> bool:
        return 0 < self.validation.counts.positive < len(self.validation.images)

    @property
    def needs_detector(self) -> bool:
        """A detector has seen the training labels, so only validation images can tell what it is worth."""
        return self.can_validate and any(recipe.query == "detector" for recipe in self.recipes)

    @property
    def solves(self) -> bool:
        return any(recipe.solve for recipe in self.recipes)

    @property
    def takes_steps(self) -> bool:
        """Only validation images can tell when to stop."""
        return self.can_validate and any(recipe.max_epochs for recipe in self.recipes)

    @property
    def most_drawn(self) -> int:
        """About how many training and validation images are pooled for the tag, at most."""
        if not all(recipe.solve for recipe in self.recipes):
            return len(self.fair)
        positives = self.train_and_validation.counts.positive
        return min(len(self.fair), positives + draw_size(positives) + len(self.unfair | self.answered))

    @property
    def odds(self) -> float:
        """The positives for each negative in the library."""
        counts = self.library or self.train_and_validation.counts
        return counts.positive / counts.negative

    @property
    def step_images(self) -> int:
        return self.tag.batch * self.tag.accumulate

    @cached_property
    def epoch_counts(self) -> Counts:
        return epoch_counts(self.tag, self.train.counts, least=self.step_images - self.train.counts.positive)

    @property
    def epoch_steps(self) -> int:
        return (self.epoch_counts.positive + self.epoch_counts.negative) // self.step_images

    @cached_property
    def epoch_validation(self) -> LabelledImages:
        """The validation images that are scored after each epoch. They are in the ratio of an epoch."""
        negatives = epoch_counts(self.tag, self.validation.counts, least=self.tag.validation_samples).negative
        return self.validation.where(
            (self.validation.labels == 1) | ((self.validation.labels == 0).cumsum() <= negatives)
        )

    def last_epoch(self, recipe: Recipe) -> int:
        return (
            min(recipe.max_epochs, math.ceil(recipe.max_steps / self.epoch_steps))
            if recipe.max_steps
            else recipe.max_epochs
        )

    def saved(self, name: str) -> Checkpoint | None:
        """The checkpoint with this file name, if it is intact and was trained on the same images."""
        checkpoint = Checkpoint.read_if_intact(self.folder / name)
        return checkpoint if checkpoint and checkpoint.record.images == self.digest else None

    def record(
        self, architecture: str, candidates: list[CandidateHistory], chosen: int, **facts: Any
    ) -> CheckpointRecord:
        """`facts` are the record's other fields."""
        return CheckpointRecord(
            tag=self.tag.name,
            key=self.key,
            base=self.base,
            architecture=architecture,
            seed=self.tag.seed,
            bits=self.bits,
            images=self.digest,
            candidates=candidates,
            chosen=chosen,
            **{"step": 0} | facts,
        )

    def generator(self, *purpose: int) -> np.random.Generator:
        """A random generator that depends on the seed, the tag and `purpose` alone, and so on no rank or pack."""
        return np.random.default_rng([self.tag.seed, int(digest(self.tag.name), 16), *purpose])
