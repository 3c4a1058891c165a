"""Split the lists in which people and their tools write labels.

All lists of a source are split alike. What they do not show clearly stays whole, for `hidden.py` to catch.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from jtp_dist.sources import nested
from jtp_dist.sources.labels import NAMESPACES, distinct, normalise, without_entities
from jtp_dist.sources.listing import Parsed
from jtp_dist.sources.nested import Written
from jtp_dist.sources.text import emphasis, prose, styles

_SAMPLE = 1000  # Lists from which a source's style is told.
_MOST_LAYERS = 20  # Of emphasis around one label.

_PROMPT_WORDS = r"\bBREAK\b|<(?:lora|lyco|hypernet):[^<>]*>"
_SEPARATORS = {"commas": f"{styles.COMMAS}|{_PROMPT_WORDS}", "spaces": r"\s+", "lines": r"\n"}
_ANY_HEADING = re.compile(r"(?!rating:)[^\W\d_]+(?: [^\W\d_]+)?:(?: +|$)", re.IGNORECASE)
_HEADING = re.compile(rf"(?:{'|'.join(NAMESPACES)}|tag|label|keyword)s?(?:[ _]tags)?:(?: +|$)", re.IGNORECASE)
_NEGATIVE_PROMPT = "\nNegative prompt:"  # In a generator's parameters, what follows is not in the image.
_FULL_STOP = re.compile(r"(?<=[\w)\]])(?<!\.\w)\.$")  # Not that of `c.c.`.
_AROUND_A_WORD = re.compile(r'^"(?=\w)|(?<=[\w)])[.,!?;:"]+$')  # `:3` and `...` are labels.
# What may begin emphasis or a printed list, be another separator, or end a heading or a sentence. Few pieces have any,
# and a list without them needs nothing but `str.split` and `normalise`.
_NOT_PLAIN = re.compile(
    r"^ *(?:[(\[{]|array\()|[^\S ]|[,，、；\U000f0000-\U000fffff]|&#?\w+;|\|\|\||;;;|::|(?:[.!?]|.;|[^\W\d_]:)(?: |$)"
    rf"|{_PROMPT_WORDS}"
)
# Punctuation within a named label is swapped for private characters until the list is split.
_HIDE = {ord(mark): 0xF0000 + ord(mark) for mark in ",，、;；|>.:!?/\\#"}
_SHOW = {hidden: mark for mark, hidden in _HIDE.items()}


class _Memo(dict[str, Any]):
    """A function's results by argument. `map(memo.__getitem__, …)` runs no Python for a known argument."""

    def __init__(self, function: Callable[[str], Any]) -> None:
        self._function = function

    def __missing__(self, key: str) -> Any:
        self[key] = self._function(key)
        return self[key]


class ListParser:
    """Splits the lists of one source into normalised labels. A label in `named` is never taken apart."""

    def __init__(self, style: str = "auto", separator: Sequence[str] = (), named: Iterable[str] = ()) -> None:
        self._is_detected = style == "auto" and not separator
        self._style = style if style != "auto" else "lines" if separator else "commas"
        self._given = tuple(separator)
        self._marks = ""  # Those of styles.JOINTS that separate labels in this source.
        self._ends_with_stop = False
        self._named = frozenset(map(normalise, named))
        self._whole = _pattern_of_whole_labels(self._named, self._given)
        self._before_commas = {label.partition(",")[0] for label in self._named if "," in label}
        self._plain = _Memo(self._plain_label)
        self._odd: dict[str, str] = {}  # The style of each text that looks different from the source's.
        self._notes: list[str] = []
        self._texts: Mapping[Any, Written] = {}

    @classmethod
    def detect(
        cls,
        texts: Mapping[Any, Written],
        style: str = "auto",
        separator: Sequence[str] = (),
        named: Iterable[str] = (),
        usual: str | None = None,
    ) -> "ListParser":
        """Return the parser for a source. `texts` maps a place that a warning can name to the list that is there.

        `usual` is the style of the tool that wrote the lists. It holds unless most of them show another.
        """
        parser = cls(style, separator, named)
        parser._texts = texts
        step = len(texts) // _SAMPLE + 1
        sample = [parser._lines_of(written) for written in islice(texts.values(), 0, None, step)]
        is_text = [isinstance(written, str) for written in islice(texts.values(), 0, None, step)]
        last = [lines[-1] for lines, text in zip(sample, is_text, strict=True) if lines and text]
        stops = [re.split("[ ,]", line)[-1] for line in last if _FULL_STOP.search(line)]
        parser._ends_with_stop = len(set(stops)) > 1 and len(stops) >= styles.HABIT * len(last)
        if parser._is_detected:
            parser._marks = "".join(mark for mark in styles.JOINTS if styles.separates(mark, sample, is_text))
            parser._style = parser._commonest_style(texts, step, usual)
        return parser

    @property
    def warnings(self) -> list[str]:
        """What was doubtful about the style, and about the lists that have been parsed."""
        if not self._odd:
            return self._notes
        odd = [(where, self._odd[text]) for where, text in self._texts.items() if text in self._odd]
        return self._notes + [
            f'labels are read in the style "{self._style}", but {len(odd):,} of {len(self._texts):,} lists look '
            f'different, such as {where} ("{style}"). Their images are no negatives for the labels that they may '
            'hold. Set "style" or "separator" on the source, or keep one style per source.'
            for where, style in odd[:1]
        ]

    @property
    def separators(self) -> tuple[str, ...]:
        """The `separator` setting that comes nearest to how this parser splits."""
        return (*self._given, *{"commas": ",", "spaces": " ", "lines": ""}[self._style], *self._marks)

    def parse(self, written: Written) -> Parsed:
        """Return the labels of a text, or of a list's items."""
        if not isinstance(written, str):
            if self._marks or self._given:
                return Parsed(distinct(chain.from_iterable(map(self._split_item, written))))
            return Parsed(distinct(written))
        if not self._given:
            pieces = written.split({"commas": ",", "spaces": " ", "lines": "\n"}[self._style])
            labels = dict.fromkeys(map(self._plain.__getitem__, pieces))
            if None not in labels:
                labels.pop("", None)
                return Parsed(tuple(labels))
        return self._parse_text(written)

    def separator_in(self, text: str) -> str:
        """Return what to put between labels that are added to `text`, so that they match it and are read back."""
        if self._given:
            shown = re.search(rf" *(?:{_any_of(self._given)}) *", text)
            return shown[0] if shown else self._given[0]
        if self._style != "commas":
            return " " if self._style == "spaces" else "\n"
        lines = self._lines_of(text)
        for pattern in (
            r"[,，、；\t] ?|(?<=\w\w); ",
            *(rf" ?{re.escape(mark)} ?" for mark in self._marks if mark != ">"),
        ):
            if shown := re.search(pattern, "\n".join(line.rstrip(",") for line in lines)):
                return shown[0]
        return "\n" if len(lines) > 1 else self._marks.strip(">")[:1] or ", "

    def end_of_list(self, text: str) -> int:
        """Return the index at which to add labels to `text`: before a closing full stop, and before any prose."""
        text = text.partition(_NEGATIVE_PROMPT)[0]
        end = len(text.rstrip())
        for line in re.finditer(r"[^\r\n]+", self._hide_named(text)):
            found = list(self._stretches(line[0]))
            for stretch in found:
                if not stretch.is_prose:
                    run = line[0][: stretch.end].rstrip()
                    end = line.start() + len(self._without_stop(run.rstrip(","), stretch != found[-1]))
        return end

    def _commonest_style(self, texts: Mapping[Any, Written], step: int, usual: str | None) -> str:
        for each in dict.fromkeys((step, 1)):
            sample = (text for text in islice(texts.values(), 0, None, each) if isinstance(text, str))
            lists = (self._lines_of(text) for text in sample if not text.isalnum())
            votes = Counter(styles.evident_style(lines, self._marks) for lines in lists)
            if usual and not (usual == "lines" and votes["spaces"] > votes["lines"]):
                return "commas" if 2 * votes["commas"] > votes.total() else usual
            del votes[None]
            if votes:
                return str(votes.most_common(1)[0][0])

        # No list shows a style. Only the manifest can tell one label, "arctic fox", from two, "fox solo".
        phrases = {text: where for where, text in texts.items() if isinstance(text, str) and len(text.split()) > 1}
        as_one = (label for text in phrases for label in self._labels(self._lines_of(text), "commas"))
        as_one = (part.strip("_") for label in as_one for part in (label, *re.split("[|;>/]", label)))
        if not phrases or not self._named.isdisjoint(as_one):
            return "commas"
        phrase, where = next(iter(phrases.items()))
        self._notes.append(
            f'"{phrase.strip()[:200]}" in {where} is read as several labels. Set "style" on the source: '
            '"spaces" if that is right, or "commas" if it is one label.'
        )
        return "spaces"

    def _plain_label(self, piece: str) -> str | None:
        words = piece.lower().split()
        if len(words) > styles.MOST_WORDS_IN_A_LABEL or _NOT_PLAIN.search(piece) or styles.is_spaced(piece):
            return None
        if any(mark in piece for mark in self._marks):
            return None
        if not prose.FUNCTION_WORDS.isdisjoint(words) or normalise(piece) in self._before_commas:
            return None
        return normalise(piece)

    def _parse_text(self, text: str) -> Parsed:
        if not isinstance(items := _items_or_text(text), str):
            return self.parse(items)
        sentences: list[str] = []
        lines = self._lines_of(text, sentences)
        if not lines and self._style == "spaces":  # The words of a sentence are all that such a caption has.
            words = [_AROUND_A_WORD.sub("", word) for line in sentences for word in line.split()]
            return Parsed(self._labels(words, "spaces"))
        labels = self._labels(lines, self._style)
        unknown: list[str] = []
        for piece in (piece.translate(_SHOW) for sentence in sentences for piece in sentence.split(",")):
            words = [_AROUND_A_WORD.sub("", word) for word in piece.lower().split()]
            unknown += map(normalise, prose.things_named(words))
            if len(words) <= styles.MOST_WORDS_IN_A_LABEL:
                unknown.append(normalise(" ".join(words)))
        if self._is_detected:
            # In a list of one label to a line, too, a line may show a style of its own.
            own = [[line] for line in lines if len(lines) > 1 and styles.has_own_style(line)]
            if self._style == "commas":  # So may a piece between commas, unless it is like `hatsune_miku (cosplay)`.
                pieces = (piece for line in lines for piece in re.split(_SEPARATORS["commas"], line))
                own += [[piece] for piece in pieces if styles.is_spaced(piece.partition("(")[0].rstrip("\\"))]
            for part in (lines, *own):
                style = styles.evident_style(part, self._marks) or self._style
                if style == self._style or (style, self._style) == ("lines", "commas"):
                    continue
                if others := set(self._labels(part, style)).difference(labels):
                    self._odd[text] = style
                    unknown += sorted(others)
        return Parsed(labels, tuple(label for label in _distinct(unknown) if label not in labels))

    def _lines_of(self, written: Written, sentences: list[str] | None = None) -> list[str]:
        """Return a list's lines without headings, prose or closing full stops. The prose is added to `sentences`."""
        if not isinstance(written := _items_or_text(written), str):
            return [self._hide_named(item) for item in written]
        written = self._hide_named(without_entities(written.partition(_NEGATIVE_PROMPT)[0]))
        lines = [line for line in map(str.strip, written.split("\n")) if line]
        heading = _ANY_HEADING if len(lines) > 1 and all(map(_ANY_HEADING.match, lines)) else _HEADING
        runs = []
        for line in lines:
            line = line[found.end() :] if (found := heading.match(line)) else line
            stretches = list(self._stretches(line))
            for stretch in stretches:
                text = line[stretch.start : stretch.end].strip()
                if not stretch.is_prose:
                    runs.append(self._without_stop(text, before_prose=stretch != stretches[-1]))
                elif sentences is not None:
                    sentences.append(text)
        return runs

    def _stretches(self, line: str) -> Iterator[prose.Stretch]:
        if self._style == "lines" and not self._given:
            return iter([prose.Stretch(0, len(line), False)] if line.strip() else [])
        return prose.stretches(line, self._is_named)

    def _without_stop(self, text: str, before_prose: bool) -> str:
        has_habit = self._ends_with_stop and self._style != "spaces"
        return _FULL_STOP.sub("", text) if before_prose or has_habit else text

    def _labels(self, lines: list[str], style: str) -> tuple[str, ...]:
        separator = "|".join(filter(None, [_any_of(self._given), _SEPARATORS[style]]))
        labels = []
        is_prompt = style == "commas" or bool(self._given)
        for line in lines:
            pieces = re.split(separator, line)
            if self._marks:
                pieces = [part for piece in pieces for part in self._split_at_marks(piece)]
            pieces = list(map(str.strip, pieces))
            for piece in emphasis.ungrouped(pieces) if is_prompt else pieces:
                labels.append(self._plain[piece] or self._label(piece.translate(_SHOW), is_prompt))
        return _distinct(labels)

    def _split_item(self, item: str) -> list[str]:
        hidden = self._hide_named(item)
        pieces = re.split(_any_of(self._given), hidden) if self._given else self._split_at_marks(hidden)
        return [piece.translate(_SHOW) for piece in pieces]

    def _split_at_marks(self, piece: str) -> list[str]:
        if self._marks and sum(map(str.isalnum, piece)) > 1:  # Faces such as `:|` and `;d` stay whole.
            return re.split(f"[{self._marks}]", piece)
        return [piece]

    def _label(self, piece: str, is_prompt: bool) -> str:
        """Return a piece's label without the emphasis around it, and without a full stop after a named label."""
        for _ in range(_MOST_LAYERS):
            if normalise(piece) in self._named:
                break
            if piece.endswith(".") and self._is_named(piece[:-1]):
                piece = piece[:-1]
            elif (inner := emphasis.without_one_layer(piece, is_prompt)) != piece:
                piece = inner
                is_prompt = True
            else:
                break
        return normalise(piece)

    def _is_named(self, text: str) -> bool:
        return normalise(text.translate(_SHOW)) in self._named

    def _hide_named(self, text: str) -> str:
        if not self._whole or (self._style == "spaces" and not (self._given or self._marks or "," in text)):
            return text
        return self._whole.sub(lambda found: found[0].translate(_HIDE), text)


def _pattern_of_whole_labels(named: Collection[str], given: Sequence[str]) -> re.Pattern[str] | None:
    """Return a pattern for the named labels that hold a separator, where they stand as an item of a list."""
    holds_separator = re.compile("|".join(filter(None, [r"[,，、;；|>]|[.:!?](?:_|$)", _any_of(given)])))
    spellings = [
        re.sub(r"\\([()\[\]])", r"\\\\*\\\1", re.escape(label)).replace("_", "[ _]")
        for label in sorted(named, key=lambda label: (-len(label), label))
        if holds_separator.search(label) and not _HIDE.keys().isdisjoint(map(ord, label))
    ]
    if not spellings:
        return None
    # "say hello, world peace" does not hold `hello,_world`. Between spaces, only the spelling with underscores counts.
    labels = f"(?:{'|'.join(spellings)})"
    between_spaces = rf"(?<!\S){labels.replace('[ _]', '_')}(?!\S)"
    return re.compile(rf"(?<!\w)(?<!\w ){labels}(?! ?\w)|{between_spaces}", re.IGNORECASE)


def _any_of(separators: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(separators, key=len, reverse=True)))


def _items_or_text(written: Written) -> Written:
    try:
        return nested.written_in(written) if isinstance(written, str) else written
    except nested.BrokenList:
        return written


def _distinct(labels: Iterable[str]) -> tuple[str, ...]:
    found = dict.fromkeys(labels)
    found.pop("", None)
    return tuple(found)
