"""The one splitter of lists of labels. It follows a given style, and guesses nothing from other lists."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from jtp_dist.sources import nested
from jtp_dist.sources.labels import NAMESPACES, distinct, normalise, without_entities
from jtp_dist.sources.listing import Parsed, Style
from jtp_dist.sources.nested import Written
from jtp_dist.sources.text import prose
from jtp_dist.sources.text.pieces import ONLY_A_SCORE, Sentence, Unclear, label_of

COMMAS = re.compile(
    r"(?!(?<=[:= (]0),\d+\b)[,，、；،\t]"  # Not a score's decimal comma.
    r"|(?<![|_])\|\|\|(?![|_])|;;;"  # kohya's.
    r"|(?:(?<=[\w.][\w)])|(?<=[^\x00-\x7f]));(?= |$)"  # `;)` and `steins;gate` are labels.
    r"|\bBREAK\b|<(?:lora|lyco|hypernet):[^<>]*>"
)
_BETWEEN = {"commas": COMMAS, "spaces": re.compile(r"\s"), "lines": re.compile("\n")}
_PLAINLY_BETWEEN = {"commas": ",", "spaces": " ", "lines": "\n"}
_HEADING = re.compile(r"\s*(?!rating:)([^\W\d_]+(?:[ _][^\W\d_]+)?):(?: +(?![\d.,%]+(?:[;\s]|$))|\s*$)", re.IGNORECASE)
_HEADINGS = frozenset((*NAMESPACES, "tag", "label", "keyword"))
_NEGATIVE_PROMPT = "\nNegative prompt:"  # In a generator's parameters, what follows is not in the image.

Span = tuple[int, int]


class Piece(NamedTuple):
    start: int
    end: int
    label: str  # Empty if its score says no.

    @property
    def is_label(self) -> bool:
        return bool(self.label) and not isinstance(self.label, Unclear)


class End(NamedTuple):
    at: int
    needs_a_line: bool  # Whether further labels must go on a line of their own.


class _Memo(dict[str, str | None]):
    """A function's results by argument. `map(memo.__getitem__, …)` runs no Python for a known argument."""

    def __init__(self, function: Callable[[str], str | None]) -> None:
        self._function = function

    def __missing__(self, key: str) -> str | None:
        self[key] = self._function(key)
        return self[key]


class Splitter:
    """A label in `named` is never taken apart."""

    def __init__(self, style: Style, named: Iterable[str] = ()) -> None:
        self._name = "commas" if style.name == "auto" else style.name
        self._separators = style.separators
        longest_first = sorted(style.separators, key=len, reverse=True)
        self._marks = re.compile("|".join(map(re.escape, longest_first))) if longest_first else None
        self._named = frozenset(map(normalise, named))
        spaced = () if self._name == "spaces" else (label.replace("_", " ") for label in self._named)
        # The first parts of the named labels that hold a separator.
        self._beginnings = {
            normalise(text[: found.start()])
            for text in chain(self._named, spaced)
            for separator in filter(None, [_BETWEEN[self._name], self._marks])
            if (found := separator.search(text))
        }
        self._most_parts = 1 + max((sum(not letter.isalnum() for letter in label) for label in self._named), default=0)
        self._plain = _Memo(self._plain_label)

    def split(self, written: Written) -> Parsed:
        """Return the labels of a text or of a list's items. What is unclear in it is returned as unknown."""
        if isinstance(written, str) and (self._name != "spaces" or ("_" in written and "\n" not in written)):
            labels = dict.fromkeys(map(self._plain.__getitem__, written.split(_PLAINLY_BETWEEN[self._name])))
            if None not in labels:
                return Parsed(tuple(filter(None, labels)))
        return self._split_in_full(written)

    def pieces(self, text: str) -> list[Piece]:
        """Return a text's labels and sentences, with their places."""
        lines = text.partition(_NEGATIVE_PROMPT)[0].replace("\r", "\n").split("\n")
        headed = [bool(_HEADING.match(line)) for line in lines if line.strip()]
        found = []
        at = 0
        for line in lines:
            skipped = self._heading_length(line, len(headed) > 1 and all(headed))
            rest = line[skipped:]
            for start, end, is_prose in prose.stretches(rest, self._is_prose):
                if stretch := rest[start:end].rstrip():
                    own = [Piece(0, len(stretch), Sentence(stretch.strip()))] if is_prose else self._list(stretch)
                    offset = at + skipped + start
                    found += [Piece(offset + piece.start, offset + piece.end, piece.label) for piece in own]
            at += len(line) + 1
        return found

    def separator_in(self, text: str) -> str:
        """Return what to put between labels that are added to `text`, so that they match it and are read back."""
        labels = [piece for piece in self.pieces(text) if piece.is_label]
        gaps = [text[before.end : after.start] for before, after in pairwise(labels)]
        # `>` leads down a hierarchy, and a longer gap holds a keep-separator, a score or a sentence.
        usable = [
            gap for gap in gaps if gap.strip() != ">" and (len(gap.strip()) < 2 or gap.strip() in self._separators)
        ]
        if in_a_line := [gap for gap in usable if "\n" not in gap and "\r" not in gap]:
            return max(in_a_line, key=in_a_line.count)
        if self._name == "lines":
            return self._separators[0] if self._separators else "\n"
        return " " if self._name == "spaces" else "\n" if usable and "," not in text else ", "

    def end_of_list(self, text: str) -> End | None:
        """Return where to add labels: after the last one, or after its line if it may be the end of a sentence."""
        labels = [piece for piece in self.pieces(text) if piece.is_label]
        if not labels:
            return None
        start, end, _ = labels[-1]
        line_start = max(text.rfind("\n", 0, start), text.rfind("\r", 0, start)) + 1
        last = text[start:end]
        has_phrase = any(
            prose.words_in(text[piece.start : piece.end]) > 1 for piece in labels if piece.end > line_start
        )
        has_stop = bool(prose.STOP.search(text[end - 1 : end + 2])) and "_" not in last
        if prose.words_in(last) >= prose.LONG or (has_stop and has_phrase):
            return End(start + len(text[start:].splitlines()[0].rstrip()), needs_a_line=True)
        return End(end, needs_a_line=False)

    def _split_in_full(self, written: Written) -> Parsed:
        written = items_or_text(written)
        if not isinstance(written, str):
            if self._marks:
                written = tuple(item[slice(*span)] for item in written for span in self._spans(item, is_item=True))
            return Parsed(distinct(written))
        found = [piece.label for piece in self.pieces(without_entities(written))]
        unclear = tuple(label for label in found if isinstance(label, Unclear))
        labels = tuple(dict.fromkeys(label for label in found if label and not isinstance(label, Unclear)))
        if self._name == "spaces" and not labels:  # The words of its sentences are all that such a caption has.
            words = chain.from_iterable(text.split() for text in unclear if isinstance(text, Sentence))
            labels = distinct(word.strip('.,!?;:"') if word[:-1].strip('"').isalnum() else word for word in words)
        return Parsed(labels, unclear)

    def _plain_label(self, piece: str) -> str | None:
        """Return the label of a piece that is nothing else, whatever stands beside it. Nearly all pieces are so."""
        label = normalise(piece)
        if not piece.strip(" "):
            return ""
        if label in self._beginnings or piece.strip(" ").endswith((",", ":", ";", "=")) or "\n" in piece:
            return None
        if prose.STOP.search(piece) or prose.words_in(piece) >= prose.LONG or ONLY_A_SCORE.fullmatch(piece.strip()):
            return None
        if piece.lstrip().startswith(("(", "[", "{", "array(")) or _HEADING.match(piece) or piece.endswith("0"):
            return None
        return label if self._split_in_full(piece) == Parsed((label,)) else None

    def _heading_length(self, line: str, each_line_has_one: bool) -> int:
        heading = _HEADING.match(line)
        if not heading or self._is_named(COMMAS.split(line, 1)[0]):
            return 0
        name = normalise(heading[1]).removesuffix("_tags")
        return heading.end() if each_line_has_one or not _HEADINGS.isdisjoint((name, name[:-1])) else 0

    def _is_prose(self, text: str) -> bool:
        if self._name == "lines" and not self._marks:
            return False
        if self._name == "spaces":
            words = text.split()
            if not (text[:1].isupper() or ", " in text or len(set(words)) < len(words)):
                return False
            parts = [part.strip() for part in text.split(",")]
        else:
            parts = [text[start:end] for start, end in self._spans(text)]
        return prose.is_sentence(parts) and not self._is_named(parts[0])

    def _list(self, text: str) -> list[Piece]:
        """Split a stretch of a line that is no sentence."""
        spans = self._spans(text)
        names = [text[start:end] for start, end in spans]
        if self._name == "spaces" and ", " in text and not self._marks:
            return [Piece(0, len(text), Unclear(text.strip()))]
        if names and self._name != "spaces" and _has_full_stop(names[-1]) and not self._is_named(names[-1]):
            spans[-1] = spans[-1][0], spans[-1][1] - 1
            names[-1] = names[-1][:-1]
        is_score = [bool(ONLY_A_SCORE.fullmatch(name)) for name in names]
        if names and len(names) % 2 == 0 and all(one != other for one, other in pairwise(is_score)):
            scores, names = (names[::2], names[1::2]) if is_score[0] else (names[1::2], names[::2])
            names = [f"{name.rstrip(':=')}: {score}" for name, score in zip(names, scores, strict=True)]
            spans = [(first[0], second[1]) for first, second in zip(spans[::2], spans[1::2], strict=True)]
        is_prompt = self._name == "commas" or bool(self._marks)
        found = [
            Piece(*span, normalise(name) if self._is_named(name) else label_of(name, is_prompt))
            for span, name in zip(spans, names, strict=True)
        ]
        if self._name == "spaces" and len(found) > 1 and "_" not in text and not any(is_score):
            found.append(Piece(0, len(text), Unclear(text.strip())))  # `red fox` may be one label after all.
        return found

    def _spans(self, text: str, is_item: bool = False) -> list[Span]:
        """Return the places of a line's pieces, without the spaces around them."""
        cut = self._cut(text, is_item)
        spans = []
        index = 0
        while index < len(cut):
            start, end = cut[index]
            if self._beginnings and normalise(text[start:end]) in self._beginnings:
                reach = range(min(index + self._most_parts, len(cut)) - 1, index, -1)
                index = next((last for last in reach if self._is_named(text[start : cut[last][1]])), index)
                end = cut[index][1]
            if piece := text[start:end].strip():
                start = text.index(piece, start)
                spans.append((start, start + len(piece)))
            index += 1
        return spans

    def _cut(self, text: str, is_item: bool = False) -> list[Span]:
        spans: list[Span] = []
        for start, end in [(0, len(text))] if is_item else _between(_BETWEEN[self._name], text, 0, len(text)):
            # Faces such as `:|` and `;d` stay whole.
            is_divisible = self._marks and sum(map(str.isalnum, text[start:end])) > 1
            spans += _between(self._marks, text, start, end) if self._marks and is_divisible else [(start, end)]
        return spans

    def _is_named(self, text: str) -> bool:
        return bool(self._named) and normalise(text) in self._named


def items_or_text(written: Written) -> Written:
    """Return the items of a list as Python prints it, and any other text or list as it is."""
    try:
        return nested.written_in(written) if isinstance(written, str) else written
    except nested.BrokenList:
        return written


def _between(separator: re.Pattern[str], text: str, start: int, end: int) -> Iterator[Span]:
    for found in separator.finditer(text, start, end):
        yield start, found.start()
        start = found.end()
    yield start, end


def _has_full_stop(piece: str) -> bool:
    """Whether a list's last piece ends in a full stop that is not its own, as those of `c.c.` and `...` are."""
    return len(piece) > 1 and piece.endswith((".", "。")) and "." not in piece[-3:-1]
