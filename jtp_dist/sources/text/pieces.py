"""Read one piece of a list: its label, without a prompt's emphasis or a tagger's score."""

import re

from jtp_dist.sources import scores
from jtp_dist.sources.labels import normalise

_SCORE = r"[(\[]?(0?[.,]\d+|1\.0+|\d(?:\.\d+)?[eE]-\d+|\d{1,3}(?:\.\d+)? ?%)[)\]]?"
ONLY_A_SCORE = re.compile(rf"\s*{_SCORE}\s*")
# `fox: 0.95`, `fox (95%)`, `fox=1` and `(0.95) fox`, but neither `16:1` nor `100% cotton`.
_BESIDE_A_NAME = re.compile(rf"(?:[ :=]|(?=[(\[])){_SCORE}$|(?<=\D)[:=] ?([01]|1\.\d+)$|^[(\[]?([01]\.\d\d+)[)\]]?:? ")
_WEIGHT = re.compile(r"^(-?\d?\.?\d+)::|: ?(-?\d*\.\d+|(?<!\d:)-?\d)$")  # Not the 9 of `16:9`.
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\x00-\x7f]")  # Faces such as `(^_^)` have none.
_OPENING = "([{"
_CLOSING = ")]}"


class Unclear(str):
    """Text that gives no label, and may still name a tag. It stands among an image's unknown labels, for the net."""

    cure = 'If that is a list, write it as the others are, or set "style" on the source.'


class Sentence(Unclear):
    cure = "If the image shows the tag, add the tag to its list of labels, or answer in the review."


class LowScore(Unclear):
    cure = f"A label counts from a score of {scores.MIN_SCORE} on. To count this one, remove its number."


class OtherReading(Unclear):
    cure = 'That is the caption in another code page. Set "encoding" on the source, or save the text as UTF-8.'


def label_of(piece: str, is_prompt: bool) -> str:
    """Return a piece's label, as a `No` if its score says so, or else the piece as `Unclear`.

    Outside prompts, one bare pair of brackets is part of the label, as in a booru's `[oshi_no_ko]`.
    """
    name = _without_brackets(piece.removesuffix("::").rstrip())
    weight = _WEIGHT.search(name)
    if weight and (name != piece or weight[1]) and (weighted := _rest(name, weight)):
        return normalise(weighted) if _number(weight) >= scores.DOUBTFUL_SCORE else LowScore(piece)
    if not (_WORD.search(name) and (is_prompt or piece[:2] + piece[-2:] in ("(())", "[[]]", "{{}}"))):
        name = piece
    if (score := _BESIDE_A_NAME.search(name)) and _WORD.search(scored := _rest(name, score)):
        name = scored.strip("_:=")
        if (kind := scores.verdict(_number(score))) is not scores.Yes:
            return scores.No(normalise(name)) if kind is scores.No else LowScore(piece)
    # Spaces beside underscores lie between labels, except before a qualifier, as in `hatsune_miku (cosplay)`.
    return Unclear(piece) if is_spaced(name.partition("(")[0].rstrip("\\")) else normalise(name)


def is_spaced(text: str) -> bool:
    """Whether a text has underscores within labels, and so spaces between them."""
    return "_" in text and len(words := text.split()) > 1 and any("_" in word[1:-1] for word in words)


def _without_brackets(piece: str) -> str:
    """Remove the brackets around a piece. Emphasis may span several pieces, so they need not come in pairs."""
    inner = piece.lstrip(_OPENING + " ")
    core = inner.rstrip(_CLOSING + " ")
    depth = 0
    for letter in core:
        depth += (letter in _OPENING) - (letter in _CLOSING)
        if depth < 0:  # The first bracket closes early, as in `(o)_(o)`.
            return piece
    return piece if core.endswith((":", ";")) else inner[: len(core) + depth]  # `smile :)` has no bracket.


def _rest(text: str, number: re.Match[str]) -> str:
    return (text[: number.start()] + text[number.end() :]).strip()


def _number(found: re.Match[str]) -> float:
    return scores.number(next(filter(None, found.groups()))) or 0
