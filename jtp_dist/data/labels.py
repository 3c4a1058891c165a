"""Normalise the spelling of labels, and split the lists in which people write them."""

import difflib
import functools
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from jtp_dist.storage.decoding import fold

Style = Literal["auto", "commas", "spaces", "lines"]

# Hydrus's and the boorus' prefixes. `rating:` stays, since "safe" or "e" alone would mean something else.
NAMESPACES = (
    "artist",
    "character",
    "contributor",
    "copyright",
    "creator",
    "general",
    "lore",
    "medium",
    "meta",
    "person",
    "series",
    "species",
    "studio",
)

_NAMESPACE = re.compile(rf"^(?:(?:{'|'.join(NAMESPACES)}):_*(?=[^_]))+")
_INVISIBLE = re.compile("[\0\ufeff\u200b\u200e\u200f]")
_ESCAPE = re.compile(r"\\+(?=[()\[\]])")
# A semicolon counts only between words and before a space: `;)` and `steins;gate` are labels.
_COMMA = re.compile(r"[,，、\t\n]|(?<=\w\w); ")
_INNER_UNDERSCORE = re.compile(r"\S_\S")
_MOST_WORDS_IN_A_LABEL = 5


@functools.cache
def normalise(label: str) -> str:
    """Return the spelling by which labels are compared.

    The spelling has lower case, composed accents, underscores for spaces, no escapes and no known namespace.
    """
    label = _ESCAPE.sub("", _INVISIBLE.sub("", label))
    return sys.intern(_NAMESPACE.sub("", "_".join(fold(label).split())))


def folder_label(tag: str) -> str:
    """Return the label of a tag's own folder, for tags such as `Fox` and `fox` that normalise to the same label.

    The result holds a space, so it differs from every normalised label.
    """
    return f"folder {tag}"


def distinct(written: Iterable[str]) -> tuple[str, ...]:
    """Normalise labels, and drop repeats and blanks. The order is kept."""
    labels = dict.fromkeys(map(normalise, written))
    labels.pop("", None)
    return tuple(labels)


def split(text: str, style: str) -> tuple[str, ...]:
    """Split a list in the style "commas", "spaces" or "lines" into distinct normalised labels."""
    if style == "spaces":
        return distinct(text.split())
    if style == "lines":
        return distinct(text.split("\n"))
    is_plain = text.isascii() and ";" not in text and "\t" not in text  # str.split is faster than the pattern.
    return distinct(text.replace("\n", ",").split(",") if is_plain else _COMMA.split(text))


def detect_style(texts: Mapping[str, str], tag_names: Collection[str]) -> tuple[str, list[str]]:
    """Return the style that most of a source's lists show, and warnings if the choice is doubtful.

    `texts` maps a place that a warning can name, such as a file or a line, to the list that is written there.
    """
    votes = {where: style for where, text in texts.items() if (style := _evident_style(text.strip()))}
    if votes:
        style = Counter(votes.values()).most_common(1)[0][0]
        odd = [
            where
            for where, vote in votes.items()
            if vote != style and split(texts[where], vote) != split(texts[where], style)
        ]
        if not odd:
            return style, []
        return style, [
            f'labels are read in the style "{style}", but {len(odd):,} of {len(texts):,} lists look different, '
            f'such as {odd[0]} ("{votes[odd[0]]}"). Set "style" on the source, or keep one style per source.'
        ]

    # No list shows a style. Only the manifest's tags can tell one label, "arctic fox", from two, "fox solo".
    phrases = {text.strip(): where for where, text in texts.items() if len(text.split()) > 1}
    tags = set(map(normalise, tag_names))
    if not phrases or not tags.isdisjoint(map(normalise, phrases)):
        return "commas", []
    phrase, where = next(iter(phrases.items()))
    return "spaces", [
        f'"{phrase}" in {where} is read as several labels. Set "style" on the source: '
        '"spaces" if that is right, or "commas" if it is one label.'
    ]


def _evident_style(text: str) -> str | None:
    """Return the style that one list's separators show, or None if the list could be in any style."""
    if "\n" not in text:
        return _style_of_line(text)
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    # The lines vote, so that one title with a comma does not hide a list of one label per line.
    styles = Counter(_style_of_line(line) if " " in line or "," in line else None for line in lines[:8])
    return next((style for style in ("commas", "spaces") if 2 * styles[style] >= styles.total()), "lines")


def _style_of_line(line: str) -> str | None:
    if ", " in line:
        return "commas"
    if " " in line and _INNER_UNDERSCORE.search(line):
        return "spaces"
    if _COMMA.search(line.replace(",_", "")):
        return "commas"
    return "spaces" if len(line.split()) > _MOST_WORDS_IN_A_LABEL else None


def nearest(label: str, known: Iterable[str]) -> list[str]:
    """Suggest up to three labels from `known` of which `label` may be a misspelling, the likeliest first."""
    label = normalise(label)
    # A typo rarely changes both ends, and comparing with every label of a booru would take seconds for each tag.
    likely = {other for other in known if other[:1] == label[:1] or other[-2:] == label[-2:] or label in other}
    likely.discard(label)
    close = difflib.get_close_matches(label, likely, n=3, cutoff=0.65)
    longer = sorted((other for other in likely if f"_{label}_" in f"_{other}_"), key=lambda other: (len(other), other))
    return list(dict.fromkeys(close + longer))[:3]
