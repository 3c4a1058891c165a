"""The grid of patches that an image is stretched to."""

import math
from functools import lru_cache

PATCH = 16
_PRECISION = 1e-5


@lru_cache(maxsize=1 << 16)
def grid(height: int, width: int, max_seqlen: int) -> tuple[int, int]:
    """Return the (rows, columns) of patches for an upright image, with at most `max_seqlen` patches in all.

    This is the clients' bisection, step for step. A closed form would differ where the bisection stops early.
    """
    full_rows, full_columns = max(1, height // PATCH), max(1, width // PATCH)
    if full_rows * full_columns <= max_seqlen:
        return full_rows, full_columns
    fitted = 1, 1
    low, high = _PRECISION, 1.0
    while high - low >= _PRECISION:
        scale = (low + high) / 2
        rows = min(math.ceil(height * scale / PATCH), full_rows)
        columns = min(math.ceil(width * scale / PATCH), full_columns)
        if rows * columns > max_seqlen:
            high = scale
            continue
        low, fitted = scale, (rows, columns)
        if rows * columns == max_seqlen:
            break
    return fitted
