"""The one place where users' bytes become text, whatever program saved them."""

import codecs
import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.storage import files

MAX_LINE = 16 * 2**20  # Characters.

_BLOCK = 2**16
_SAMPLE = 4096
_GZIP = b"\x1f\x8b"
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or export the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Export it as CSV or plain text",
    b"PAR1\x15": "a Parquet file. Export it as CSV or JSON Lines",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"{\\rtf": "rich text. Save it as plain text",
}
_NOT_TEXT_STARTS = tuple(_NOT_TEXT)


class NotText(InputError):
    """The file was read, and its content is at fault. Reading it again will not help."""


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252"), error.end


# Falling back byte by byte needs no second pass over a stream, and reads a file that two programs wrote to.
_OR_WINDOWS_1252 = "jtp_dist.windows-1252"
codecs.register_error(_OR_WINDOWS_1252, _as_windows_1252)


def read_text(path: str | Path, limit: int) -> str:
    """A whole file of at most `limit` bytes, also after unpacking, with "\\n" between its lines."""
    try:
        content = files.retried(lambda: _first_bytes(path, limit + 1), path)
        if content.startswith(_GZIP) and len(content) <= limit:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limit + 1)
        if len(content) > limit:
            raise NotText(f"{path} is larger than the limit of {limit // 2**20} MiB. Check that it is the right file.")
        text = content.decode(*_codec(content[:_SAMPLE], path))
    except (OSError, UnicodeError, *_DAMAGE) as error:
        raise _explained(error, path) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file of any size, each with its "\\n", in bounded memory."""
    try:
        with files.retried(lambda: path.open("rb"), path) as stored:
            unpacked = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP) else stored
            codec = _codec(unpacked.read(_SAMPLE), path)
            unpacked.seek(0)
            text = io.TextIOWrapper(unpacked, *codec)
            while block := text.read(_BLOCK):
                stop.check()
                rest_of_line = text.readline(MAX_LINE)
                if len(rest_of_line) == MAX_LINE:
                    raise NotText(f"{path} has a line of over {MAX_LINE:,} characters. A table has one row per line.")
                # Files that were joined have byte-order marks in the middle.
                yield from io.StringIO((block + rest_of_line).replace("\ufeff", ""))
    except (OSError, UnicodeError, *_DAMAGE) as error:
        raise _explained(error, path) from None


def name_as_text(name: str) -> str:
    """What a file's name says, in any locale. The result is for comparing and for labels, not for opening."""
    if name.isascii():
        return name
    stored = os.fsencode(name)
    try:
        return stored.decode("utf-8", _OR_WINDOWS_1252)
    except UnicodeDecodeError:
        return stored.decode("latin-1")


def loosely(text: str) -> str:
    """A key under which spellings meet that differ in letter case or in how accents are composed."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.lower())


def _first_bytes(path: str | Path, count: int) -> bytes:
    # Plain descriptors, because a source has a caption per image and `open` costs more than reading one.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        blocks = []
        while count > 0 and (block := os.read(descriptor, min(count, _BLOCK))):
            blocks.append(block)
            count -= len(block)
        return b"".join(blocks)
    finally:
        os.close(descriptor)


def _codec(sample: bytes, path: str | Path) -> tuple[str, str]:
    """The encoding and the error handler for a file that begins with `sample`."""
    if sample.startswith(_NOT_TEXT_STARTS):
        kind = next(kind for start, kind in _NOT_TEXT.items() if sample.startswith(start))
        raise NotText(f"{path} is {kind}.")
    for marks, encoding in _MARKS:
        if sample.startswith(marks):
            return encoding, "strict"
    if b"\0" not in sample:
        return "utf-8", _OR_WINDOWS_1252
    # In UTF-16, every separator and Latin letter has a zero byte, always on the same side.
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > 2 * min(even, odd) and max(even, odd) >= max(2, len(sample) / 20):
        return "utf-16-le" if odd > even else "utf-16-be", "strict"
    raise NotText(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")


def _explained(error: BaseException, path: str | Path) -> InputError:
    if isinstance(error, _DAMAGE):
        return NotText(f"{path} is a damaged or unfinished gzip file ({error}). Download or pack it again.")
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist. Check the path, and that its disk is not unmounted.")
    if isinstance(error, OSError):
        return InputError(f"{path} cannot be read: {error.strerror or error}. Check the path, its rights and its disk.")
    return NotText(f"{path} is not valid UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
