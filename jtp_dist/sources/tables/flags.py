"""Read a table that has a column for each label, with a yes or a no in each cell."""

import functools
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from jtp_dist.sources.labels import distinct, normalise
from jtp_dist.sources.listing import Parsed
from jtp_dist.sources.nested import NOTHING
from jtp_dist.sources.tables.rows import Others, Rows

NO, YES, BLANK, OTHER = range(4)


def _words(typed: str, saved: str) -> frozenset[str]:
    """Words that people type, and those that Excel saves in its languages, in capitals and in the local code page.

    One such word may be too little to detect that code page by, so its misreadings count too.
    """
    stored = {
        word.encode(page)
        for word in saved.split()
        for page in ("cp1250", "cp1251", "cp1254")
        if word.encode(page, "replace").decode(page) == word
    }
    misread = (word.decode(page, "replace") for word in stored for page in ("cp1252", "cp932", "cp949", "gb18030"))
    return frozenset(map(str.lower, (*typed.split(), *saved.split(), *misread)))


# In CelebA, -1 is no. Beside 0 it is unsure.
_YES = _words(
    "1 t y x ✓ yes ja oui si sí sì sim tak да 是 はい 예",
    "TRUE DOĞRU IGAZ PRAVDA PRAWDA SAND SANN SANT TOSI VERDADEIRO VERDADERO VERO VRAI WAAR WAHR ИСТИНА",
)
_NO = _words(
    "0 f n no nee nei nein nej nie non não yanlış нет 否 いいえ 아니요",
    "FALSE EPÄTOSI FALSCH FALSK FALSKT FALSO FAUX FAŁSZ HAMIS NEPRAVDA ONWAAR USANN YANLIŞ ЛОЖЬ",
)
_UNSURE = frozenset({"-1", "?", "skip"})
_WHOLE_NUMBER = re.compile(r"(-?[01])(?:[.,]0+)?(?:e[+-]?0+)?")  # As pandas, NumPy and spreadsheets write them.


def flag(cell: Any) -> int:
    """Return what a cell means: NO, YES, BLANK or OTHER."""
    text = str(cell).strip().lower()
    if number := _WHOLE_NUMBER.fullmatch(text):
        text = number[1]
    return YES if text in _YES else NO if text in _NO else BLANK if text in NOTHING or text in _UNSURE else OTHER


class FlagColumns:
    """Collects rows, one byte to a cell. Only all rows together tell which columns hold labels."""

    def __init__(self, named: Collection[str]) -> None:
        self._named = frozenset(map(normalise, named))
        self._cells: dict[tuple[str, ...], dict[int, bytes]] = {}  # By headers, and then by the caller's row number.
        self._meanings = functools.lru_cache(maxsize=10_000)(flag)
        self.passed_over: dict[str, str] = {}  # By header, where the first cell is that is neither yes nor no.
        # Those of them that the user should hear of: they have yes and no too, or text that may be the real labels.
        self.doubtful: list[str] = []

    def add(self, number: int, row: Others, rows: Rows) -> None:
        cells = bytes(map(self._meanings, map(str, row.cells)))
        self._cells.setdefault(row.headers, {})[number] = cells
        column = -1
        while (column := cells.find(OTHER, column + 1)) >= 0:
            header = row.headers[column]
            if header not in self.passed_over:
                fault = f'"{header}" is "{str(row.cells[column])[:80]}"'
                if normalise(header) in self._named:
                    raise rows.error(f"{fault}. Write 1 or 0 in a column of a label.")
                self.passed_over[header] = f"{rows.place}: {fault}"
                is_text = any(map(str.isalpha, str(row.cells[column])))
                if is_text and self._named.isdisjoint(map(normalise, row.headers)):
                    self.doubtful.append(header)

    def parsed(self) -> dict[int, Parsed]:
        """Return what each row says, by its number.

        A blank is unknown in a column that has a no, and otherwise a label that is merely absent.
        """
        found = {}
        for headers, by_number in self._cells.items():
            cells = np.frombuffer(b"".join(by_number.values()), np.uint8).reshape(-1, len(headers))
            is_label = np.array([header not in self.passed_over for header in headers])
            has_no = (cells == NO).any(0)
            is_mostly_flags = 2 * (cells <= YES).sum(0) > len(cells)
            self.doubtful += [headers[column] for column in np.flatnonzero(~is_label & is_mostly_flags)]
            if not (is_label & (cells == YES).any(0)).any() and len(self._cells) == 1:
                continue
            names = np.array(headers, object)
            answered = distinct(names[is_label & has_no])
            for number, row in zip(by_number, cells, strict=True):
                unknown = names[is_label & has_no & (row == BLANK)]
                found[number] = Parsed(distinct(names[is_label & (row == YES)]), distinct(unknown), answered)
        return found
