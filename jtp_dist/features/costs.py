"""What images cost to extract and to store, and how costs are shared out among parts."""

import heapq

import numpy as np

from jtp_dist.data.images.grid import grid
from jtp_dist.model.architecture import Sizes

_SAMPLE_OVERHEAD = 4096  # Tar headers, the sample's JSON member, and its line in the index.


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


def cache_bytes(patches: np.ndarray, sizes: Sizes) -> int:
    return int(patches.sum()) * (2 * sizes.width + 4 * sizes.attention_heads) + len(patches) * _SAMPLE_OVERHEAD
