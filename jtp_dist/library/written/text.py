"""Find our tags in a caption that has changed since we wrote them, and cut them out. Every other byte stays."""

import codecs
import re
from collections.abc import Callable, Collection, Iterable
from functools import cache

from jtp_dist.library.written.record import WrittenCaption, checksum
from jtp_dist.sources.labels import NAMESPACES
from jtp_dist.sources.listing import Style
from jtp_dist.sources.text.splitter import Splitter
from jtp_dist.sources.text.styles import shown_style
from jtp_dist.storage import decoding

_BYTE_ORDERS = {
    "utf-16": {codecs.BOM_UTF16_BE: "utf-16-be", b"": "utf-16-le"},
    "utf-32": {codecs.BOM_UTF32_BE: "utf-32-be", b"": "utf-32-le"},
}
_MARKS = r"\|\|\||;;;|[,，、;；|\t]"


def codec_of(content: bytes, encoding: str) -> str:
    """The codec that encodes a part of this text, without a byte-order mark of its own."""
    return next(
        codec for mark, codec in _BYTE_ORDERS.get(encoding, {b"": encoding}).items() if content.startswith(mark)
    )


def owned_bytes(written: WrittenCaption, content: bytes | None) -> bytes | None:
    """The owner's caption, given an entry that is up to date with `content`. None if the owner made none."""
    if not written.tags:
        return content
    return None if written.owned is None else written.owned.encode("latin-1")


def with_owned(written: WrittenCaption, content: bytes | None, owned: bytes | None) -> WrittenCaption:
    """The entry for a caption that holds `content`, of which `owned` is the owner's."""
    kept = owned.decode("latin-1") if owned is not None and written.tags else None
    return written._replace(checksum=checksum(content or b""), owned=kept)


def after_edits(
    written: WrittenCaption, content: bytes, encoding: str | None, canonical: Callable[[str], str]
) -> WrittenCaption:
    """Bring an entry up to date with the caption's `content`. `canonical` resolves aliases."""
    if checksum(content) == written.checksum:
        return written
    before = CaptionText(owned_bytes(written, b"") or b"", written.separator, encoding)
    now = CaptionText(content, written.separator, encoding)
    tags = {}
    removed = dict(written.removed)
    for label, tag in written.tags.items():
        aliases = sorted(other for other in now.labels() if canonical(other) == canonical(label))
        # The owner's own text may have the word too, as in a sentence.
        found = next((name for name in (label, *aliases) if now.count(name) > before.count(name)), None)
        if found is None:
            removed[label] = tag
        else:
            now = now.without([found])
            tags[found] = tag._replace(seen=tag.seen or bool(written.checksum))
    is_ours = written.owned is None and not now.text.strip()
    return with_owned(written._replace(tags=tags, removed=removed), content, None if is_ours else now.content)


def withdraw(
    written: WrittenCaption, content: bytes | None, labels: Collection[str], encoding: str | None
) -> tuple[bytes | None, WrittenCaption]:
    """Take some of our tags out. Returns the caption, which is None if it should be deleted, and its entry."""
    if not labels:
        return content, written
    owned = owned_bytes(written, content)
    if written.tags.keys() <= set(labels):
        return owned, with_owned(written._replace(tags={}), owned, owned)
    text = CaptionText(content or b"", written.separator, encoding)
    tags = {label: tag for label, tag in written.tags.items() if label not in labels or not text.count(label)}
    rest = text.without(labels).content
    return rest, with_owned(written._replace(tags=tags), rest, owned)


class CaptionText:
    def __init__(self, content: bytes, separator: str, encoding: str | None) -> None:
        """`separator` is the one that we wrote. Content that is not text counts as empty."""
        self.content = content
        self._separator = separator
        self._encoding = encoding
        try:
            self._codec = codec_of(content, decoding.decode(content, "", encoding).encoding)
            self.text = content.decode(self._codec, "surrogateescape").lstrip("\ufeff")
        except decoding.NotText:
            self._codec = "utf-8"
            self.text = ""
        # Another tool may have changed the style since.
        self._is_spaced = separator == " " and ", " not in self.text.strip().rpartition("\n")[2]
        self._is_spaced |= shown_style(self.text) == "spaces"

    def labels(self) -> set[str]:
        return set(_splitter(self._is_spaced, self._separator.strip(" ,\n")).split(self.text.strip()).labels)

    def count(self, label: str) -> int:
        return len(self._spans(label))

    def without(self, labels: Iterable[str]) -> "CaptionText":
        """Cut the last mention of each label, with its emphasis and one separator."""
        result = self
        for label in labels:
            for span in result._spans(label)[-1:]:
                start, end = (len(result.text[at:].encode(result._codec, "surrogateescape")) for at in span)
                size = len(result.content)
                content = result.content[: size - start] + result.content[size - end :]
                result = CaptionText(content, self._separator, self._encoding)
        return result

    def _spans(self, label: str) -> list[tuple[int, int]]:
        marks = "|".join(filter(None, [re.escape(self._separator.strip()), _MARKS, " " if self._is_spaced else ""]))
        spelt = re.sub(r"\\([()\[\]])", r"\\\\*\\\1", re.escape(label))
        spelt = spelt if self._is_spaced and self._separator == " " else spelt.replace("_", "[ _]")
        pattern = (
            rf"(?P<before> *(?:{marks}) *|(?:\r\n?|\n|\A) *|(?<=[.!?]) +)(?P<open>[(\[{{]*?)"
            rf"(?P<label>(?:(?:{'|'.join(NAMESPACES)}): ?)?{spelt})(?P<close>(?::[\d.]+)?[)\]}}]+|)"
            rf"(?=(?P<after> *(?:{marks}) *| *(?:\r\n?|\n|\Z)|\.(?!\S)))"
        )
        return [_to_cut(found) for found in re.finditer(pattern, self.text, re.IGNORECASE)]


def _to_cut(found: re.Match[str]) -> tuple[int, int]:
    begins_line = found.start() == 0 or found["before"][0] in "\r\n"
    ends_line = found.string[found.end() :].lstrip(" ")[:1] in ("", "\r", "\n")
    if found["open"] and not found["close"]:  # The emphasis is that of a group, which stays.
        return found.start("label"), found.end("after")
    if found["close"] and not found["open"]:
        return found.start(), found.end("label")
    if begins_line and not (ends_line and found.start()):
        return found.start("open"), found.end("after")
    return found.span()


@cache
def _splitter(is_spaced: bool, separator: str) -> Splitter:
    return Splitter(Style("spaces") if is_spaced else Style("commas", (separator,) if separator else ()))
