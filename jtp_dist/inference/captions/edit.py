"""Add tags to one caption's bytes, in the caption's own style. Bytes are only inserted, and never changed or moved."""

import codecs
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jtp_dist.library.written.text import codec_of
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.sidecars import MAX_BYTES
from jtp_dist.sources.text.lists import ListParser
from jtp_dist.storage import decoding

_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")  # Faces such as `^_^` and `o_o` keep their underscores in every tagger.
_ROW_OF_NUMBERS = re.compile(rb"\s*-?[\d.][\d.e-]*(?:[ \t,]+-?[\d.][\d.e-]*){3,}\s*")
_SEPARATOR_IN_A_TAG = re.compile(r"[,，、;；|>]")

_FULL_WIDTH_STOP = re.compile("[。！？।]")
_UNSPACED_CLAUSE = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{8}")  # Thai, Lao, Japanese and Chinese.
_WORDS_IN_A_CLAUSE = 4


class Edit(NamedTuple):
    content: bytes
    added: list[str]
    unfit: list[str]  # Tags that the caption's encoding, style or size cannot hold.
    separator: str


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
    def of(cls, sample: Mapping[str, bytes], source: CaptionsSource, tags: Collection[str]) -> "Habits":
        """`sample` holds some of the library's captions by path."""
        texts = {}
        for path, content in sample.items():
            try:
                texts[path] = decoding.decode(content, path, source.encoding).text
            except decoding.NotText:
                continue
        texts = {path: text for path, text in texts.items() if text.strip()}
        annotated = _mostly(is_annotation(sample[path]) for path in texts)
        texts = {path: text for path, text in texts.items() if not is_annotation(sample[path])}
        telling = {path: text for path, text in texts.items() if not _is_prose(text)}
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


def labels_in(content: bytes, path: str, habits: Habits) -> tuple[str, ...]:
    return habits.parser.parse(decoding.decode(content, path, habits.source.encoding).text).labels


def add_tags(content: bytes, path: str, tags: Sequence[str], habits: Habits) -> Edit:
    """Add those of `tags` that the caption lacks. May raise NotText."""
    caption = _Caption(content, path, tags, habits)
    missing = list({normalise(tag): tag for tag in tags if normalise(tag) not in caption.present}.values())
    added = missing
    new = caption.extended(missing) if missing else content
    if new is None:
        added = []
        new = content
        for tag in missing:
            if longer := caption.extended([*added, tag]):
                added.append(tag)
                new = longer
    return Edit(new, added, [tag for tag in missing if tag not in added], caption.separator)


class _Caption:
    def __init__(self, content: bytes, path: str, tags: Sequence[str], habits: Habits) -> None:
        self._content = content
        self._path = path
        self._habits = habits
        self._text, encoding = decoding.decode(content, path, habits.source.encoding)
        if content.isascii() and encoding == "utf-8" and not (habits.source.encoding or "utf").startswith("utf"):
            encoding = str(habits.source.encoding)
        self._codec = codec_of(content, encoding)
        self._parser = _parser_for(self._text, tags, habits)
        labels = self._parser.parse(self._text).labels
        self.present = {*labels, *habits.parser.parse(self._text).labels}
        # The style "spaces" takes the words of a lone sentence for labels, but they are no list to extend.
        self._labels = () if habits.separator == " " and _is_prose(self._text) else labels
        self.separator = self._parser.separator_in(self._text) if len(self._labels) > 1 else habits.separator

    def read(self, content: bytes) -> str:
        return decoding.decode(content, self._path, self._habits.source.encoding).text

    def extended(self, tags: Sequence[str]) -> bytes | None:
        """The caption with these tags, or None if they and the old labels would not be read back."""
        habits = self._habits
        stored = self._content.decode(self._codec, "surrogateescape").lstrip("\ufeff")
        line_end = found[0] if (found := re.search(r"\r\n?|\n", stored)) else habits.line_end
        separator = self.separator
        spaced = bool(separator.strip(" ")) and _own_or(_is_spaced(self._text, self._parser), habits.spaced)
        escaped = _own_or(_is_escaped(self._text), habits.escaped)
        if not stored.strip():
            places = [(0, "", "\n" if habits.ends_with_line_end and not stored else "")]
        else:
            places = [(len(stored.rstrip()), "\n", "")]
            if self._labels:
                at = self._parser.end_of_list(stored)
                start = max(stored.rfind("\n", 0, at), stored.rfind("\r", 0, at)) + 1
                line = stored[start:].splitlines()[0].rstrip() if stored[start:] else ""
                is_sentence = _may_be_sentence(stored[start:at], stored[at : at + 1], separator)
                places.insert(0, (start + len(line), "\n", "") if is_sentence else (at, separator, ""))
        wanted = {*self._labels, *map(normalise, tags)}
        for spellings in ([_spelt(tag, spaced, escaped) for tag in tags], tags):
            for at, before, after in places:
                addition = (before + separator.join(spellings) + after).replace("\n", line_end)
                offset = len(self._content) - len(stored[at:].encode(self._codec, "surrogateescape"))
                try:
                    new = self._content[:offset] + addition.encode(self._codec) + self._content[offset:]
                    if len(new) <= MAX_BYTES and wanted.issubset(self._parser.parse(self.read(new)).labels):
                        return new
                except (UnicodeError, decoding.NotText):
                    continue
        return None


def _may_be_sentence(line: str, following: str, separator: str) -> bool:
    """Whether the end of a line could be prose, in any language. Tags then go on a line of their own."""
    pieces = [piece.split() for piece in _SEPARATOR_IN_A_TAG.split(line)]
    if _FULL_WIDTH_STOP.search(line) or _UNSPACED_CLAUSE.search("".join(pieces[-1])):
        return True
    if "_" in "".join(pieces[-1]):
        return False
    if re.search(r"\w\w[.!?…]+[\"'»«“”)]?$", line + following):
        return any(len(words) > 1 for words in pieces)
    return len(pieces[-1]) >= _WORDS_IN_A_CLAUSE and (separator != " " or line[0].isupper())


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
