"""Tell a sentence by its shape, in any language. A sentence that is missed becomes a long label, for the net."""

import re
from collections.abc import Callable, Iterator, Sequence

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
LONG = 4  # Words from which a piece may be the end of a sentence.

_UNSPACED = re.compile(f"[{UNSPACED}]")
STOP = re.compile(r"""[.!?…]["'”»«)]?(?=\s|$)|[。！？।؟۔]""")
_LETTERS_IN_A_WORD = 3  # In a script without spaces.
_CLAUSE = 3  # Words.
_WITHOUT_A_SIGN = 6  # Words that make a sentence of a piece with neither a capital nor a full stop.


def words_in(text: str) -> int:
    words = sum(any(map(str.isalpha, word)) for word in text.split())
    return words if text.isascii() else words + len(_UNSPACED.findall(text)) // _LETTERS_IN_A_WORD


def is_sentence(pieces: Sequence[str]) -> bool:
    """Whether the pieces of a text, between its separators, are clauses rather than labels."""
    text = ", ".join(pieces)
    if not text or "_" in text or (text.istitle() and text.isascii()):  # A title, such as `The Lion King.`
        return False
    sizes = list(map(words_in, pieces))
    if text[0].isalpha() and not text[0].islower() and STOP.search(text[-2:]):
        # Labels often follow one clause, as in "A photo of a fox, snow, tree."
        return sizes[-1] > 1 and 2 * sum(size for size in sizes if size >= _CLAUSE) > sum(sizes)
    return min(sizes) >= _CLAUSE and (max(sizes) >= _WITHOUT_A_SIGN or (text[0].isupper() and sizes[0] >= LONG))


def stretches(line: str, is_prose: Callable[[str], bool]) -> Iterator[tuple[int, int, bool]]:
    """Divide a line into sentences and the lists between them. Yields the start, the end, and whether it is prose."""
    listed = 0
    start = 0
    for end in (*(stop.end() for stop in STOP.finditer(line)), len(line)):
        if start < end and is_prose(line[start:end].strip()):
            yield listed, start, False
            yield start, end, True
            listed = end
        start = end
    yield listed, len(line), False
