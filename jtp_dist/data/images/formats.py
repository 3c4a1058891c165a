"""Opening an image file: which formats are read, within which limits, and why a file is rejected."""

import errno
import io
import logging
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyvips
from PIL import BmpImagePlugin, ImageFile, Jpeg2KImagePlugin, PpmImagePlugin

MAX_FILE_BYTES = 512 << 20
MAX_PIXELS = 1_000_000_000
MAX_BUFFERED_PIXELS = 128_000_000  # For a file that cannot be decoded a few rows at a time.
MAX_SIDE = 100_000  # Streaming holds some hundreds of rows, so its memory grows with the width.
MAX_CHANNELS = 5  # CMYK and alpha.

_LARGE_PIXELS = 32_000_000  # Larger buffered decodes run one at a time, so that threads do not multiply memory.
_BUFFERED_BYTES_PER_PIXEL = 16
_STREAMING_BYTES = 256 << 20
_HEAD_BYTES = 512

# Callers decode one image per thread and never repeat one, so libvips's workers and cache would be wasted.
pyvips.concurrency_set(1)
pyvips.cache_set_max(0)
# libvips's warnings name no file, and concern metadata. Whatever harms the pixels is an error.
logging.getLogger("pyvips").setLevel(logging.ERROR)


class Rejected(Exception):
    """The file's content is at fault, so trying again would not help. The message is the reason."""


@dataclass(frozen=True)
class _Format:
    name: str
    signature: bytes
    loader: str | type[ImageFile.ImageFile]  # A libvips operation, or Pillow's reader.
    streams: bool = False


# Loaders are called by name: left to choose, libvips would also render SVG and PDF, and Pillow would run Ghostscript.
_FORMATS = (
    _Format("JPEG", rb"\xff\xd8\xff", "jpegload_source", streams=True),
    _Format("PNG", rb"\x89PNG", "pngload_source", streams=True),
    _Format("WebP", rb"RIFF....WEBP", "webpload_source"),
    _Format("GIF", rb"GIF8[79]a", "gifload_source"),
    _Format("AVIF", rb"....ftyp(avi[fs]|m[is]f1.{4,24}avi[fs])", "heifload_source"),
    _Format("TIFF", rb"II[*+]\0|MM\0[*+]", "tiffload_source"),
    _Format("BMP", rb"BM.{12}.\0\0\0", BmpImagePlugin.BmpImageFile),
    _Format("JPEG 2000", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", Jpeg2KImagePlugin.Jpeg2KImageFile),
    _Format("PNM", rb"P[1-6]\s", PpmImagePlugin.PpmImageFile),
)
_OTHER_CONTENT = (
    (rb"\s*<(?i:!doctype html|html|head|body)", "a web page, not an image"),
    (rb"\s*<(.*<)?(!DOCTYPE )?svg", "an SVG drawing; convert it to PNG"),
    (rb"%PDF", "a PDF document, not an image"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL image, which is not read; convert it to PNG"),
    (rb"....ftyp(he[iv][cmsx]|m[is]f1)", "a HEIC image, which is not read; convert it to JPEG"),
    (rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", "a video, not an image"),
    (rb"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    (rb"[\s -~]+\Z", "text, not an image"),
)
# pyvips raises UnicodeDecodeError when a library's complaint quotes bytes of the file.
_FAILURES = (pyvips.Error, UnicodeDecodeError, OSError, SyntaxError, ValueError, EOFError, struct.error)


class _SharedLock:
    """A readers-writer lock. A thread that waits for exclusive access holds up the threads that come later."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._left = threading.Condition()
        self._inside = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entrance, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entrance:
            with self._left:
                self._left.wait_for(lambda: not self._inside)
            yield


_vips_lock = _SharedLock()
_large_decode_lock = threading.Lock()


def check_file_size(size: int) -> None:
    if size == 0:
        raise Rejected("empty file")
    if size > MAX_FILE_BYTES:
        raise Rejected(
            f"file too large: {size:,} bytes, and the limit is {MAX_FILE_BYTES:,} ({MAX_FILE_BYTES >> 20} MiB)"
        )


def orientation(image: pyvips.Image) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    value = image.get("orientation") if image.get_typeof("orientation") else 1
    return value if 1 <= value <= 8 else 1


def upright_size(image: pyvips.Image) -> tuple[int, int]:
    """Return (height, width) after the EXIF orientation is applied."""
    return (image.width, image.height) if orientation(image) >= 5 else (image.height, image.width)


def measure(content: bytes | Path) -> tuple[int, int]:
    """Read the upright (height, width) from a file's header. A bad file gives (0, 0), and decoding reports why."""
    try:
        content = content.read_bytes() if isinstance(content, Path) else content
        with _vips_lock.shared():
            loader = _identify(content[:_HEAD_BYTES]).loader
            if isinstance(loader, str):
                return upright_size(pyvips.Operation.call(loader, pyvips.Source.new_from_memory(content)))
            header = loader(io.BytesIO(content))
            return header.height, header.width
    except (Rejected, *_FAILURES):
        return 0, 0


def read(content: bytes, render: Callable[[pyvips.Image], np.ndarray]) -> np.ndarray:
    """Open an image's first frame and return `render(frame)`. `render` may read the frame once, from top to bottom."""
    check_file_size(len(content))
    attempt = _Attempt(content, _identify(content[:_HEAD_BYTES]))
    try:
        with _vips_lock.shared():
            return attempt.run(render)
    except _FAILURES:
        pass
    # libvips has one error buffer for all threads. Only a retry with no other thread running shows the cause.
    with _vips_lock.exclusive():
        pyvips.vips_lib.vips_error_clear()
        try:
            return attempt.run(render)
        except _FAILURES as error:
            raise attempt.explain(error) from error


def _identify(head: bytes) -> _Format:
    """Recognise the format from a file's first bytes, or raise Rejected with what the file is instead."""
    for known in _FORMATS:
        if re.match(known.signature, head, re.DOTALL):
            return known
    for signature, reason in _OTHER_CONTENT:
        if re.match(signature, head.removeprefix(b"\xef\xbb\xbf"), re.DOTALL):
            raise Rejected(reason)
    raise Rejected(f"not an image in a known format ({', '.join(known.name for known in _FORMATS)})")


@dataclass
class _Attempt:
    """Decodes one file, and remembers how much memory that takes, in order to explain a failure."""

    content: bytes
    format: _Format
    buffered_pixels: int = 0  # The pixels that the decoder holds at once, or 0 if it streams. `run` sets this.

    def run(self, render: Callable[[pyvips.Image], np.ndarray]) -> np.ndarray:
        if not isinstance(self.format.loader, str):
            opened = self.format.loader(io.BytesIO(self.content))
            with self._within_limits(opened.height, opened.width, streams=False):
                return render(_from_pillow(opened))
        source = pyvips.Source.new_from_memory(self.content)
        # "truncated" is not strict enough: it lets a cut TIFF through.
        image = pyvips.Operation.call(self.format.loader, source, access="sequential", fail_on="error")
        if image.bands > MAX_CHANNELS:
            raise Rejected(f"too many channels: {image.bands}, and the limit is {MAX_CHANNELS}")
        with self._within_limits(image.height, image.width, self.format.streams and not image.get_typeof("interlaced")):
            return render(image)

    @contextmanager
    def _within_limits(self, height: int, width: int, streams: bool) -> Iterator[None]:
        """Reject an image that is past the size limits, and let only one large buffered decode run at a time."""
        pixels = height * width
        limit = MAX_PIXELS if streams else MAX_BUFFERED_PIXELS
        if pixels > limit:
            kind = f"interlaced {self.format.name}" if self.format.streams and not streams else self.format.name
            raise Rejected(
                f"too many pixels: {width}×{height} is {pixels / 1e6:,.1f} million, "
                f"and the limit for {kind} is {limit // 10**6:,} million"
            )
        if max(height, width) > MAX_SIDE:
            raise Rejected(f"too many pixels on one side: {width}×{height}, and the limit is {MAX_SIDE:,}")
        self.buffered_pixels = 0 if streams else pixels
        with _large_decode_lock if self.buffered_pixels > _LARGE_PIXELS else nullcontext():
            yield

    def explain(self, error: Exception) -> Exception:
        """Turn a decoder's error into MemoryError or OSError if the machine is at fault, and otherwise Rejected."""
        detail = error.detail if isinstance(error, pyvips.Error) else str(error)
        if re.search(r"out of memory|insufficient memory|cannot allocate memory|create thread", detail, re.IGNORECASE):
            return MemoryError(f"decoding an image: {detail.strip()}")
        if "No space left on device" in detail:
            return OSError(errno.ENOSPC, f"decoding an image: {detail.strip()}")
        # Several codecs report a failed allocation as a plain read error, so see whether there was room.
        # The array's pages are never touched.
        needed = _STREAMING_BYTES + self.buffered_pixels * _BUFFERED_BYTES_PER_PIXEL
        try:
            np.empty(needed, np.uint8)
        except MemoryError:
            return MemoryError(f"decoding an image failed, with less than the {needed >> 20} MiB free that it may need")
        # The first line is the cause. Its prefix names a function of libvips.
        cause = re.sub(r"^\w+: ", "", detail.strip().partition("\n")[0])
        return Rejected(f"truncated or damaged {self.format.name}" + (f" ({cause})" if cause else ""))


def _from_pillow(opened: ImageFile.ImageFile) -> pyvips.Image:
    if opened.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip.
        return pyvips.Image.new_from_array(np.asarray(opened).astype(np.uint16), interpretation="grey16")
    mode = "RGBA" if opened.has_transparency_data else "RGB"
    pixels = (opened if opened.mode == mode else opened.convert(mode)).tobytes()
    image = pyvips.Image.new_from_memory(pixels, opened.width, opened.height, len(mode), "uchar")
    return image.copy(interpretation="srgb")
