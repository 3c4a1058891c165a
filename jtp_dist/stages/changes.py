"""What has changed for a tag since it was last trained: whether to train it again, and whether its labels look broken.

Both come from the checkpoint of that training, which holds its images, their labels and their held-out scores.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from jtp_dist import metrics
from jtp_dist.data.catalog import Catalog
from jtp_dist.data.split import SPLITS, TagSplits
from jtp_dist.manifest.settings import Tag
from jtp_dist.workspace.checkpoints import Checkpoint

# The settings that say what a tag means, and those that also choose its images.
DEFINITION = frozenset({"positive", "ignore"})
IMAGE_SETTINGS = DEFINITION | {
    *("hard_negatives", "negatives_per_positive", "library_negatives", "max_positives", "seed"),
    *("validation_samples", "validation_fraction", "test_fraction", "test_negatives_per_positive"),
}
_TRAIN_NOTHING = {
    *("name", "category", "implies", "validation_thresholds", "threshold", "min_precision", "init_from_file"),
    *("force", "gate", "pin", "retrain_after", "checkpoint_interval"),
}

_NEW_SAMPLE = 0.25  # Of the negatives.
# Labels look broken once the head's agreement with them is under this share of what it was when they were accepted.
_LEAST_AGREEMENT = 0.8
_FEWEST_FLIPS = 3
_LEAST_SKILL = 0.1  # A head that ranks worse than this says nothing of the labels.


def training_settings(tag: Tag) -> dict[str, Any]:
    """The settings that are not at their defaults and that can change a head, so that a reason can name them."""
    return tag.model_dump(mode="json", exclude=_TRAIN_NOTHING, exclude_defaults=True)


@dataclass(frozen=True, kw_only=True)
class LabelChanges:
    """Today's images of a tag, against those of its last training."""

    positives: int  # Then.
    added: int  # Positives that it had not seen.
    gone: int  # Positives that are gone or ignored, or that max_positives has displaced.
    unlabelled: int  # Positives of which the sources now say nothing.
    gained: int  # Negatives that are now positive.
    lost: int  # Positives that are now negative.
    new_negatives: int
    negatives: int  # Today.
    average_precision: tuple[float, float]  # Of its held-out scores, under the labels of then and of today.
    agreement: float  # The second over the first, each less what chance gives.

    @property
    def count(self) -> int:
        return self.added + self.gone + self.unlabelled + self.gained + self.lost

    def call_for_training(self, retrain_after: float) -> bool:
        return self.count >= retrain_after * self.positives or self.new_negatives >= _NEW_SAMPLE * self.negatives

    def __str__(self) -> str:
        def counted(sign: str, count: int, noun: str) -> list[str]:
            return [f"{sign}{count:,} {noun}{'s' * (count != 1)}"] if count else []

        corrected = [f"{self.gained + self.lost:,} corrected"] if self.gained + self.lost else []
        words = counted("+", self.added, "positive") + counted("-", self.gone + self.unlabelled, "positive") + corrected
        return ", ".join(words + counted("+", self.new_negatives, "negative")) or "its negatives or splits changed"

    def agreement_since_accepted(self, earlier: float, allow_shrink: bool) -> float:
        """`earlier` is this product over the trainings before, so that small steps add up. Repairs win it back."""
        still_labelled = 1 if allow_shrink else 1 - self.unlabelled / self.positives
        return min(1.0, earlier * self.agreement * still_labelled)

    def fault(self, earlier: float, allow_shrink: bool) -> str | None:
        """Why the labels look broken, or None. Honest corrections pass, since they agree with the head."""
        dropped = self.lost + (0 if allow_shrink else self.unlabelled)
        agreement = self.agreement_since_accepted(earlier, allow_shrink)
        if dropped + self.gained < _FEWEST_FLIPS or (agreement >= _LEAST_AGREEMENT and 2 * dropped <= self.positives):
            return None
        before, today = self.average_precision
        return (
            f"{dropped} of its {self.positives} positives have lost the label, and {self.gained} negatives have gained "
            f"it. On the same images, its head's average precision went from {before:.2f} to {today:.2f}"
            + (f", after earlier changes had cost it {1 - earlier:.0%}" if earlier < 0.995 else "")
        )


class LabelComparison:
    def __init__(self, catalog: Catalog, rejected: Collection[str]) -> None:
        """Checkpoints lack the `rejected` images, which therefore count as no change."""
        self._keys = _keys(np.frombuffer(bytes.fromhex("".join(catalog.hashes)), np.uint8))
        self._labelled = np.logical_or.reduce(catalog.labelled)
        self._rejected = self._numbers(np.frombuffer(bytes.fromhex("".join(rejected)), np.uint8))

    def changes(self, then: Checkpoint, today: TagSplits) -> LabelChanges:
        images, labels = (
            np.concatenate([then.arrays[f"{split}.{name}"] for split in SPLITS]) for name in ("images", "labels")
        )
        numbers = self._usable(images, today)
        was_positive = labels == 1
        now = self._labels(numbers, today)
        positives, negatives = (
            np.setdiff1d(np.concatenate(own), self._rejected) for own in zip(*today.splits, strict=True)
        )
        unlabelled = was_positive & (numbers >= 0) & (now < 0)
        before, after = self._average_precisions(then, today)
        skills = [(precision - chance) / max(1 - chance, 1e-9) for precision, chance in (before, after)]
        return LabelChanges(
            positives=int(was_positive.sum()),
            added=len(np.setdiff1d(positives, numbers)),
            gone=int(np.sum(was_positive & ~unlabelled & (now != 0) & ~np.isin(numbers, positives))),
            unlabelled=int(unlabelled.sum()),
            gained=int(np.sum(~was_positive & (now == 1))),
            lost=int(np.sum(was_positive & (now == 0))),
            new_negatives=len(np.setdiff1d(negatives, numbers)),
            negatives=len(negatives),
            average_precision=(before[0], after[0]),
            agreement=max(skills[1], 0) / skills[0] if skills[0] >= _LEAST_SKILL else 1.0,
        )

    def _average_precisions(self, then: Checkpoint, today: TagSplits) -> list[tuple[float, float]]:
        """Each with what chance gives, on the scored images that are still labelled."""
        name = then.calibration_name
        now = self._labels(self._usable(then.arrays[f"{name}.images"], today), today)
        logits, labels = (then.arrays[f"{name}.{part}"][now >= 0] for part in ("logits", "labels"))
        return [
            (metrics.average_precision(logits, own), own.sum() / max(len(own), 1)) for own in (labels, now[now >= 0])
        ]

    def _numbers(self, hashes: np.ndarray) -> np.ndarray:
        """The catalog's numbers of hashes given as bytes, and -1 for an image that is gone."""
        keys = _keys(hashes)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[places] == keys, places, -1)

    def _usable(self, hashes: np.ndarray, today: TagSplits) -> np.ndarray:
        """As `_numbers`, with the images that the tag now ignores as gone."""
        numbers = self._numbers(hashes)
        return np.where(np.isin(numbers, today.ignored), -1, numbers)

    def _labels(self, numbers: np.ndarray, today: TagSplits) -> np.ndarray:
        """1, 0, or -1 for an image that is gone or unlabelled."""
        negative = (numbers >= 0) & (self._labelled[numbers] | np.isin(numbers, today.given))
        return np.where(np.isin(numbers, today.positives), 1, np.where(negative, 0, -1))


def _keys(hashes: np.ndarray) -> np.ndarray:
    """The first 64 bits of each 16-byte hash, which sort as the hashes do."""
    return hashes.reshape(-1, 16).view(">u8")[:, 0].astype(np.uint64)
