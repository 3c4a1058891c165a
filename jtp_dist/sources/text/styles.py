"""Guess a source's style from its lists. `init` writes the guess into the manifest, and otherwise `plan` keeps it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Style
from jtp_dist.sources.nested import Written
from jtp_dist.sources.text import prose
from jtp_dist.sources.text.pieces import is_spaced
from jtp_dist.sources.text.splitter import COMMAS, Splitter, items_or_text

_SAMPLE = 1000  # Lists.
_HABIT = 0.2  # The share of the lists that must show a mark, or a sign of prose.
# Two words with a bar, a semicolon or the `>` of a hierarchy between them.
_JOINT = re.compile(r"\b\w*[^\W_]\)? ?([|;>]) ?[^\W_]\w*")


def guess(lists: Iterable[Written], usual: str | None = None, named: Collection[str] = ()) -> tuple[Style | None, str]:
    """Return the style, and a text that leaves it in doubt, if any. Lists of one word each give no style.

    `usual` is the style of the tool that wrote the lists. It holds unless most of them show another.
    """
    telling = [written for written in lists if not (isinstance(written, str) and written.replace("_", "").isalnum())]
    if not telling:
        return None, ""
    sample = [items_or_text(written) for written in telling[:: len(telling) // _SAMPLE + 1]]
    texts = [_lines_of(written) for written in sample if isinstance(written, str)]
    marks = _marks(texts, [written for written in sample if not isinstance(written, str)])
    if not texts:
        return Style("auto", marks), ""
    as_commas = str.maketrans(dict.fromkeys(marks, ","))
    votes = Counter(_style_of([line.translate(as_commas) for line in lines]) for lines in texts)
    if usual and not (usual == "lines" and votes["spaces"] > votes["lines"]):
        return Style("commas" if 2 * votes["commas"] > votes.total() else usual, marks), ""
    # Lines such as "fox solo" show no style. Where they are many, one with a comma must not decide.
    phrases = [lines[0] for lines in texts if len(lines) == 1 and " " in lines[0] and not _style_of(lines)]
    del votes[None]
    if votes and votes.total() >= _HABIT * len(phrases):
        return Style(str(votes.most_common(1)[0][0]), marks), ""
    if _are_whole(phrases, named):
        return Style("commas", marks), ""
    return Style("spaces", marks), phrases[0]


def shown_style(text: str) -> str | None:
    """Return the style that one text shows, or None if it could be in any."""
    return _style_of(_lines_of(text))


def _lines_of(text: str) -> list[str]:
    """Return a text's lines without their sentences. Without a full stop, a sentence looks like a list with spaces."""

    def is_prose(stretch: str) -> bool:
        return bool(prose.STOP.search(stretch[-2:])) and prose.is_sentence(COMMAS.split(stretch))

    found = (stretch for line in text.splitlines() for stretch in prose.stretches(line, is_prose))
    return [stretch for stretch, is_sentence in found if not is_sentence]


def _style_of(lines: Sequence[str]) -> str | None:
    if len(lines) < 2:
        return _style_of_line(lines[0]) if lines else None
    # With a line for each category, a line may hold one label or many. One word fits every style.
    styles = [None if _is_one_label(line) else _style_of_line(line) for line in lines]
    if "commas" in styles:
        return "commas"
    words = sum(len(line.split()) for line, style in zip(lines, styles, strict=True) if style)
    phrases = sum(" " in line for line, style in zip(lines, styles, strict=True) if not style)
    return "spaces" if words > phrases else "lines"


def _style_of_line(line: str) -> str | None:
    pieces = COMMAS.split(line.replace(",_", "_").replace(",000", "000"))  # A booru's labels may hold such commas.
    if ", " in line or not is_spaced(line):
        return "commas" if len(pieces) > 1 else None
    # In "my_style,fox,deep snow", the spaces and the underscores are in different pieces.
    return "commas" if 2 * sum(map(is_spaced, pieces)) < len(pieces) else "spaces"


def _is_one_label(line: str) -> bool:
    """Whether a line looks like one of Hydrus's, such as `title:one, two`."""
    namespace, _, rest = line.partition(":")
    return namespace.isidentifier() and bool(rest[:1].strip()) and line.count(",") < 3


def _marks(texts: Sequence[Sequence[str]], items: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return the marks that join various words in many lists. A real label such as `steins;gate` joins the same two."""
    lists = [[*_JOINT.finditer(COMMAS.sub(",", "\n".join(lines)))] for lines in (*texts, *items)]
    uses = Counter(mark for joints in lists for mark in {joint[1] for joint in joints})
    various = Counter({joint[0].lower(): joint[1] for joints in lists for joint in joints}.values())
    others = sum(bool(_style_of(lines)) for lines in texts) + len(items)
    return tuple(sorted(mark for mark in uses if various[mark] > 1 and uses[mark] >= _HABIT * others))


def _are_whole(phrases: Sequence[str], named: Collection[str]) -> bool:
    """Whether texts such as "arctic fox" are each one label or a sentence, where "fox solo" would be two labels."""
    splitter = Splitter(Style("commas", tuple("|;>/")), named)
    if not set(map(normalise, named)).isdisjoint(label for text in phrases for label in splitter.split(text).labels):
        return True
    signs = sum(prose.repeats_a_word(text) or (text[0].isupper() and not text.istitle()) for text in phrases)
    return signs >= _HABIT * len(phrases)
