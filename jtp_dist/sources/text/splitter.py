"""The one splitter of lists of labels. It follows a given style, and guesses nothing from other lists."""

import functools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from jtp_dist.sources import nested
from jtp_dist.sources.labels import NAMESPACES, distinct, normalise, without_entities
from jtp_dist.sources.listing import Parsed, Style
from jtp_dist.sources.nested import Written
from jtp_dist.sources.scores import Maybe, No, Yes
from jtp_dist.sources.text import prose
from jtp_dist.sources.text.pieces import ONLY_A_SCORE, Sentence, Unclear, label_of

# Each choice begins with a plain character, which lets `re` skip ahead.
COMMAS = re.compile(
    r",(?!(?<=[:= (]0,)\d+\b)|，|、|；|،|\t"  # Not a score's decimal comma.
    r"|\|(?<![|_]\|)\|\|(?![|_])|;;;"  # kohya's.
    r"|;(?:(?<=[\w.][\w)];)|(?<=[^\x00-\x7f];))(?= |$)"  # `;)` and `steins;gate` are labels.
    r"|B(?<!\wB)REAK\b|<(?:lora|lyco|hypernet):[^<>]*>"
)
_BETWEEN = {"commas": COMMAS.pattern, "spaces": r"\s", "lines": "\n"}
_HEADING = re.compile(r"\s*(?!rating:)([^\W\d_]+(?:[ _][^\W\d_]+)?):(?: +(?![\d.,%]+(?:[;\s]|$))|\s*$)", re.IGNORECASE)
_HEADINGS = frozenset(name + end for name in (*NAMESPACES, "tag", "label", "keyword") for end in ("", "s", "_tags"))
_NEGATIVE_PROMPT = "\nNegative prompt:"  # In a generator's parameters, what follows is not in the image.


class Splitter:
    """A label in `named` is never taken apart."""

    def __init__(self, style: Style, named: Iterable[str] = ()) -> None:
        style = style._replace(name="commas") if style.name == "auto" else style
        self._style = style
        self._is_spaced = style.name == "spaces"
        marks = [re.escape(mark) for mark in sorted(style.separators, key=len, reverse=True)]
        self._between_items = re.compile(f"({'|'.join(marks)})")
        self._between = re.compile(f"({'|'.join([*marks, _BETWEEN[style.name]])})")
        self._named = frozenset(map(normalise, named))
        spellings = chain(self._named, () if self._is_spaced else (label.replace("_", " ") for label in self._named))
        # The named labels that hold a separator, as their parts.
        divided = [parts for parts in map(self._between.split, spellings) if len(parts) > 1]
        self._beginnings = {normalise(parts[0]) for parts in divided}
        self._lengths = sorted(set(map(len, divided)), reverse=True)
        self._is_cut_at_spaces = self._is_spaced and not marks and not divided  # str.split is faster than `re`.
        self._label = functools.cache(self._label_of)
        self._item = functools.lru_cache(maxsize=None, typed=True)(self._labels_of_item)

    def split(self, written: Written) -> Parsed:
        """Return the labels of a text or of a list's items. What is unclear in it is returned as unknown."""
        written = items_or_text(written)
        if not isinstance(written, str):
            return _sorted(list(chain.from_iterable(map(self._item, written))))
        found: list[str] = []
        for _, labels in self._stretches(without_entities(written)):
            found += labels
        parsed = _sorted(found)
        if self._is_spaced and not parsed.labels:  # The words of its sentences are all that such a caption has.
            words = (word for text in parsed.unknown if isinstance(text, Sentence) for word in text.split())
            bare = (word.strip('.,!?;:"') if word[:-1].strip('"').isalnum() else word for word in words)
            return parsed._replace(labels=distinct(bare))
        return parsed

    def _labels_of_item(self, item: str) -> tuple[str, ...]:
        labels = distinct(self._cut(item, self._between_items) if self._style.separators else [item])
        return tuple(map(type(item), labels))

    def separator_in(self, text: str) -> str:
        """Return what to put between labels that are added to `text`, so that they match it and are read back."""
        marks = self._style.separators
        gaps = [text[end:start] for (_, end), (start, _) in pairwise(self._places(text))]
        # `>` leads down a hierarchy, and a longer gap holds a keep-separator, a score or a sentence.
        gaps = [gap for gap in gaps if gap.strip() != ">" and (len(gap.strip()) < 2 or gap.strip() in marks)]
        if in_a_line := [gap for gap in gaps if gap and "\n" not in gap and "\r" not in gap]:
            return statistics.mode(in_a_line)
        if self._style.name == "lines":
            return marks[0] if marks else "\n"
        return " " if self._is_spaced else "\n" if gaps and "," not in text else ", "

    def end_of_list(self, text: str) -> tuple[int, bool] | None:
        """Return where to add labels, and whether they need a line of their own, as after what may be a sentence."""
        places = self._places(text)
        if not places:
            return None
        start, end = places[-1]
        has_stop = prose.STOP.search(text[end - 1 : end + 2]) and "_" not in text[start:end]
        sizes = [prose.words_in(text[slice(*place)]) for place in places]
        if sizes[-1] >= prose.LONG or (has_stop and max(sizes) > 1):
            return start + len(text[start:].splitlines()[0].rstrip()), True
        return end, False

    def _places(self, text: str) -> list[tuple[int, int]]:
        """Return the start and the end of each label."""
        places = []
        at = 0
        for pieces, labels in self._stretches(text):
            for piece, label in zip(map(str.strip, pieces), labels, strict=False):
                at = text.index(piece, at) + len(piece)
                if label and type(label) is str:
                    places.append((at - len(piece), at))
        return places

    def _stretches(self, text: str) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
        """Yield each sentence and list of a text, as its pieces and their labels."""
        lines = list(filter(str.strip, text.partition(_NEGATIVE_PROMPT)[0].replace("\r", "\n").split("\n")))
        all_have_headings = len(lines) > 1 and all(map(_HEADING.match, lines))
        for line in lines:
            heading = _HEADING.match(line)
            is_heading = heading and (all_have_headings or normalise(heading[1]) in _HEADINGS)
            if heading and is_heading and normalise(line.partition(",")[0]) not in self._named:
                line = line[heading.end() :]
            for stretch, is_prose in prose.stretches(line, self._is_prose):
                yield ([stretch], [Sentence(stretch)]) if is_prose else self._list(stretch)

    def _is_prose(self, text: str) -> bool:
        if "_" in text or self._style == Style("lines"):
            return False
        if self._is_spaced and not (text[0].isupper() or ", " in text or prose.repeats_a_word(text)):
            return False
        first = text.partition(",")[0] if self._is_spaced else self._between.split(text, 1)[0]
        if not prose.may_begin_a_sentence(first):  # Most lists end here, without being cut twice.
            return False
        pieces = text.split(",") if self._is_spaced else self._cut(text, self._between)
        return prose.is_sentence(pieces) and normalise(pieces[0]) not in self._named

    def _list(self, text: str) -> tuple[list[str], list[str]]:
        if self._is_spaced and ", " in text and not self._style.separators:
            return [text], [Unclear(text)]
        pieces = text.split() if self._is_cut_at_spaces else self._cut(text, self._between)
        last = pieces[-1].strip() if pieces and not self._is_spaced else ""
        # The full stops of `c.c.` and `...` are their own.
        if last[1:].endswith((".", "。")) and "." not in last[-3:-1] and normalise(last) not in self._named:
            pieces[-1] = last[:-1]
        for scores, names in () if len(pieces) % 2 else ((pieces[1::2], pieces[::2]), (pieces[::2], pieces[1::2])):
            if all(map(ONLY_A_SCORE.fullmatch, scores)):
                return names, [
                    self._label(f"{name.rstrip(':=')}: {score.strip()}")
                    for name, score in zip(names, scores, strict=True)
                ]
        labels = list(map(self._label, pieces))
        if self._is_spaced and len(pieces) > 1 and "_" not in text:
            labels.append(Unclear(text))  # `red fox` may be one label after all.
        return pieces, labels

    def _cut(self, text: str, between: re.Pattern[str]) -> list[str]:
        parts = between.split(text)  # The pieces, with the separators between them.
        for start in range(0, len(parts), 2) if self._beginnings else ():
            for length in self._lengths if normalise(parts[start]) in self._beginnings else ():
                own = parts[start : start + length]
                if normalise("".join(own)) in self._named:
                    parts[start : start + length] = ["".join(own), *[""] * (len(own) - 1)]
                    break
        return list(filter(str.strip, parts[::2]))

    def _label_of(self, piece: str) -> str:
        is_prompt = self._style.name == "commas" or bool(self._style.separators)
        return normalise(piece) if normalise(piece) in self._named else label_of(piece.strip(), is_prompt)


def _sorted(found: Sequence[str]) -> Parsed:
    """Sort what the pieces gave by its class."""
    if set(map(type, found)) <= {str}:
        return Parsed(tuple(filter(None, dict.fromkeys(found))))

    def of(*kinds: type) -> tuple[str, ...]:
        return distinct(each for each in found if type(each) in kinds)

    unclear = dict.fromkeys(each for each in found if isinstance(each, Unclear))
    return Parsed(of(str, Yes), (*of(Maybe), *unclear), tuple(sorted(of(Yes, No))))


def items_or_text(written: Written) -> Written:
    """Return the items of a list as Python prints it, and any other text or list as it is."""
    try:
        return nested.written_in(written) if isinstance(written, str) else written
    except nested.BrokenList:
        return written
