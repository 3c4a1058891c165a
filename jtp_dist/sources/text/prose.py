"""Tell a sentence by its shape, in any language. A sentence that is missed becomes a long label, for the net."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
LONG = 4  # Words from which a piece may be the end of a sentence.

_UNSPACED = re.compile(f"[{UNSPACED}]")
STOP = re.compile(r"""[.!?…。！？।؟۔](?:(?<![.!?…])|["'”»«)]?(?=\s|$))""")
_LETTERS_IN_A_WORD = 3  # In a script without spaces.
_CLAUSE = 3  # Words.
_WITHOUT_A_SIGN = 6  # Words that make a sentence of a piece with neither a capital nor a full stop.


def words_in(text: str) -> int:
    words = sum(any(map(str.isalpha, word)) for word in text.split())
    return words if text.isascii() else words + len(_UNSPACED.findall(text)) // _LETTERS_IN_A_WORD


def repeats_a_word(text: str) -> bool:
    """A list does not, and many sentences do."""
    return len(set(text.split())) < len(text.split())


def may_begin_a_sentence(piece: str) -> bool:
    return (piece[:1].isalpha() and not piece[:1].islower()) or words_in(piece) >= _CLAUSE


def is_sentence(pieces: Sequence[str]) -> bool:
    """Whether the pieces of a text, between its separators, are clauses rather than labels."""
    text = ",".join(pieces).strip()
    if not text or "_" in text or (text.istitle() and text.isascii()):  # A title, such as `The Lion King.`
        return False
    if text[0].isalpha() and not text[0].islower() and STOP.search(text[-2:]):
        sizes = list(map(words_in, pieces))
        # Labels often follow one clause, as in "A photo of a fox, snow, tree."
        return sizes[-1] > 1 and 2 * sum(size for size in sizes if size >= _CLAUSE) > sum(sizes)
    if not all(words_in(piece) >= _CLAUSE for piece in pieces):
        return False
    return max(map(words_in, pieces)) >= _WITHOUT_A_SIGN or (text[0].isupper() and words_in(pieces[0]) >= LONG)


def stretches(line: str, is_prose: Callable[[str], bool]) -> Iterator[tuple[str, bool]]:
    """Divide a line into its sentences and the lists between them, each with whether it is prose."""
    if not STOP.search(line):
        if text := line.strip():
            yield text, is_prose(text)
        return
    ends = [0, *(stop.end() for stop in STOP.finditer(line)), len(line)]
    parts = filter(str.strip, (line[start:end] for start, end in pairwise(ends)))
    for are_sentences, run in groupby(parts, lambda part: is_prose(part.strip())):
        yield "".join(run).strip(), are_sentences
