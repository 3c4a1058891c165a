"""The tags that `predict` can give, and the way from an image's logits to those that apply."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.model.built_in import BuiltInTags
from jtp_dist.workspace.plans import ExportSettings


@dataclass(frozen=True)
class Tagged:
    """One image's result. The arrays have an entry for each tag of the vocabulary."""

    path: Path
    hash: str  # Empty if nothing needed it.
    probabilities: np.ndarray
    positive: np.ndarray

    def ranked(self) -> list[int]:
        """The numbers of the tags that apply, the likeliest first."""
        numbers = np.flatnonzero(self.positive)
        return numbers[np.argsort(-self.probabilities[numbers], kind="stable")].tolist()

    def by_tag(self, only_positive: bool) -> Iterable[tuple[int, float, bool]]:
        """Each tag's number, probability and whether it applies, in the vocabulary's order."""
        tags = np.flatnonzero(self.positive | (not only_positive))
        return zip(tags.tolist(), self.probabilities[tags].tolist(), self.positive[tags].tolist(), strict=True)


@dataclass(frozen=True)
class Vocabulary:
    names: list[str]  # Our tags, and then the base's.
    thresholds: np.ndarray
    implies: dict[int, list[int]]
    built_in_rows: list[int]  # The base's rows for the tags after ours.

    @classmethod
    def of(
        cls,
        ours: Mapping[str, float],
        listed: Mapping[str, ExportSettings],
        built_in: BuiltInTags | None,
        threshold: float | None,
    ) -> "Vocabulary":
        """`ours` are our tags with their thresholds, and `threshold` replaces all. Our head wins over the base's."""
        base = built_in.tags if built_in else {}
        rows = {name: row for row, name in enumerate(base) if name not in ours}
        chosen = {name: base[name].calibrated() for name in rows}
        thresholds = {**ours, **{name: found[0] if found else np.inf for name, found in chosen.items()}}
        numbers = {name: number for number, name in enumerate(thresholds)}
        implies = {}
        for name, number in numbers.items() if built_in else ():
            implied = [*(listed[name].implies if name in ours else ()), *(base[name].implies if name in base else ())]
            implies[number] = [numbers[other] for other in implied if other in numbers]
        own = np.array([*thresholds.values()])
        return cls([*numbers], own if threshold is None else np.full_like(own, threshold), implies, [*rows.values()])

    def tag(self, path: Path, image: str, logits: np.ndarray) -> Tagged:
        """A tag applies if it reaches its threshold, or if a tag that applies implies it."""
        probabilities = metrics.probabilities(logits)
        positive = probabilities >= self.thresholds
        unfollowed = np.flatnonzero(positive).tolist() if self.implies else []
        while unfollowed:
            for implied in self.implies[unfollowed.pop()]:
                if not positive[implied]:
                    positive[implied] = True
                    unfollowed.append(implied)
        return Tagged(path, image, probabilities, positive)
