"""Collect the cases where a head and a label disagree. Memory stays bounded, however large the library is."""

import numpy as np

from jtp_dist import metrics
from jtp_dist.inference.scan.labels import LabelState

FINDING = np.dtype([("tag", "i4"), ("image", "i4"), ("state", "u1"), ("left_out", "?"), ("logit", "f4")])
_TRIM_EVERY = 200_000  # New findings, or as many as were kept, after which all are trimmed to each tag's top.


def disagreements(
    tags: np.ndarray | int,
    images: np.ndarray,
    states: np.ndarray,
    logits: np.ndarray,
    thresholds: np.ndarray | float,
    left_out: bool = False,
) -> np.ndarray:
    """The FINDINGs among `logits` and their LabelStates. The other arguments broadcast to the shape of those."""
    predicted = metrics.probabilities(logits) >= thresholds
    found = (predicted != (states == LabelState.POSITIVE)) & (states != LabelState.IGNORED)
    findings = np.empty(np.count_nonzero(found), FINDING)
    for name, values in {"tag": tags, "image": images, "state": states, "left_out": left_out, "logit": logits}.items():
        findings[name] = np.broadcast_to(values, found.shape)[found]
    return findings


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
        self._kept.append(findings[_confidence(findings) >= self._cutoff[findings["tag"]]])
        self._untrimmed += len(self._kept[-1])
        if self._untrimmed >= max(_TRIM_EVERY, len(self._kept[0])):
            self.ranked()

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


def _confidence(findings: np.ndarray) -> np.ndarray:
    """Return the log-odds that each finding's label is wrong."""
    return np.where(findings["state"] == LabelState.POSITIVE, -findings["logit"], findings["logit"])
