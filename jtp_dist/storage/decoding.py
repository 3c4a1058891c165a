"""Turn users' files into text. Valid UTF-8 is read as UTF-8, and chardet names the encoding of anything else."""

import codecs
import gzip
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.storage import files

MAX_LINE = 16 * 2**20  # Characters.

_BLOCK = 2**16
_HEAD = 4096  # Bytes at the start of a file, in which UTF-16 and binary content show.
_SAMPLE = 2**15  # Bytes of words that chardet sees.
_GZIP = b"\x1f\x8b"
_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "cp932", "cp949")
_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WIDE_MARK = re.compile(rb"\xff\xfe(\0\0)?|(\0\0)?\xfe\xff")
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
_ADVICE = 'save the text as UTF-8, or set "encoding" on a captions or table source.'


class NotText(InputError):
    """A file's content cannot be read as text, so trying again will not help."""


class Text(NamedTuple):
    text: str  # Lines end with "\n".
    encoding: str


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


# An error handler for UTF-8. A file to which two programs have written may hold both encodings.
_OR_WINDOWS_1252 = "jtp_dist.windows-1252"
codecs.register_error(_OR_WINDOWS_1252, _as_windows_1252)


def read_texts(paths: Iterable[str], limit: int, setting: str | None = None) -> dict[str, Text | NotText]:
    """Read small files of at most `limit` bytes each, and return each path's text or the reason why it has none.

    Files that are not UTF-8 are read in the encoding `setting`. Without a setting, one code page is detected for all
    such files together, since a single caption is too short for a reliable answer.
    """
    results: dict[str, Text | NotText] = {}
    undecided = {}
    for path in paths:
        stop.check()
        try:
            content = _read_bytes(path, limit)
            encoding = _encoding_from_head(content[:_HEAD], path, setting)
        except NotText as fault:
            results[path] = fault.with_traceback(None)  # The traceback would keep the file's content alive.
            continue
        results[path] = _decode(content, encoding or "utf-8", path)
        if not encoding and isinstance(results[path], NotText):
            undecided[path] = content
    encoding = setting or _code_page(undecided.values())
    return results | {path: _decode(content, encoding, path) for path, content in undecided.items()}


def read_text(path: str | Path, limit: int) -> Text:
    """Read one small file, as `read_texts` does, and raise NotText if the file has no text."""
    (result,) = read_texts([str(path)], limit).values()
    if isinstance(result, NotText):
        raise result
    return result


def encoding_of(path: Path, setting: str | None = None) -> str:
    """Find the encoding of a file of any size. The first byte that is not UTF-8 may lie anywhere, so all are read."""
    with _opened(path) as file:
        if encoding := _encoding_from_head(file.read(_HEAD), path, setting):
            return encoding
    blocks = (block.encode("latin-1") for block in _blocks(path, "latin-1"))  # Latin-1 maps each byte to itself.
    encoding = _code_page(block for block in blocks if isinstance(_decode(block, "utf-8", path), NotText))
    return encoding if encoding == "utf-8" else setting or encoding


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Stream the lines of a file of any size, each with its "\n"."""
    for block in _blocks(path, encoding):
        yield from io.StringIO(block.replace("\ufeff", ""))  # Concatenated files have byte-order marks in the middle.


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


@lru_cache(maxsize=16)
def _detect(sample: bytes, candidates: tuple[str, ...]) -> str | None:
    """Ask chardet which of the candidate encodings a sample has. The answer is None for binary content."""
    found = chardet.detect(sample, include_encodings=candidates, no_match_encoding=candidates[0], compat_names=False)
    # Any accented letter is also a Cyrillic one: chardet takes "fox, café" for cp1251, with a confidence of 0.02.
    return "cp1252" if found["encoding"] == "cp1251" and found["confidence"] < 0.1 else found["encoding"]


def _code_page(contents: Iterable[bytes]) -> str:
    """Detect the code page of contents that are not UTF-8. Without any such content, the answer is "utf-8"."""
    sample = bytearray()
    for content in contents:
        # English labels, paths and hashes would drown out the few words that show the encoding.
        # Each word gets its own line, because spaces between short Chinese words make chardet answer Korean.
        sample += b"".join(word + b"\n" for word in re.split(rb"[\0-\x20,]", content) if not word.isascii())
        if len(sample) > _SAMPLE:
            break
    return (_detect(bytes(sample), _CODE_PAGES) or "cp1252") if sample else "utf-8"


def _encoding_from_head(head: bytes, path: str | Path, setting: str | None) -> str | None:
    """Return the encoding of a file that begins like UTF-16 or UTF-32, or else None. Refuse a binary file."""
    if head.startswith(_NOT_TEXT_STARTS):
        kind = next(kind for start, kind in _NOT_TEXT.items() if head.startswith(start))
        raise NotText(f"{path} is {kind}.")
    if mark := _WIDE_MARK.match(head):
        return _detect(mark[0], _WIDE_ENCODINGS)
    if b"\0" not in head:
        return None
    if setting and setting.startswith(_WIDE_ENCODINGS):
        return setting
    # chardet would take a short UTF-8 file with one stray zero byte for Chinese in UTF-16.
    if head.count(0) >= max(2, len(head) / 20) and (encoding := _detect(head, _WIDE_ENCODINGS)) in (
        "utf-16-le",
        "utf-16-be",
    ):
        return encoding
    raise NotText(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")


def _codec(encoding: str) -> tuple[str, str]:
    """Return the codec and the error handler with which an encoding is read."""
    return ("utf-8", _OR_WINDOWS_1252) if encoding == "cp1252" else (encoding, "strict")


def _decode(content: bytes, encoding: str, path: str | Path) -> Text | NotText:
    try:
        text = content.decode(*_codec(encoding))
    except UnicodeError:
        return _undecodable(path, encoding)
    return Text(text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), encoding)


def _read_bytes(path: str, limit: int) -> bytes:
    """Read a file and unpack any gzip. The `limit` in bytes holds before and after unpacking."""

    def read() -> bytes:
        # A plain descriptor is used because `open` costs more than reading a caption.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = b""
            while len(content) <= limit and (block := os.read(descriptor, _BLOCK)):
                content += block
            return content
        finally:
            os.close(descriptor)

    try:
        content = files.retried(read, path)
        if content.startswith(_GZIP) and len(content) <= limit:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from None
    if len(content) > limit:
        raise NotText(f"{path} is larger than the limit of {limit // 2**20} MiB. Check that it is the right file.")
    return content


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a file as a stream of bytes, and unpack any gzip."""
    try:
        with files.retried(lambda: path.open("rb"), path) as stored:
            yield gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP) else stored
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from None


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    """Stream a file's text in blocks of complete lines."""
    with _opened(path) as file:
        text = io.TextIOWrapper(file, *_codec(encoding))
        try:
            while block := text.read(_BLOCK):
                stop.check()
                rest_of_line = text.readline(MAX_LINE)
                if len(rest_of_line) == MAX_LINE:
                    raise NotText(f"{path} has a line of over {MAX_LINE:,} characters. A table has one row per line.")
                yield block + rest_of_line
        except UnicodeError:
            raise _undecodable(path, encoding) from None


def _undecodable(path: str | Path, encoding: str) -> NotText:
    return NotText(f"{path} cannot be read as {encoding}: {_ADVICE}")


def _unreadable(path: str | Path, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist. Check the path, and that its disk is not unmounted.")
    if isinstance(error, OSError) and not isinstance(error, gzip.BadGzipFile):
        return InputError(f"{path} cannot be read: {error.strerror or error}. Check the path, its rights and its disk.")
    return NotText(f"{path} is a damaged or unfinished gzip file ({error}). Download or pack it again.")
