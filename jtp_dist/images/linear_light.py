"""Hydra 3.5's resize: the Magic Kernel Sharp 2013 in 16-bit linear light, with the very pixels that libvips gives.

libvips filters 16-bit pixels one number at a time, which takes most of a photo's decoding. Here its fixed-point weights
go into banded matrices, so that BLAS does the sums.

A sum of 16-bit numbers times 12-bit weights does not fit float32. So the numbers are centred on zero, and each weight
is split into 32 · coarse + fine. Neither part's sum passes 2²⁴, so both are exact, in whatever order BLAS adds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import pyvips

REDUCING_GAP = 3

_MIN_PIXELS = 100_000  # For a smaller image, setting up the matrices takes longer than libvips does.
_PHASES = 64  # libvips rounds a filter's position to this fraction of a pixel,
_WEIGHT_STEPS = 4096  # and truncates its weights to this fraction of 1.
# libvips computes the first position of a strip of rows, and reaches the others by adding.
_STRIP_ROWS = 16
_SEQUENTIAL_STRIP_ROWS = 10
_CENTRE = 32768
_COARSE = 32
_BLOCK = 8  # The output lines of one product. A larger block multiplies more zeros, and a smaller one takes more calls.
_MAX_PRODUCT = 1 << 18  # OpenBLAS runs up to so many multiplications in the calling thread. Every core has a decoder.
_BOXED_LINES = 16  # Read at once for averaging, to stay in the cache.

_Read = Callable[[int, np.ndarray], None]  # Fills float32 [lines, numbers] from this line on, centred on zero.


def stretch(image: pyvips.Image, height: int, width: int) -> np.ndarray:
    """Resize an 8-bit sRGB image to uint8 [height, width, 3]. It is read once, from top to bottom."""
    shrinks = height <= image.height and width <= image.width
    # libvips resizes a tiled TIFF in tiles, whose positions round differently.
    if not shrinks or image.width * image.height < _MIN_PIXELS or image.get_typeof("tile-width"):
        return stretch_with_libvips(image, height, width)
    region = pyvips.Region.new(image)
    row_pixels = image.width

    def read_rows(top: int, lines: np.ndarray) -> None:
        _to_centred_linear(np.frombuffer(region.fetch(0, top, row_pixels, len(lines)), np.uint8), lines.reshape(-1))

    def read_columns(left: int, lines: np.ndarray) -> None:
        lines.reshape(-1, height)[:] = rows[:, 3 * left : 3 * (left + len(lines))].T

    strip = _SEQUENTIAL_STRIP_ROWS if image.get_typeof("vips-sequential") else _STRIP_ROWS
    rows = np.empty((height, 3 * row_pixels), np.int16)
    for top, block in _reduction(image.height, height, strip).apply(read_rows, 3 * row_pixels):
        rows[top : top + _BLOCK] = block
    columns = np.empty((width, 3 * height), np.uint8)
    for left, block in _reduction(row_pixels, width, strip=width).apply(read_columns, 3 * height):
        columns[left : left + _BLOCK] = _tables()[1].take((block + _CENTRE).astype(np.intp))
    return np.ascontiguousarray(columns.reshape(-1, height).T).reshape(height, width, 3)


def stretch_with_libvips(image: pyvips.Image, height: int, width: int) -> np.ndarray:
    """The clients' own operations."""
    to_linear, from_linear = (pyvips.Image.new_from_array(table[None]) for table in _tables())
    resized = image.maplut(to_linear).resize(
        width / image.width, vscale=height / image.height, kernel="mks2013", gap=REDUCING_GAP
    )
    return np.frombuffer(resized.maplut(from_linear).write_to_memory(), np.uint8).reshape(height, width, 3)


@dataclass(frozen=True)
class _Reduction:
    """How one side is reduced: by averaging `box` neighbouring lines, and then by weighted sums of lines.

    The lines that a block reads lie in a ring, with line i at i % span. A last line of ones adds each sum's constant.
    """

    before: int
    after: int
    box: int
    ends: list[int]  # For each block, the first line that it does not read.
    matrices: np.ndarray  # float32 [blocks, 2 · _BLOCK, span + 1]: the coarse weights above the fine ones.

    def apply(self, read: _Read, numbers: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each block's first line number and its lines, float32 [lines, numbers], which the next overwrites."""
        span = self.matrices.shape[2] - 1
        ring = np.zeros((span + 1, numbers), np.float32)
        ring[span] = 1
        sums = np.empty((2 * _BLOCK, numbers), np.float32)
        coarse, fine = sums.reshape(2, _BLOCK, numbers)
        pieces = list(zip(_in_pieces(ring, span), _in_pieces(sums, span), strict=True))
        read = self._averaging(read, numbers) if self.box > 1 else read
        line = 0
        for first, matrix, end in zip(range(0, self.after, _BLOCK), self.matrices, self.ends, strict=True):
            while line < end:
                lines = ring[line % span : span][: end - line]
                read(line, lines)
                line += len(lines)
            for source, target in pieces:
                np.matmul(matrix, source, out=target)
            coarse += np.floor(fine, out=fine)
            coarse *= _COARSE / _WEIGHT_STEPS
            np.floor(coarse, out=coarse).clip(-_CENTRE, _CENTRE - 1, out=coarse)
            yield first, coarse[: self.after - first]

    def _averaging(self, read: _Read, numbers: int) -> _Read:
        """Wrap `read` so that each line is the rounded mean of `box` lines. The last is repeated to fill its box."""
        boxes = np.empty((max(1, _BOXED_LINES // self.box), self.box, numbers), np.float32)

        def read_means(first: int, lines: np.ndarray) -> None:
            for at in range(0, len(lines), len(boxes)):
                means = lines[at : at + len(boxes)]
                start = (first + at) * self.box
                plain = boxes[: len(means)].reshape(-1, numbers)
                present = min(len(plain), self.before - start)
                read(start, plain[:present])
                plain[present:] = plain[present - 1]
                boxes[: len(means)].sum(1, out=means, initial=self.box // 2)
                means /= self.box
                np.floor(means, out=means)

        return read_means


def _in_pieces(lines: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """View lines as a batch of narrow matrices, and what is left over."""
    piece = _MAX_PRODUCT // (2 * _BLOCK * (span + 1)) // 16 * 16
    count = lines.shape[1] // piece
    return lines[:, : count * piece].reshape(len(lines), count, piece).swapaxes(0, 1), lines[:, count * piece :]


@lru_cache(maxsize=64)
def _reduction(before: int, after: int, strip: int) -> _Reduction:
    box, sources, weights = _libvips_filter(before, after, strip)
    padding = (0, -after % _BLOCK), (0, 0)
    sources = np.pad(sources, padding, "edge")
    weights = np.pad(weights, padding)
    ends = sources[_BLOCK - 1 :: _BLOCK, -1] + 1
    span = int((ends - sources[::_BLOCK, 0]).max())
    cells = sources % span + (span + 1) * np.arange(len(sources))[:, None]
    matrix = np.bincount(cells.ravel(), weights.ravel(), len(sources) * (span + 1)).reshape(-1, _BLOCK, span + 1)
    coarse = np.rint(matrix / _COARSE)
    fine = matrix / _COARSE - coarse
    # The constant rounds the sum, and keeps it centred although truncated weights add up to less than 1.
    coarse[..., span] = (_CENTRE * (matrix.sum(2) - _WEIGHT_STEPS) + _WEIGHT_STEPS / 2) / _COARSE
    return _Reduction(before, after, box, ends.tolist(), np.concatenate([coarse, fine], axis=1, dtype=np.float32))


def _libvips_filter(before: int, after: int, strip: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the box, and each output's source lines and whole weights, both [after, taps].

    This is libvips's arithmetic in its order of operations, since a position often falls exactly between two phases.
    """
    if before == after:
        return 1, np.arange(after)[:, None], np.full((after, 1), _WEIGHT_STEPS)
    shrink = 1 / (after / before)
    box = max(1, math.floor(before / after / REDUCING_GAP))
    offset = (1 + (after * shrink - before) / box) / 2 - 1
    shrink /= box
    taps = 2 * round(3 * shrink) + 1

    steps = np.full((math.ceil(after / strip), strip), shrink)
    steps[:, 0] = (np.arange(0, after, strip) + 0.5) * shrink - 0.5 - offset
    positions = steps.cumsum(1).ravel()[:after]
    phases = ((positions * 2 * _PHASES).astype(int) % (2 * _PHASES) + 1) // 2
    sources = positions.astype(int)[:, None] + np.arange(taps) - taps // 2

    centres = np.arange(_PHASES + 1)[:, None] / _PHASES + taps / 2 - 1
    weights = _kernel(np.abs((np.arange(taps) - centres) * (1 / shrink)))
    weights = np.trunc(weights / weights.cumsum(1)[:, -1:] * _WEIGHT_STEPS)
    used = weights.any(0)  # The outermost taps lie beyond the kernel.
    used = np.maximum.accumulate(used) & np.maximum.accumulate(used[::-1])[::-1]
    return box, sources[:, used].clip(0, math.ceil(before / box) - 1), weights[phases][:, used]


def _kernel(x: np.ndarray) -> np.ndarray:
    """The Magic Kernel Sharp 2013, at distances `x`."""
    pieces = [17 / 16 - 7 * x * x / 4, (4 * x * x - 11 * x + 7) / 4, (x - 2.5) * (x - 2.5) / -8]
    return np.select([x < 0.5, x < 1.5, x < 2.5], pieces)


def _to_centred_linear(coded: np.ndarray, centred: np.ndarray) -> None:
    """Look up two numbers at a time, which halves the cost."""
    even = len(coded) // 2 * 2
    _pair_table().take(coded[:even].view("<u2"), out=centred[:even].view(np.complex64), mode="wrap")
    centred[-1] = _pair_table()[coded[-1]].real


@cache
def _pair_table() -> np.ndarray:
    centred = _tables()[0].astype(np.float32) - _CENTRE
    return (centred + 1j * centred[:, None]).astype(np.complex64).ravel()


@cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """Return lookup tables from sRGB to linear light, uint16 [256], and back, uint8 [65536]."""
    coded = np.arange(256) / 255
    linear = np.arange(65536) / 65535
    to_linear = np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    from_linear = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.round(to_linear * 65535).astype(np.uint16), np.round(from_linear * 255).astype(np.uint8)
