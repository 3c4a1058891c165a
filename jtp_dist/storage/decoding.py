"""Turn users' files into text. Valid UTF-8 is read as UTF-8, and chardet names the encoding of anything else."""

import codecs
import gzip
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.storage import files

MAX_LINE = 16 * 2**20  # Characters.
# A packed file holds at most so many bytes and rows, and so many more for each byte that it stores. Tables of images
# unpack to 5 to 30 times their size, and take a byte or more for each row.
MAX_UNPACKED = 64 * 2**20
MAX_UNPACKED_PER_BYTE = 100
MAX_ROWS = 1_000_000
MAX_ROWS_PER_BYTE = 4

_BLOCK = 2**16
_GZIP = b"\x1f\x8b"
_BETWEEN_WORDS = re.compile(rb'[\s,;"/.]')  # No code page has these bytes within a character.
_ENCODINGS = (
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "cp1252",
    "cp1251",
    "gb18030",
    "big5hkscs",
    "cp932",
    "cp949",
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or export the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Export it as CSV or plain text",
    b"PAR1\x15": "a Parquet file. Give it the suffix .parquet",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"{\\rtf": "rich text. Save it as plain text",
}
_NOT_TEXT_STARTS = tuple(_NOT_TEXT)
_ADVICE = 'save the text as UTF-8, or set "encoding" on a captions or table source.'


class NotText(InputError):
    """A file's content cannot be read as text, so trying again will not help."""


class LongLine(NotText):
    """A line is longer than MAX_LINE."""


class Text(NamedTuple):
    text: str  # Lines end with "\n".
    encoding: str


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


# An error handler for UTF-8. A file to which two programs have written may hold both encodings.
_OR_WINDOWS_1252 = "jtp_dist.windows-1252"
codecs.register_error(_OR_WINDOWS_1252, _as_windows_1252)


def read_text(path: str | Path, limit: int, setting: str | None = None) -> Text:
    """Read a file of at most `limit` bytes. `setting` is the encoding that the user gave for what is not UTF-8."""
    return decode(_read_bytes(path, limit), path, setting)


def decode(content: bytes, path: str | Path, setting: str | None = None) -> Text:
    """Turn a whole file's bytes into text without a byte-order mark. `path` names the file in errors."""
    encoding = _encoding(content, path, setting)
    text = _decode(content, encoding, path)
    return Text(text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), encoding)


def read_lines(path: Path, setting: str | None = None, detected: Callable[[str], object] = str) -> Iterator[str]:
    """Stream the lines of a file of any size, each with its "\\n".

    The first byte that is not UTF-8 may lie anywhere. Its block decides the encoding, which is passed to `detected`.
    """
    encoding = "utf-8"
    for number, block in enumerate(_blocks(path, "latin-1")):  # Latin-1 maps each byte to itself.
        content = block.encode("latin-1")
        if encoding == "utf-8":
            # Only at a file's start is a zero byte a sign of UTF-16, or of binary content.
            encoding = _encoding(content.replace(b"\0", b"") if number else content, path, setting)
            if encoding not in ("utf-8", setting):
                detected(encoding)
            if number == 0 and encoding.startswith(("utf-16", "utf-32")):
                yield from (line for text in _blocks(path, encoding) for line in _lines(text))
                return
        yield from _lines(_decode(content, encoding, path))


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text.replace("\ufeff", ""), None)  # Concatenated files have byte-order marks in the middle.


def encoding_warning(what: object, encoding: str) -> str:
    """Say that the files described by `what` were read in a detected encoding."""
    return f"{what}: not UTF-8, so read as {encoding}. If that is wrong, {_ADVICE}"


def name_as_text(name: str) -> str:
    """Decode a file name the same way in every locale. The result is for comparing and for labels, not for opening."""
    if name.isascii():
        return name
    stored = os.fsencode(name)
    try:
        return stored.decode("utf-8", _OR_WINDOWS_1252)
    except UnicodeDecodeError:
        return stored.decode("latin-1")


def fold(text: str) -> str:
    """Return a key that is equal for spellings that differ only in letter case or in how accents are composed."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.lower())


def _encoding(block: bytes, path: str | Path, setting: str | None) -> str:
    """The encoding of a block of complete lines."""
    if _is_utf_8_text(block):
        return "utf-8"
    if kind := next((kind for start, kind in _NOT_TEXT.items() if block.startswith(start)), None):
        raise NotText(f"{path} is {kind}.")
    if setting and not block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return setting
    # English labels and paths would drown out the few words that show the code page.
    words = dict.fromkeys(word for word in _BETWEEN_WORDS.split(block) if not _is_utf_8_text(word))
    sample = block if b"\0" in block else b" ".join(words)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    # chardet would take a short UTF-8 file with one stray zero byte for Chinese in UTF-16.
    if found["encoding"] is None or (block.count(0) == 1 and found["encoding"] != "utf-16"):
        raise NotText(f"{path} is not text: it holds zero bytes or control characters. Save it as UTF-8.")
    # Any accented letter is also a Cyrillic one: chardet takes "fox, café" for cp1251, with a confidence of 0.02.
    return "cp1252" if found["encoding"] == "cp1251" and found["confidence"] < 0.1 else found["encoding"]


def _is_utf_8_text(content: bytes) -> bool:
    valid = content.isascii() or content.decode(errors="replace").encode() == content
    return valid and b"\0" not in content and not content.startswith(_NOT_TEXT_STARTS)


def _decode(content: bytes, encoding: str, path: str | Path) -> str:
    try:
        return content.decode("utf-8", _OR_WINDOWS_1252) if encoding == "cp1252" else content.decode(encoding)
    except UnicodeError:
        raise _undecodable(path, encoding) from None


def _read_bytes(path: str | Path, limit: int) -> bytes:
    def read() -> bytes:
        # A plain descriptor is used because `open` costs more than reading a caption.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = bytearray()
            while len(content) <= limit and (block := os.read(descriptor, _BLOCK)):
                content += block
            return bytes(content)
        finally:
            os.close(descriptor)

    try:
        return unpack(files.retried(read, path), path, limit)
    except OSError as error:
        raise unreadable(path, error) from None


def unpack(content: bytes, path: str | Path, limit: int) -> bytes:
    """Return a file's content, unpacked if it is gzip. The `limit` in bytes holds before and after unpacking."""
    if content.startswith(_GZIP) and len(content) <= limit:
        packed = io.BytesIO(content)
        unpacked = io.BytesIO()
        try:
            with gzip.GzipFile(fileobj=packed) as file:
                while unpacked.tell() <= limit and unpacked.write(file.read(_BLOCK)):
                    check_packing(path, packed.tell(), unpacked.tell())
        except (OSError, EOFError, zlib.error) as error:
            raise unreadable(path, error) from None
        content = unpacked.getvalue()
    if len(content) > limit:
        raise NotText(f"{path} is larger than the limit of {limit // 2**20} MiB. Check that it is the right file.")
    return content


def check_packing(path: str | Path, stored: int, unpacked: int = 0, rows: int = 0) -> None:
    """Refuse a packed file if `stored` of its bytes have given too many bytes or rows."""
    if unpacked > MAX_UNPACKED + MAX_UNPACKED_PER_BYTE * stored:
        fault = f"unpacks to over {MAX_UNPACKED_PER_BYTE} times its size"
    elif rows > MAX_ROWS + MAX_ROWS_PER_BYTE * stored:
        fault = f"has over {MAX_ROWS_PER_BYTE} rows for each of its bytes"
    else:
        return
    raise NotText(
        f"{path} {fault}, which is the limit, so it seems to repeat itself. If it is right, save it as plain text."
    )


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    """Stream a file's text in blocks of complete lines, and unpack any gzip."""
    try:
        with files.retried(lambda: path.open("rb"), path) as stored:
            unpacked = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP) else stored
            text = io.TextIOWrapper(unpacked, encoding, newline="")
            size = lines = 0
            while block := text.read(_BLOCK):
                stop.check()
                rest_of_line = text.readline(MAX_LINE)
                if len(rest_of_line) == MAX_LINE:
                    raise LongLine(f"{path} has a line of over {MAX_LINE:,} characters. A table has one row per line.")
                block += rest_of_line
                size += len(block)
                lines += max(block.count("\n"), block.count("\r"))
                check_packing(path, stored.tell(), size, lines)
                yield block
    except UnicodeError:
        raise _undecodable(path, encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from None


def _undecodable(path: str | Path, encoding: str) -> NotText:
    return NotText(f"{path} cannot be read as {encoding}: {_ADVICE}")


def unreadable(path: str | Path, error: Exception) -> InputError:
    """Return the error for a file that could not be opened, read or unpacked."""
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist. Check the path, and that its disk is not unmounted.")
    if isinstance(error, OSError) and not isinstance(error, gzip.BadGzipFile):
        return InputError(f"{path} cannot be read: {error.strerror or error}. Check the path, its rights and its disk.")
    return NotText(f"{path} is a damaged or unfinished gzip file ({error}). Download or pack it again.")
