"""Every image's label for every tag. It is written a tag at a time, and read a chunk of images at a time.

A million images and 10,000 tags take 2.5 GB at two bits each, so the table lies in a file.
"""

from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

import numpy as np

from jtp_dist.library.tag_labels import TagImages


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


class LabelTable:
    def __init__(self, path: Path, images: int, states_by_tag: Iterable[np.ndarray]) -> None:
        with path.open("wb") as file:
            for states in states_by_tag:
                file.write(np.packbits([states & 1, states & 2], axis=1).tobytes())
        self._planes = np.memmap(path, mode="r").reshape(-1, 2, -(-images // 8))

    def states(self, images: range) -> np.ndarray:
        """The LabelStates [images, tags] of images that start at a multiple of 8."""
        planes = np.unpackbits(self._planes[:, :, images.start // 8 : -(-images.stop // 8)], 2, len(images))
        return np.asarray(planes[:, 0] + 2 * planes[:, 1]).T
