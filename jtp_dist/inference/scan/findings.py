"""Collect the cases where a head and a label disagree. Memory stays bounded, however large the library is."""

from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.library.tag_labels import TagImages
from jtp_dist.workspace.checkpoints import Checkpoint, LabelledImages

FINDING = np.dtype([("tag", "i4"), ("image", "i4"), ("state", "u1"), ("left_out", "?"), ("logit", "f4")])
_TRIM_EVERY = 200_000  # New findings, or as many as were kept, after which all are trimmed to each tag's top.


class LabelState(IntEnum):
    UNTAGGED = 0  # No source gives the image this tag.
    POSITIVE = 1
    NEGATIVE = 2  # The image is in the tag's `negative` folder.
    IGNORED = 3


def label_states(labels: TagImages, images: int) -> np.ndarray:
    """Each image's LabelState for one tag. A corrected label is never doubted."""
    states = np.zeros(images, np.uint8)
    states[labels.positives] = LabelState.POSITIVE
    states[labels.given] = LabelState.NEGATIVE
    states[labels.ignored] = LabelState.IGNORED
    states[labels.corrected.images] = LabelState.IGNORED
    return states


def left_out_scores(checkpoint: Checkpoint) -> LabelledImages:
    """The training images, scored as though the head had not seen them. Without a solve there are none.

    A head has learnt its training images' wrong labels too, so its own scores would vouch for them.
    """
    trained_on = set(checkpoint.split("train").images)
    scored = checkpoint.calibration.drawn  # It has not learnt from the others.
    return scored.where([image in trained_on for image in scored.images])


class LabelTable:
    """Every image's label for every tag. It is written a tag at a time, and read a chunk of images at a time.

    A million images and 10,000 tags take 2.5 GB at two bits each, so the table lies in a file.
    """

    def __init__(self, path: Path, images: int, states_by_tag: Iterable[np.ndarray]) -> None:
        with path.open("wb") as file:
            for states in states_by_tag:
                file.write(np.packbits([states & 1, states & 2], axis=1).tobytes())
        self._planes = np.memmap(path, mode="r").reshape(-1, 2, -(-images // 8))

    def states(self, images: range) -> np.ndarray:
        """The LabelStates [images, tags] of images that start at a multiple of 8."""
        planes = np.unpackbits(self._planes[:, :, images.start // 8 : -(-images.stop // 8)], 2, len(images))
        return np.asarray(planes[:, 0] + 2 * planes[:, 1]).T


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
