"""Facts from a file's header, where the decoding libraries give them slowly or not at all."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

END_OF_JPEG = b"\xff\xd9"

_JPEG_MARKER = re.compile(rb"\xff([^\x00\xff\xd0-\xd7])")  # Neither a stuffed byte, padding, nor a restart.
_START_OF_SCAN = b"\xda"
_HUFFMAN_FRAMES = (b"\xc0", b"\xc1", b"\xc2")  # With arithmetic coding, libjpeg does not notice that data is missing.
_JXL_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def quick_size(content: bytes) -> tuple[int, int] | None:
    """Return the (height, width) of a JPEG, PNG or WebP that has no EXIF data, and otherwise None.

    This runs under the GIL for every file that is hashed. It takes 1 to 15 µs, Pillow 17 to 42 µs, and libvips 160 µs.
    """
    if content[:4] == b"\x89PNG" and content[12:16] == b"IHDR":
        width, height = struct.unpack_from(">II", content, 16)
        return (height, width) if content.find(b"eXIf", 0, content.find(b"IDAT")) < 0 else None
    if content[8:16] == b"WEBPVP8 ":
        width, height = struct.unpack_from("<HH", content, 26)
        return height % 2**14, width % 2**14
    size = None
    for kind, segment in _jpeg_segments(content) if content[:2] == b"\xff\xd8" else ():
        if kind in _HUFFMAN_FRAMES:
            size = struct.unpack_from(">HH", segment, 1)
        elif kind == _START_OF_SCAN:
            return size
        elif kind == b"\xe1" and segment.startswith(b"Exif"):
            break
    return None


def _jpeg_segments(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each marker's kind and its segment, which is shorter than it claims if the file is cut there."""
    at = 2
    while marker := _JPEG_MARKER.search(content, at):
        at = marker.end() + max(2, int.from_bytes(content[marker.end() : marker.end() + 2]))
        yield marker[1], content[marker.end() + 2 : at]


def jpeg_begins_every_scan(content: bytes) -> bool:
    """Whether a JPEG without an end mark has scans for the last bit of each coefficient. They may still be cut."""
    lacking = None
    for kind, segment in _jpeg_segments(content):
        if kind == END_OF_JPEG[1:]:
            return False
        if kind in _HUFFMAN_FRAMES:
            lacking = {(component, number) for component in segment[6::3] for number in range(64)}
        elif kind == _START_OF_SCAN and lacking and len(segment) >= 6:
            first, last, bits = segment[-3:]
            if bits % 16 == 0:
                lacking -= {(component, number) for component in segment[1:-3:2] for number in range(first, last + 1)}
    return lacking == set()


class JxlHeader(NamedTuple):
    height: int  # Upright.
    width: int
    animated: bool


def read_jxl_header(content: bytes) -> JxlHeader:
    """Read the start of a JPEG XL codestream. Raises ValueError if there is none."""
    bits = int.from_bytes(_jxl_codestream_head(content)[2:], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def size() -> tuple[int, int]:
        small = take(1)

        def side() -> int:
            return 8 * (take(5) + 1) if small else take((9, 13, 18, 30)[take(2)]) + 1

        height = side()
        if ratio := take(3):
            return height, height * _JXL_RATIOS[ratio - 1][0] // _JXL_RATIOS[ratio - 1][1]
        return height, side()

    def skip_preview_size() -> None:
        lengths = (0, 0, 5, 9) if take(1) else (6, 8, 10, 12)
        take(lengths[take(2)])
        if not take(3):
            take(lengths[take(2)])

    height, width = size()
    if take(1) or not take(1):  # All fields have their defaults, or the extra ones are absent.
        return JxlHeader(height, width, animated=False)
    if take(3) + 1 >= 5:  # The orientation, numbered as in EXIF.
        height, width = width, height
    if take(1):
        size()  # A size for display, which the decoder ignores.
    if take(1):
        skip_preview_size()
    return JxlHeader(height, width, animated=bool(take(1)))


def _jxl_codestream_head(content: bytes) -> bytes:
    """The codestream is the whole file, or lies in a `jxlc` box, or begins after the counter of a `jxlp` box."""
    at = 0
    while not content.startswith(b"\xff\x0a", at):
        length = int.from_bytes(content[at : at + 4])
        kind = content[at + 4 : at + 8]
        header = 8
        if length == 1:
            length = int.from_bytes(content[at + 8 : at + 16])
            header = 16
        if kind in (b"jxlc", b"jxlp"):
            at += header + (4 if kind == b"jxlp" else 0)
        elif length >= header:
            at += length
        else:
            raise ValueError("it has no codestream")
    return content[at : at + 64]
