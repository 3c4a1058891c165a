"""Resizing inside the graph: of the position embedding, and of the white square that some apps make of an image.

It is written as products with matrices, since runtimes differ in whether and how their Resize antialiases.
"""

import math
from collections.abc import Callable

import numpy as np

from jtp_dist.images.decoder import Preprocessing
from jtp_dist.images.grid import PATCH
from jtp_dist.inference.export.onnx.graph import Value

_GAMMA = 2.2  # Near enough to the sRGB curve for the weights of a resize.


def square_side(max_seqlen: int) -> int:
    """The side at which an image of up to 4 by 1 still has all the pixels that its grid needs."""
    return 2 * PATCH * math.ceil(math.sqrt(max_seqlen))


def resized(planes: Value, height: Value, width: Value, kernel: Callable[[Value], Value]) -> Value:
    """Planes [count, rows, columns] at another size."""
    return _resizing(planes.size(1), height, kernel) @ planes @ _resizing(planes.size(2), width, kernel).permute(1, 0)


def bilinear(distance: Value) -> Value:
    return distance.graph.Relu(1.0 - distance)


def from_square(square: Value, preprocessing: Preprocessing) -> Value:
    """BGR [side, side, 3] with white padding, to RGB [height, width, 3] on the grid, as the heads were trained."""
    g = square.graph
    side = square_side(preprocessing.max_seqlen)
    planes = g.Gather(square.permute(2, 0, 1), [2, 1, 0])
    drawn = g.Less(g.ReduceMin(planes, [0]), 255.0).float()
    for axis, across in ((1, 2), (2, 1)):
        lines = g.ReduceMax(drawn, [0, across], keepdims=0)
        # The padding is the same on both sides, so the narrower white margin bounds it.
        either = g.Max(lines, g.Gather(lines, np.arange(side)[::-1]))
        margin = g.Min(g.ArgMax(either, axis=0), (side - PATCH) // 2)
        planes = planes.part(axis, margin, side - margin)
    rows, columns = _grid(planes.size(1).float(), planes.size(2).float(), preprocessing.max_seqlen)
    gamma = _GAMMA if preprocessing.resize.endswith("linear") else 1.0
    light = resized(g.Pow(planes / 255.0, gamma), rows * PATCH, columns * PATCH, _lanczos)
    return g.Round(g.Pow(g.Clip(light, 0.0, 1.0), 1 / gamma) * 255.0).permute(1, 2, 0)


def _grid(height: Value, width: Value, max_seqlen: int) -> tuple[Value, Value]:
    """What the bisection of images/grid.py converges to: the grid at the largest scale that fits."""
    g = height.graph
    sides = height, width
    full = [g.Floor(side / float(PATCH)) for side in sides]
    rows = np.arange(1, max_seqlen + 1, dtype=np.float32)
    counts = g.constant(rows), g.constant(max_seqlen // rows)
    # For each number of rows, the scale that each side allows. A side that has its full grid allows any.
    allowed = [
        g.Where(g.Less(count, most), count / side, 1.0) for count, most, side in zip(counts, full, sides, strict=True)
    ]
    scale = g.ReduceMax(g.Min(*allowed))
    return g.Min(g.Ceil(height * scale - 1e-3), full[0]).long(), g.Min(g.Ceil(width * scale - 1e-3), full[1]).long()


def _lanczos(distance: Value) -> Value:
    g = distance.graph
    angle = g.Max(distance, 1e-4) * math.pi
    return g.Sin(angle) * g.Sin(angle / 3.0) / (angle * angle) * g.Less(distance, 3.0).float()


def _resizing(before: Value, after: Value, kernel: Callable[[Value], Value]) -> Value:
    """Antialiased resizing along one side, as a matrix [after, before]."""
    g = before.graph
    old, new = (g.Range(0.5, g.Squeeze(size).float(), 1.0) for size in (before, after))
    step = before.float() / after.float()
    weights = kernel(g.Abs(old - (new * step).reshape(-1, 1)) / g.Max(step, 1.0))
    return weights / g.ReduceSum(weights, [1])
