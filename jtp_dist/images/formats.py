"""Opening an image file: which formats are read, within which limits, and why a file is rejected."""

import errno
import logging
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyvips
from PIL.BmpImagePlugin import BmpImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.PpmImagePlugin import PpmImageFile

from jtp_dist.images import headers, loaders, memory
from jtp_dist.images.loaders import Opened, Rejected, with_libvips, with_pillow

MAX_FILE_BYTES = 512 << 20
MAX_PIXELS = 1_000_000_000
MAX_BUFFERED_PIXELS = 128_000_000  # For a file that cannot be decoded a few rows at a time.
MAX_SIDE = 100_000  # Streaming holds some hundreds of rows, so its memory grows with the width.
MAX_CHANNELS = 5  # CMYK and alpha.

_ROWS_HELD = 1000  # By libvips's buffers and the resize, in the worst case.
_RESIZE_BYTES = 24 << 20
_LARGE_BYTES = 128 << 20  # Where less than this does not fit, the process is short of memory whatever the image.
_HEAD_BYTES = 512
_OUT_OF_MEMORY = r"(?i)out of memory|insufficient memory|cannot allocate memory|memory allocation|create thread"

# Callers decode one image per thread and never repeat one, so libvips's workers and cache would be wasted.
pyvips.concurrency_set(1)
pyvips.cache_set_max(0)
# libvips's warnings name no file, and concern metadata. Whatever harms the pixels is an error.
logging.getLogger("pyvips").setLevel(logging.ERROR)


class DoesNotFit(MemoryError):
    """A large image needs more memory than this process has. It may be sound, and fit on another day."""


@dataclass(frozen=True)
class _Format:
    name: str
    signature: bytes
    open: Callable[[bytes], Opened]
    bytes_per_pixel: int  # The peak of decoding 8-bit images whole, as measured and rounded up.
    streams: bool = False  # Whether it is decoded a few rows at a time, unless it is interlaced.


# Loaders are called by name: left to choose, libvips would also render SVG and PDF, and Pillow would run Ghostscript.
_JPEG = _Format("JPEG", rb"\xff\xd8\xff", partial(with_libvips, "jpegload_source"), 8, streams=True)
_FORMATS = (
    _JPEG,
    _Format("PNG", rb"\x89PNG", partial(with_libvips, "pngload_source"), 4, streams=True),
    _Format("WebP", rb"RIFF....WEBP", partial(with_libvips, "webpload_source"), 12),
    _Format("GIF", rb"GIF8[79]a", partial(with_libvips, "gifload_source"), 8),
    _Format("AVIF", rb"....ftyp(avi[fs]|m[is]f1.{4,24}avi[fs])", partial(with_libvips, "heifload_source"), 20),
    _Format("TIFF", rb"II[*+]\0|MM\0[*+]", partial(with_libvips, "tiffload_source"), 8),
    _Format("BMP", rb"BM.{12}.\0\0\0", partial(with_pillow, BmpImageFile), 12),
    _Format("JPEG 2000", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", partial(with_pillow, Jpeg2KImageFile), 24),
    _Format("PNM", rb"P[1-6]\s", partial(with_pillow, PpmImageFile), 12),
    _Format("HEIC", rb"....ftyp(he[iv][cmsx]|m[is]f1)", loaders.heic, 16),
    _Format("JPEG XL", rb"\xff\x0a|\0\0\0\x0cJXL ", loaders.jpeg_xl, 32),
)
_OTHER_CONTENT = (
    (rb"\s*<(?i:!doctype html|html|head|body)", "a web page, not an image"),
    (rb"\s*<(.*<)?(!DOCTYPE )?svg", "an SVG drawing; convert it to PNG"),
    (rb"%PDF", "a PDF document, not an image"),
    (rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", "a video, not an image"),
    (rb"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    (rb"[\s -~]+\Z", "text, not an image"),
)
# pyvips raises UnicodeDecodeError when a library's complaint quotes bytes of the file.
_FAILURES = (pyvips.Error, UnicodeDecodeError, OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error)


def check_file_size(size: int) -> None:
    if size == 0:
        raise Rejected("empty file")
    if size > MAX_FILE_BYTES:
        raise Rejected(
            f"file too large: {size:,} bytes, and the limit is {MAX_FILE_BYTES:,} ({MAX_FILE_BYTES >> 20} MiB)"
        )


def measure(content: bytes) -> tuple[int, int]:
    """Read the upright (height, width) from a file's header. A bad file gives (0, 0), and decoding reports why."""
    try:
        if (size := headers.quick_size(content)) and max(size) <= MAX_SIDE:
            return size
        with memory.for_decoding.admit(0):
            opened = _identify(content[:_HEAD_BYTES]).open(content)
    except (Rejected, *_FAILURES):
        return 0, 0
    return opened.height, opened.width


def read(content: bytes, render: Callable[[pyvips.Image], np.ndarray]) -> np.ndarray:
    """Open an image's first frame and return `render(frame)`. `render` may read the frame once, from top to bottom.

    The thread waits until the memory budget has room for the decoded image.
    """
    check_file_size(len(content))
    format = _identify(content[:_HEAD_BYTES])
    for open_file in _ways_to_open(format, content):
        with suppress(MemoryError, *_FAILURES):
            if (pixels := _read_beside_others(format, partial(open_file, content), render)) is not None:
                return pixels
    # An image beyond the budget runs alone. So does one that failed, since libvips has one error buffer for all
    # threads, and only a retry with no other thread running shows the cause.
    needed = 0
    with memory.for_decoding.admit(math.inf):
        pyvips.vips_lib.vips_error_clear()
        try:
            opened = open_file(content)
            needed = _bytes_needed(format, opened)
            if needed > memory.spare():  # Trying would end the process: by the kernel, or by GLib's abort.
                raise MemoryError
            return render(opened.first_frame())
        except (MemoryError, *_FAILURES) as error:
            raise _explain(error, format, needed) from error


def _ways_to_open(format: _Format, content: bytes) -> Iterator[Callable[[bytes], Opened]]:
    yield format.open
    if format is _JPEG and headers.jpeg_begins_every_scan(content):
        yield loaders.jpeg_without_end_mark


def _read_beside_others(
    format: _Format, open_file: Callable[[], Opened], render: Callable[[pyvips.Image], np.ndarray]
) -> np.ndarray | None:
    """Return None for an image that is too large to share the memory."""
    with memory.for_decoding.admit(0):
        opened = open_file()
    needed = _bytes_needed(format, opened)
    if needed > memory.for_decoding.size or (needed >= _LARGE_BYTES and needed > memory.spare()):
        return None
    with memory.for_decoding.admit(needed):
        return render(opened.first_frame())


def _identify(head: bytes) -> _Format:
    """Recognise the format from a file's first bytes, or raise Rejected with what the file is instead."""
    for known in _FORMATS:
        if re.match(known.signature, head, re.DOTALL):
            return known
    for signature, reason in _OTHER_CONTENT:
        if re.match(signature, head.removeprefix(b"\xef\xbb\xbf"), re.DOTALL):
            raise Rejected(reason)
    raise Rejected(f"not an image in a known format ({', '.join(known.name for known in _FORMATS)})")


def _bytes_needed(format: _Format, opened: Opened) -> int:
    """Estimate the peak memory of decoding and resizing an image. Raise Rejected if it is past a limit."""
    if opened.channels > MAX_CHANNELS:
        raise Rejected(f"too many channels: {opened.channels}, and the limit is {MAX_CHANNELS}")
    size = f"{opened.width}×{opened.height}"
    pixels = opened.height * opened.width
    streams = format.streams and not opened.interlaced
    limit = MAX_PIXELS if streams else MAX_BUFFERED_PIXELS
    if pixels > limit:
        kind = f"interlaced {format.name}" if format.streams and not streams else format.name
        raise Rejected(
            f"too many pixels: {size} is {pixels / 1e6:,.1f} million, "
            f"and the limit for {kind} is {limit // 10**6:,} million"
        )
    longest = max(opened.height, opened.width)
    if longest > MAX_SIDE:
        raise Rejected(f"too many pixels on one side: {size}, and the limit is {MAX_SIDE:,}")
    rows = min(pixels, longest * _ROWS_HELD) * 2 * max(3, opened.channels)
    return _RESIZE_BYTES + (rows + (0 if streams else pixels * format.bytes_per_pixel)) * opened.bytes_per_number


def _explain(error: Exception, format: _Format, needed: int) -> Exception:
    """Turn a decoder's error into MemoryError or OSError if the machine is at fault, and otherwise Rejected."""
    detail = error.detail if isinstance(error, pyvips.Error) else str(error)
    if "No space left on device" in detail:
        return OSError(errno.ENOSPC, f"decoding an image: {detail.strip()}")
    spare = memory.spare()
    # Several codecs report a failed allocation as a plain read error, so see whether there was ample room.
    if isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, detail) or spare < needed + _LARGE_BYTES:
        # WebP allocates as it opens, before its size is known.
        kind = DoesNotFit if (needed or spare) >= _LARGE_BYTES else MemoryError
        amount = f"about {needed >> 20:,} MiB" if needed else "more"
        return kind(f"does not fit in memory: {spare >> 20:,} MiB are free, and this {format.name} takes {amount}")
    # The first line is the cause. Its prefix names a function of libvips.
    cause = re.sub(r"^\w+: ", "", detail.strip().partition("\n")[0])
    return Rejected(f"truncated or damaged {format.name}" + (f" ({cause})" if cause else ""))
