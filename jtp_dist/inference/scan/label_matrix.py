"""The current label of every image for every tag, packed small enough to send to each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from jtp_dist.data.split import label, labels_used
from jtp_dist.manifest.settings import Tag
from jtp_dist.runtime import stop
from jtp_dist.workspace.library import Library


class LabelState(IntEnum):
    UNTAGGED = 0  # No source gives the image this tag.
    POSITIVE = 1
    NEGATIVE = 2  # The image is in the tag's `negative` folder.
    IGNORED = 3


@dataclass(frozen=True)
class LabelMatrix:
    tags: list[str]
    images: list[str]  # Sorted hashes. An image's number is its index in this list.
    paths: list[str]
    bits: np.ndarray  # Each LabelState as two bits, packed along the images: [tags, 2, images / 8].

    @classmethod
    def of(cls, library: Library, tags: Sequence[Tag]) -> "LabelMatrix":
        catalog = library.catalog
        count = len(library.catalog.hashes)
        bits = np.zeros((len(tags), 2, -(-count // 8)), np.uint8)
        for number, tag in enumerate(tags):
            stop.check()
            labels = label(tag, catalog, library.relations)
            ignored = catalog.mask(catalog.having, labels_used(tag, library.relations)[1])
            bits[number] = np.packbits(np.stack([labels.positive | ignored, labels.given | ignored]), 1)
        return cls([tag.name for tag in tags], catalog.hashes, [str(library.path(i)) for i in range(count)], bits)

    def state(self, tags: np.ndarray | int, images: np.ndarray) -> np.ndarray:
        """Return the LabelState for each tag number and image number. The two arguments are broadcast."""
        low, high = ((self.bits[tags, bit, images >> 3] >> (7 - (images & 7))) & 1 for bit in (0, 1))
        return low + 2 * high
