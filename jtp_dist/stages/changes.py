"""What has changed for a tag since it was last trained: whether to train it again, and whether its labels look broken.

Both come from the checkpoint of that training, which holds its images, their labels and their held-out scores.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from jtp_dist import metrics
from jtp_dist.library.catalog import Catalog
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.split import SPLITS, TagSplits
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

_NEW_SAMPLE = 0.05  # Of the negatives.
_PATIENCE_AFTER_ROLLBACK = 5  # So that the next night's few images do not undo it.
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
    corrected: int  # Labels that corrections have turned. They are in none of the other counts, and are never a fault.
    new_negatives: int
    negatives: int  # Today.
    # Of its held-out scores, under the labels of then and of today, if any differ.
    average_precision: tuple[float, float]
    agreement: float  # The second over the first, each less what chance gives.

    @property
    def count(self) -> int:
        return self.added + self.gone + self.unlabelled + self.gained + self.lost + self.corrected

    def call_for_training(self, retrain_after: float, restored: bool) -> bool:
        patience = _PATIENCE_AFTER_ROLLBACK if restored else 1
        enough_positives = self.count >= patience * retrain_after * self.positives
        return enough_positives or self.new_negatives >= patience * _NEW_SAMPLE * self.negatives

    def __str__(self) -> str:
        def counted(sign: str, count: int, noun: str) -> list[str]:
            return [f"{sign}{count:,} {noun}{'' if count == 1 else 's'}"] if count else []

        turned = self.gained + self.lost + self.corrected
        corrected = [f"{turned:,} corrected"] if turned else []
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


# What holds of an image today, as bits. The first three are the same for all tags.
_PRESENT, _LABELLED, _REJECTED, _POSITIVE, _GIVEN, _IGNORED, _CORRECTED, _USED = (1 << bit for bit in range(8))


class LabelComparison:
    def __init__(self, catalog: Catalog, rejected: Collection[str]) -> None:
        """Checkpoints lack the `rejected` images, which therefore count as no change."""
        self._search = catalog.images.search
        self._flags = np.zeros(len(catalog.images) + 1, np.uint8)  # The last is for the number -1, of an image gone.
        self._flags[self._search.numbers(raw_hashes(rejected))] = _REJECTED
        labelled = np.logical_or.reduce(catalog.labelled)
        self._flags[:-1] |= np.where(labelled, _PRESENT | _LABELLED, _PRESENT).astype(np.uint8)

    def changes(self, then: Checkpoint, today: TagSplits) -> LabelChanges:
        images, labels = (
            np.concatenate([then.arrays[f"{split}.{name}"] for split in SPLITS]) for name in ("images", "labels")
        )
        used = [np.concatenate(own) for own in zip(*today.splits, strict=True)]
        flags = self._flags_of(images, today, used)
        positives, negatives = (int(np.count_nonzero(self._flags.take(own) & _REJECTED == 0)) for own in used)
        was_positive = labels == 1
        now = _labels(flags)
        still_used = flags & (_USED | _REJECTED) == _USED
        is_corrected = flags & _CORRECTED > 0
        unlabelled = was_positive & (flags & (_PRESENT | _IGNORED) == _PRESENT) & (now < 0)
        turned = (now >= 0) & (now != was_positive)
        before = after = (1.0, 0.0)
        if (unlabelled | turned & ~is_corrected).any():  # On most nights no label has changed, so none is compared.
            scored = then.arrays[f"{then.calibration_name}.images"]
            before, after = _average_precisions(then, self._flags_of(scored, today, []))
        skills = [(precision - chance) / max(1 - chance, 1e-9) for precision, chance in (before, after)]
        return LabelChanges(
            positives=int(was_positive.sum()),
            added=positives - int(np.sum(still_used & (now == 1))),
            gone=int(np.sum(was_positive & ~unlabelled & (now != 0) & ~still_used)),
            unlabelled=int(unlabelled.sum()),
            gained=int(np.sum(turned & ~was_positive & ~is_corrected)),
            lost=int(np.sum(turned & was_positive & ~is_corrected)),
            corrected=int(np.sum(turned & is_corrected)),
            new_negatives=negatives - int(np.sum(still_used & (now == 0))),
            negatives=negatives,
            average_precision=(before[0], after[0]),
            agreement=max(skills[1], 0) / skills[0] if skills[0] >= _LEAST_SKILL else 1.0,
        )

    def _flags_of(self, hashes: np.ndarray, today: TagSplits, used: list[np.ndarray]) -> np.ndarray:
        """The tag's bits are set in the shared array and cleared again, since a copy would cost images × tags."""
        own = [(today.positives, _POSITIVE), (today.given, _GIVEN), (today.ignored, _IGNORED)]
        own += [(today.corrected, _CORRECTED), *((images, _USED) for images in used)]
        for images, flag in own:
            self._flags[images] |= flag
        found = self._flags.take(self._search.numbers(hashes))
        for images, _ in own:
            self._flags[images] &= _PRESENT | _LABELLED | _REJECTED
        return found


def _labels(flags: np.ndarray) -> np.ndarray:
    """1, 0, or -1 for an image that is gone, ignored or unlabelled."""
    negative = (flags & (_LABELLED | _GIVEN) > 0) & (flags & _IGNORED == 0)
    return np.where(flags & _POSITIVE, 1, np.where(negative, 0, -1))


def _average_precisions(then: Checkpoint, flags: np.ndarray) -> list[tuple[float, float]]:
    """Under the labels of then and of today, each with what chance gives, on the images that sources still label.

    A negative that was not drawn counts with the score of the drawn one that stands for it, which the screen ranked
    alike. With the drawn ones alone, one changed label would count as dozens, and most changes as none.
    """
    now = _labels(flags)
    compared = (now >= 0) & (flags & _CORRECTED == 0)
    logits, labels = (then.arrays[f"{then.calibration_name}.{part}"][compared] for part in ("logits", "labels"))
    return [(metrics.average_precision(logits, own), own.sum() / max(len(own), 1)) for own in (labels, now[compared])]
