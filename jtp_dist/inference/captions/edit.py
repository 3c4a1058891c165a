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
from jtp_dist.sources.listing import Style
from jtp_dist.sources.sidecars import CAPTION_FILE, MAX_BYTES
from jtp_dist.sources.text.splitter import Splitter
from jtp_dist.sources.text.styles import guess, shown_style
from jtp_dist.storage import decoding

_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")  # Faces such as `^_^` and `o_o` keep their underscores in every tagger.
_ROW_OF_NUMBERS = re.compile(rb"\s*-?[\d.][\d.e-]*(?:[ \t,]+-?[\d.][\d.e-]*){3,}\s*")


class Edit(NamedTuple):
    content: bytes
    added: list[str]
    unfit: list[str]  # Tags that the caption's encoding, style or size cannot hold.
    separator: str


@dataclass(frozen=True)
class Habits:
    """How most captions of a library are written. They decide where a caption is too short to show its own way."""

    style: Style
    splitter: Splitter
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
        kept = source.kept_style(CAPTION_FILE)
        style = source.given_style or kept or guess(texts.values(), named=tags)[0] or Style("commas")
        splitter = Splitter(style, tags)
        lists = [text for text in texts.values() if len(_listed(text, splitter)) > 1]
        separators = Counter(map(splitter.separator_in, lists or [""]))
        return cls(
            style=style,
            splitter=splitter,
            source=source,
            separator=separators.most_common(1)[0][0],
            spaced=_mostly(_is_spaced(text, splitter) for text in texts.values()),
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
    return habits.splitter.split(decoding.decode(content, path, habits.source.encoding).text).labels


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
        self._splitter = _splitter_for(self._text, tags, habits)
        self.present = {*self._splitter.split(self._text).labels, *habits.splitter.split(self._text).labels}
        self._labels = _listed(self._text, self._splitter)
        self.separator = self._splitter.separator_in(self._text) if len(self._labels) > 1 else habits.separator

    def read(self, content: bytes) -> str:
        return decoding.decode(content, self._path, self._habits.source.encoding).text

    def extended(self, tags: Sequence[str]) -> bytes | None:
        """The caption with these tags, or None if they and the old labels would not be read back."""
        habits = self._habits
        stored = self._content.decode(self._codec, "surrogateescape").lstrip("\ufeff")
        line_end = found[0] if (found := re.search(r"\r\n?|\n", stored)) else habits.line_end
        separator = self.separator
        spaced = bool(separator.strip(" ")) and _own_or(_is_spaced(self._text, self._splitter), habits.spaced)
        escaped = _own_or(_is_escaped(self._text), habits.escaped)
        if not stored.strip():
            places = [(0, "", "\n" if habits.ends_with_line_end and not stored else "")]
        else:
            places = [(len(stored.rstrip()), "\n", "")]
            if end := self._splitter.end_of_list(stored):
                at, needs_a_line = end
                places.insert(0, (at, "\n" if needs_a_line else separator, ""))
        wanted = {*self._labels, *map(normalise, tags)}
        for spellings in ([_spelt(tag, spaced, escaped) for tag in tags], tags):
            for at, before, after in places:
                addition = (before + separator.join(spellings) + after).replace("\n", line_end)
                offset = len(self._content) - len(stored[at:].encode(self._codec, "surrogateescape"))
                try:
                    new = self._content[:offset] + addition.encode(self._codec) + self._content[offset:]
                    if len(new) <= MAX_BYTES and wanted == set(self._splitter.split(self.read(new)).labels):
                        return new
                except (UnicodeError, decoding.NotText):
                    continue
        return None


def _splitter_for(text: str, tags: Sequence[str], habits: Habits) -> Splitter:
    """The library's splitter, unless its style is only a guess, and the caption shows another."""
    own = None if habits.source.given_style or habits.style.separators else shown_style(text)
    if own in (None, habits.style.name):
        return habits.splitter
    splitter = Splitter(Style(str(own)), tags)
    return splitter if len(_listed(text, splitter)) > 1 else habits.splitter


def _listed(text: str, splitter: Splitter) -> tuple[str, ...]:
    """A caption's labels. The style "spaces" takes the words of a lone sentence for labels, but they are no list."""
    return splitter.split(text).labels if splitter.end_of_list(text) else ()


def _is_spaced(text: str, splitter: Splitter) -> bool | None:
    """Whether the labels of several words are written with spaces. None if the text has no such label."""
    folded = decoding.fold(text).replace("\\", "")
    long = [label for label in splitter.split(text).labels if "_" in label and _TWO_LETTERS.search(label)]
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
