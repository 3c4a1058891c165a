"""Where heads and labels disagree: each tag's most confident cases, in memory that no library's size changes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from jtp_dist import metrics
from jtp_dist.inference.scan.label_matrix import LabelState

FINDING = np.dtype(
    [("tag", "i4"), ("image", "i4"), ("positive", "?"), ("refitted", "?"), ("logit", "f4"), ("threshold", "f4")]
)
_TRIM_EVERY = 200_000  # Findings.


class TopFindings:
    """Each tag's `top` most confident findings, and how many it has in all. The order of arrival does not matter."""

    def __init__(self, tags: int, top: int) -> None:
        self.counts, self._top = np.zeros(tags, np.int64), top
        self._kept, self._waiting = [np.zeros(0, FINDING)], 0
        self._bar = np.full(tags, -np.inf)  # Below it, a finding can no longer lead.

    def add(self, findings: np.ndarray) -> None:
        self.counts += np.bincount(findings["tag"], minlength=len(self.counts))
        self._keep(findings)

    def merge(self, other: "TopFindings") -> None:
        self.counts += other.counts
        self._keep(other.ranked())

    def ranked(self) -> np.ndarray:
        """Most confident first."""
        found = np.concatenate(self._kept)
        found = found[np.lexsort((found["image"], -_confidence(found), found["tag"]))]
        place = np.arange(len(found)) - np.searchsorted(found["tag"], found["tag"])
        last = found[place == self._top - 1]
        self._bar[last["tag"]] = _confidence(last)
        found = found[place < self._top]
        self._kept, self._waiting = [found], 0
        return found[np.argsort(-_confidence(found), kind="stable")]

    def _keep(self, findings: np.ndarray) -> None:
        self._kept.append(findings[_confidence(findings) >= self._bar[findings["tag"]]])
        self._waiting += len(self._kept[-1])
        if self._waiting >= _TRIM_EVERY:
            self.ranked()


@dataclass
class Findings:
    missing: TopFindings  # No source gives the tag, and the head does.
    suspect: TopFindings  # A source says one thing, and the head the other.
    scored: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)  # Reasons, by image hash.
    extracted: set[str] = field(default_factory=set)

    @classmethod
    def empty(cls, tags: int, top: int) -> "Findings":
        return cls(TopFindings(tags, top), TopFindings(tags, top))

    def judge(
        self,
        tags: np.ndarray | int,
        images: np.ndarray,
        state: np.ndarray,
        logits: np.ndarray,
        thresholds: np.ndarray | float,
        refitted: bool,
    ) -> None:
        """`state` and `logits` have one shape, and the others broadcast to it."""
        seen = metrics.probabilities(logits) >= thresholds
        fields = {
            "tag": tags,
            "image": images,
            "positive": state == LabelState.POSITIVE,
            "refitted": refitted,
            "logit": logits,
            "threshold": thresholds,
        }
        contradicted = state == np.where(seen, LabelState.NEGATIVE, LabelState.POSITIVE)
        for leaders, chosen in ((self.missing, seen & (state == LabelState.UNTAGGED)), (self.suspect, contradicted)):
            findings = np.empty(np.count_nonzero(chosen), FINDING)
            for name, values in fields.items():
                findings[name] = np.broadcast_to(values, chosen.shape)[chosen]
            leaders.add(findings)

    def merge(self, others: Iterable["Findings"]) -> None:
        for other in others:
            self.missing.merge(other.missing)
            self.suspect.merge(other.suspect)
            self.scored += other.scored
            self.unreadable |= other.unreadable
            self.extracted |= other.extracted


def _confidence(findings: np.ndarray) -> np.ndarray:
    """The log-odds that the label is wrong."""
    return np.where(findings["positive"], -findings["logit"], findings["logit"])
