"""What images cost to extract and to store, and how costs are shared out among parts."""

import heapq

import numpy as np

from jtp_dist.features.samples import FULL, WIDTHS, sample_bytes
from jtp_dist.images.grid import grid
from jtp_dist.model.architecture import Sizes

# An H100 should take about 370 images a second. For Hydra 3.5, a core decodes 18 JPEG or 7 PNG files a second.
CORES_FOR_DECODING = "An H100 needs about 21 cores for JPEG files of 4 megapixels, and 54 for PNG files."
_SAMPLE_OVERHEAD = 2560  # Tar headers and padding, the sample's JSON member, and its rows in the index.


def balance(costs: np.ndarray, parts: int) -> np.ndarray:
    """Each item's part: the largest first, each to the part that has least so far."""
    loads, assigned = [(0.0, part) for part in range(parts)], np.zeros(len(costs), np.int64)
    for item in np.argsort(-costs, kind="stable").tolist():
        load, assigned[item] = loads[0]
        heapq.heapreplace(loads, (load + float(costs[item]), loads[0][1]))
    return assigned


def patch_counts(shapes: list[tuple[int, int]], max_seqlen: int) -> np.ndarray:
    return np.array([grid(*shape, max_seqlen) for shape in shapes], np.int64).reshape(-1, 2).prod(1)


def extraction_costs(patches: np.ndarray, width: int) -> np.ndarray:
    """In patches. For each patch a block's products cost about 24 · width², and its attention 4 · width · patches."""
    return patches * (1 + patches / (6 * width))


def cache_bytes(patches: np.ndarray, sizes: Sizes, bits: int = FULL) -> int:
    return int((sample_bytes(patches, sizes.width, sizes.attention_heads, bits) + _SAMPLE_OVERHEAD).sum())


def advice_on_bits(patches: np.ndarray, sizes: Sizes, bits: int, free: int) -> str:
    """A sentence that names the greatest width below `bits` at which these images fit into `free` bytes, if any."""
    for fewer in (width for width in WIDTHS if width < bits):
        if (needed := cache_bytes(patches, sizes, fewer)) <= free:
            return f"With cache.bits: {fewer} it would fit, in {needed / 2**20:.1f} MiB. "
    return ""
