"""Collect the cases where a head and a label disagree. Memory stays bounded, however large the library is."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.inference.scan.work import FORMAT, LabelState, read_arrays
from jtp_dist.storage import arrays

FINDING = np.dtype(
    [("tag", "i4"), ("image", "i4"), ("positive", "?"), ("refitted", "?"), ("logit", "f4"), ("threshold", "f4")]
)
_TRIM_EVERY = (
    200_000  # The kept findings are trimmed to each tag's top after so many new ones, or as many as were kept.
)


class TopFindings:
    """Keeps each tag's `top` most confident findings, and counts all of them. The order of arrival does not matter."""

    def __init__(self, tags: int, top: int) -> None:
        self.counts = np.zeros(tags, np.int64)
        self._top = top
        self._kept = [np.zeros(0, FINDING)]
        self._untrimmed = 0
        self._cutoff = np.full(tags, -np.inf)  # A less confident finding can no longer reach its tag's top.

    def add(self, findings: np.ndarray) -> None:
        self.counts += np.bincount(findings["tag"], minlength=len(self.counts))
        self._keep(findings)

    def merge(self, counts: np.ndarray, ranked: np.ndarray) -> None:
        self.counts += counts
        self._keep(ranked)

    def ranked(self) -> np.ndarray:
        """Trim to each tag's top findings, and return them with the most confident first."""
        found = np.concatenate(self._kept)
        found = found[np.lexsort((found["image"], -_confidence(found), found["tag"]))]
        position = np.arange(len(found)) - np.searchsorted(found["tag"], found["tag"])
        last = found[position == self._top - 1]
        self._cutoff[last["tag"]] = _confidence(last)
        found = found[position < self._top]
        self._kept = [found]
        self._untrimmed = 0
        return found[np.argsort(-_confidence(found), kind="stable")]

    def _keep(self, findings: np.ndarray) -> None:
        self._kept.append(findings[_confidence(findings) >= self._cutoff[findings["tag"]]])
        self._untrimmed += len(self._kept[-1])
        if self._untrimmed >= max(_TRIM_EVERY, len(self._kept[0])):
            self.ranked()


@dataclass
class Findings:
    missing: TopFindings  # The head predicts the tag, and no source gives it.
    suspect: TopFindings  # The head contradicts a source's label.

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
        """Record where predictions and labels disagree. The other arguments broadcast to the shape of `state` and
        `logits`.
        """
        predicted = metrics.probabilities(logits) >= thresholds
        fields = {
            "tag": tags,
            "image": images,
            "positive": state == LabelState.POSITIVE,
            "refitted": refitted,
            "logit": logits,
            "threshold": thresholds,
        }
        contradicted = state == np.where(predicted, LabelState.NEGATIVE, LabelState.POSITIVE)
        for top_findings, chosen in (
            (self.missing, predicted & (state == LabelState.UNTAGGED)),
            (self.suspect, contradicted),
        ):
            findings = np.empty(np.count_nonzero(chosen), FINDING)
            for name, values in fields.items():
                findings[name] = np.broadcast_to(values, chosen.shape)[chosen]
            top_findings.add(findings)

    def write(self, path: Path) -> None:
        """At 10,000 tags a rank's findings take 180 MB, too much for the process group."""
        stored: arrays.Arrays = {}
        for name, own in self._lists.items():
            stored |= {name: own.ranked().view(np.uint8), f"{name}.counts": own.counts}
        arrays.write(path, FORMAT, stored)

    def merge(self, path: Path) -> None:
        stored = read_arrays(path)
        for name, own in self._lists.items():
            own.merge(stored[f"{name}.counts"], stored[name].view(FINDING))

    @property
    def _lists(self) -> dict[str, TopFindings]:
        return {"missing": self.missing, "suspect": self.suspect}


@dataclass(frozen=True)
class RankResult:
    findings: Path
    scored: int
    extracted: int
    unreadable: dict[str, str]  # Reasons, by path.


def _confidence(findings: np.ndarray) -> np.ndarray:
    """Return the log-odds that each finding's label is wrong."""
    return np.where(findings["positive"], -findings["logit"], findings["logit"])
