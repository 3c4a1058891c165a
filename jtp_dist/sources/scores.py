"""What a score beside a label means, whether in a caption, a JSON value or a table's column."""

import functools
from typing import Any

MIN_SCORE = 0.5  # A name with a score counts as a label from this score on.
DOUBTFUL_SCORE = 0.35  # The usual threshold of taggers, whose users take a label from there on for a yes.
KEYS = ("probability", "confidence", "score", "prob", "conf")


class Scored(str):
    """A name that came with a score. Its class says what the score means."""


class Yes(Scored):
    pass


class Maybe(Scored):
    pass


class No(Scored):
    pass


def verdict(score: float) -> type[Scored]:
    return Yes if score >= MIN_SCORE else Maybe if score >= DOUBTFUL_SCORE else No


@functools.cache
def marked(name: str, kind: type[Scored]) -> Scored:
    """Return `name` as a `kind`. Images share the result, since a tagger may score thousands of names for each."""
    return kind(name)


def number(written: Any) -> float | None:
    """Return the number that `0.95`, `0,95` or `95%` stands for, or None for anything else."""
    text = str(written).strip().replace(",", ".")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
