"""Add tags to one caption's bytes, in the caption's own style. Bytes are only inserted, and never changed or moved."""

import codecs
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.text.lists import ListParser
from jtp_dist.storage import decoding

_BYTE_ORDERS = {
    "utf-16": {codecs.BOM_UTF16_BE: "utf-16-be", b"": "utf-16-le"},
    "utf-32": {codecs.BOM_UTF32_BE: "utf-32-be", b"": "utf-32-le"},
}
_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")  # Faces such as `^_^` and `o_o` keep their underscores in every tagger.
_ROW_OF_NUMBERS = re.compile(rb"\s*-?[\d.][\d.e-]*(?:[ \t,]+-?[\d.][\d.e-]*){3,}\s*")
_SEPARATOR_IN_A_TAG = re.compile(r"[,，、;；|>]")


class Edit(NamedTuple):
    content: bytes
    added: list[str]
    labels: list[str]  # Every label that a source may now read in the caption, and could not before.
    withheld: list[str]  # Tags that the caption lacks, and was not to get.
    unfit: list[str]  # Tags that the caption's encoding or style cannot hold.


@dataclass(frozen=True)
class Habits:
    """How most captions of a library are written. They decide where a caption is too short to show its own way."""

    parser: ListParser
    source: CaptionsSource  # A style or a separator that is set there holds for every caption.
    separator: str
    spaced: bool
    escaped: bool
    line_end: str
    ends_with_line_end: bool
    annotated: bool  # Whether most of the files are annotations. An empty or missing one then has a meaning too.

    @classmethod
    def of(cls, sample: Mapping[str, bytes], source: CaptionsSource, tags: Collection[str], trains: bool) -> "Habits":
        """`sample` holds some of the library's captions by path. `trains` says whether they give heads their labels."""
        texts = {}
        for path, content in sample.items():
            try:
                texts[path] = decoding.decode(content, path, source.encoding).text
            except decoding.NotText:
                continue
        texts = {path: text for path, text in texts.items() if text.strip()}
        annotated = _mostly(is_annotation(sample[path]) for path in texts)
        texts = {path: text for path, text in texts.items() if not is_annotation(sample[path])}
        # A source of nothing but sentences takes their words for labels, which a line of tags would displace.
        telling = texts if trains else {path: text for path, text in texts.items() if not _is_prose(text)}
        parser = ListParser.detect(telling, source.style, source.separator, tags)
        lists = [text for text in texts.values() if len(parser.parse(text).labels) > 1]
        separators = Counter(map(parser.separator_in, lists or [""]))
        return cls(
            parser=parser,
            source=source,
            separator=separators.most_common(1)[0][0],
            spaced=_mostly(_is_spaced(text, parser) for text in texts.values()),
            escaped=_mostly(map(_is_escaped, texts.values())),
            line_end="\r\n" if _mostly(b"\r" in sample[path] for path in texts if b"\n" in sample[path]) else "\n",
            ends_with_line_end=_mostly(text.endswith("\n") for text in texts.values()),
            annotated=annotated,
        )


def is_annotation(content: bytes) -> bool:
    """Whether a text file holds rows of numbers, as YOLO keeps an image's boxes under the name of its caption."""
    rows = list(filter(bytes.strip, content.removeprefix(codecs.BOM_UTF8).splitlines()))
    return bool(rows) and all(map(_ROW_OF_NUMBERS.fullmatch, rows))


def add_tags(content: bytes, path: str, tags: Sequence[str], habits: Habits, barred: Container[str] = ()) -> Edit:
    """Add those of `tags` that the caption lacks, unless their labels are `barred`. May raise NotText."""
    caption = _Caption(content, path, tags, habits)
    absent = {normalise(tag): tag for tag in tags if normalise(tag) not in caption.present}
    missing = [tag for label, tag in absent.items() if label not in barred]
    withheld = [tag for label, tag in absent.items() if label in barred]
    added = missing
    new = caption.extended(missing) if missing else content
    if new is None:
        added = []
        new = content
        for tag in missing:
            if longer := caption.extended([*added, tag]):
                added.append(tag)
                new = longer
    labels = set(habits.parser.parse(caption.read(new)).labels) if added else set()
    # A source that is not told of a tag such as `hello,_world` reads its parts.
    labels.update(normalise(part.strip("_")) for tag in added for part in _SEPARATOR_IN_A_TAG.split(tag) if part != tag)
    labels.update(map(normalise, added))
    unfit = [tag for tag in missing if tag not in added]
    return Edit(new, added, sorted(labels - caption.present - {""}), withheld, unfit)


class _Caption:
    def __init__(self, content: bytes, path: str, tags: Sequence[str], habits: Habits) -> None:
        self._content = content
        self._path = path
        self._habits = habits
        self._text, encoding = decoding.decode(content, path, habits.source.encoding)
        if content.isascii() and encoding == "utf-8" and not (habits.source.encoding or "utf").startswith("utf"):
            encoding = str(habits.source.encoding)
        orders = _BYTE_ORDERS.get(encoding, {b"": encoding})
        self._codec = next(codec for mark, codec in orders.items() if content.startswith(mark))
        self._parser = _parser_for(self._text, tags, habits)
        self._labels = self._parser.parse(self._text).labels
        self.present = {*self._labels, *habits.parser.parse(self._text).labels}

    def read(self, content: bytes) -> str:
        return decoding.decode(content, self._path, self._habits.source.encoding).text

    def extended(self, tags: Sequence[str]) -> bytes | None:
        """The caption with these tags, or None if they and the old labels would not be read back."""
        habits = self._habits
        stored = self._content.decode(self._codec, "surrogateescape").lstrip("\ufeff")
        line_end = found[0] if (found := re.search(r"\r\n?|\n", stored)) else habits.line_end
        separator = self._parser.separator_in(self._text) if len(self._labels) > 1 else habits.separator
        spaced = bool(separator.strip(" ")) and _own_or(_is_spaced(self._text, self._parser), habits.spaced)
        escaped = _own_or(_is_escaped(self._text), habits.escaped)
        if not stored.strip():
            places = [(0, "", "\n" if habits.ends_with_line_end and not stored else "")]
        else:
            at_the_end = len(stored.rstrip()), "\n", ""
            places = [(self._parser.end_of_list(stored), separator, ""), at_the_end] if self._labels else [at_the_end]
        wanted = {*self._labels, *map(normalise, tags)}
        for spellings in ([_spelt(tag, spaced, escaped) for tag in tags], tags):
            for at, before, after in places:
                addition = (before + separator.join(spellings) + after).replace("\n", line_end)
                offset = len(self._content) - len(stored[at:].encode(self._codec, "surrogateescape"))
                try:
                    new = self._content[:offset] + addition.encode(self._codec) + self._content[offset:]
                    if wanted.issubset(self._parser.parse(self.read(new)).labels):
                        return new
                except (UnicodeError, decoding.NotText):
                    continue
        return None


def _parser_for(text: str, tags: Sequence[str], habits: Habits) -> ListParser:
    """The library's parser, unless the caption clearly shows another style."""
    if habits.source.style != "auto" or habits.source.separator or not text.strip():
        return habits.parser
    # Telling a style takes most of an edit's time, and the two usual cases need none.
    is_one_line = "\n" not in text.strip()
    has_commas = habits.separator == ", " and ", " in text
    has_only_spaces = habits.separator == " " and "\t" not in text and not _SEPARATOR_IN_A_TAG.search(text)
    if is_one_line and (has_commas or has_only_spaces):
        return habits.parser
    own = ListParser.detect({"": text}, named=tags)
    is_clear = len(own.parse(text).labels) > 1 and not own.warnings
    return own if is_clear and own.separator_in(text) != habits.parser.separator_in(text) else habits.parser


def _is_prose(text: str) -> bool:
    """Whether a caption has sentences, and no list beside them that would show a style."""
    parsed = ListParser("commas").parse(text)
    return not parsed.labels or (len(parsed.labels) == 1 and bool(parsed.unknown))


def _is_spaced(text: str, parser: ListParser) -> bool | None:
    """Whether the labels of several words are written with spaces. None if the text has no such label."""
    folded = decoding.fold(text).replace("\\", "")
    long = [label for label in parser.parse(text).labels if "_" in label and _TWO_LETTERS.search(label)]
    return _mostly(label not in folded for label in long) if long else None


def _is_escaped(text: str) -> bool | None:
    """Whether brackets within labels are escaped, as prompts need. None if the text has no such bracket."""
    found = re.search(r"\w[ _](\\?)\(", text)
    return bool(found[1]) if found else None


def _spelt(tag: str, spaced: bool, escaped: bool) -> str:
    if spaced and _TWO_LETTERS.search(tag):
        tag = tag.replace("_", " ")
    return re.sub(r"[()]", r"\\\g<0>", tag) if escaped else tag


def _own_or(own: bool | None, habit: bool) -> bool:
    return habit if own is None else own


def _mostly(votes: Iterable[bool | None]) -> bool:
    counts = Counter(votes)
    return counts[True] > counts[False]
