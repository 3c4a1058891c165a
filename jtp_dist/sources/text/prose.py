"""Tell the sentences in a caption from its lists of labels."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# Words that nearly every English sentence has, and few labels.
FUNCTION_WORDS = frozenset({"a", "an", "are", "has", "he", "is", "it", "its", "she", "the", "there", "they", "this"})

_SENTENCE_END = re.compile(rf"[.!?](?= )|,(?= *(?:{'|'.join(word.title() for word in sorted(FUNCTION_WORDS))}) )")
_WORDS_IN_A_NAME = 2
_WORDS_IN_A_CLAUSE = 3
_WORDS_WITHOUT_A_FULL_STOP = 6


class Stretch(NamedTuple):
    start: int
    end: int
    is_prose: bool


def stretches(line: str, is_label: Callable[[str], bool]) -> Iterator[Stretch]:
    """Divide a line into sentences, and the runs of labels between them. What begins with a label is no sentence."""
    run = 0
    start = 0
    for end in (*(found.end() for found in _SENTENCE_END.finditer(line)), len(line)):
        text = line[start:end].strip(" ,")
        if _is_sentence(text) and not is_label(text) and not is_label(text.partition(",")[0]):
            if line[run:start].strip():
                yield Stretch(run, start, False)
            yield Stretch(start, end, True)
            run = end
        start = end
    if line[run:].strip():
        yield Stretch(run, len(line), False)


def things_named(words: Sequence[str]) -> Iterator[str]:
    """Yield what follows an article among lower-case words. "a flying fox" names no fox, and "a fox runs" does."""
    for start, word in enumerate(words[:-1], 1):
        if word in ("a", "an", "the"):
            yield from ("_".join(words[start : start + count + 1]) for count in range(_WORDS_IN_A_NAME))


def _is_sentence(text: str) -> bool:
    words = text.split()
    if len(words) < _WORDS_IN_A_CLAUSE or "_" in text or "|" in text:
        return False
    if 3 * sum(word[0].isupper() for word in words[1:]) > len(words):  # A title, such as `The Lion King`.
        return False
    has_capital = text[0].isupper()
    has_stop = text[-1] in ".!?"
    parts = [part.lower().split() for part in text.split(",")]
    clauses = [len(part) >= _WORDS_IN_A_CLAUSE and not FUNCTION_WORDS.isdisjoint(part) for part in parts]
    if has_capital and has_stop:
        if len(parts) == 1:
            return clauses[0] or len(words) > _WORDS_IN_A_CLAUSE
        # Labels often follow one clause, as in "A photo of a fox, snow, tree."
        return 2 * sum(clauses) > len(parts) or parts[-1][:1] in (["and"], ["or"]) or clauses == [False, True]
    is_long = len(words) >= _WORDS_WITHOUT_A_FULL_STOP
    return all(clauses) and (has_stop or (is_long and (has_capital or words[0] in ("a", "an", "this", "there"))))
