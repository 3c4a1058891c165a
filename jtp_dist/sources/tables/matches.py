"""Collect what a table's rows say of the images on disk, one row at a time."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.sources import nested, scores
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.nested import Written
from jtp_dist.sources.tables import flags
from jtp_dist.sources.tables.claims import Claims, Guess
from jtp_dist.sources.tables.lookup import Ambiguous, Lookup
from jtp_dist.sources.tables.roles import header_key
from jtp_dist.sources.tables.rows import Others, Rows
from jtp_dist.storage import spreadsheet

MAX_CELL = 2**20  # Characters of labels, as in a sidecar.
MAX_ROWS_OF_AN_IMAGE = 100_000  # `predict` writes one for each tag.

_CLASS_HEADERS = ("label_name", "class_name", "class", "choice")  # A cell under one of these is never split.
_ONE_LABEL_HEADERS = ("tag", "label", *_CLASS_HEADERS)
_FLAGS = {scores.Yes: flags.YES, scores.Maybe: flags.BLANK, scores.No: flags.NO}
ALSO_LABELS = (*nested.CAPTION_KEYS, *_CLASS_HEADERS, *nested.ANNOTATION_KEYS)  # These may head one label's column.

# The usual headers of each column, by preference. `Rows` yields the cells in the order of these keys.
USUAL_HEADERS = {
    "path": ("path", "file_path", "image_path", "file_name", "file", "image", "image_id", "data.image"),
    "md5": ("md5", "file.md5", "files.meta.md5"),
    "id": ("id", "post_id"),
    "tags": (*nested.LIST_KEYS[:3], "tag", "label", *nested.LIST_KEYS[3:], *ALSO_LABELS),
    "parent": (*nested.PARENT_KEYS, "parent"),
    "deleted": ("is_deleted", "deleted", "flags.deleted"),
    "positive": ("positive", "label", *scores.KEYS),
}


class NoProbability(InputError):
    """A column "score" holds something else, such as votes."""


class _Row(NamedTuple):
    number: int  # Among all rows of the table.
    line: int
    file: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Post(NamedTuple):
    """A row that names, or may name, an image on disk."""

    row: _Row
    images: Sequence[int]  # Indices into the listing's entries.
    guess: Guess | None
    id: str | None
    parent: str | None
    deleted: bool
    flag: int | None  # In a table with a row for each image and label, whether the image has the label.


class Matches:
    """What a table's rows say of the images on disk. The other rows may be millions, and are only counted."""

    def __init__(self, rows: Rows, tag_names: Sequence[str], has_flags: bool) -> None:
        self.rows = rows  # The last part that was read.
        self.count = 0
        self.posts: list[Post] = []
        self.texts: dict[str, dict[_Row, Written]] = {}  # By the kind of list, and then by row.
        self.flag_columns = flags.FlagColumns(tag_names)
        self.warnings: list[str] = []
        self._has_flags = has_flags
        self._has_scores = False
        self._rows_of = Counter[int | str]()  # By image, or by what a row guesses it from.

    def add(self, rows: Rows, claims: Claims) -> None:
        self.rows = rows
        headers = rows.headers
        file = rows.path.name
        last_key = None
        try:
            for path, md5, number, tags, parent, deleted, positive in rows:
                if not self.count and not rows.other_headers.isdisjoint(("added_tags", "removed_tags")):
                    raise InputError(f"{rows.path} is the history of the posts' tags. Use the export of the posts.")
                # Beside a path, an id is often a row's number, which says nothing of a file with that name.
                key = path, md5, None if "path" in headers else number
                if key != last_key:  # An image's rows usually follow each other.
                    images, guess = claims.find(*key)
                    last_key = key
                if images or guess:
                    self._count_row(images[0] if images or not guess else guess.path or guess.id, rows)
                    flag = self._flag(positive, rows) if "positive" in headers else None
                    row = _Row(self.count, rows.line, file)
                    self._add_labels(row, tags, flag is not None, rows, claims.lookup)
                    is_deleted = deleted not in ("", "f", False) and _is_deleted(deleted, rows)
                    family = nested.post_id(number), nested.post_id(parent)
                    self.posts.append(Post(row, images, guess, *family, is_deleted, flag))
                self.count += 1
        except (Ambiguous, nested.BrokenList) as fault:
            raise rows.error(str(fault)) from None
        self.warnings += rows.warnings
        if self._has_scores and "positive" in headers:
            self.warnings.append(
                f'{rows.path}: a row is a label if its "{headers["positive"]}" is {scores.MIN_SCORE} or more, and '
                f'a no under {scores.DOUBTFUL_SCORE}. To decide otherwise, add a column "positive" of 1 and 0.'
            )

    def _count_row(self, image: int | str, rows: Rows) -> None:
        self._rows_of[image] += 1
        if self._rows_of[image] > MAX_ROWS_OF_AN_IMAGE:
            raise rows.error(
                f"over {MAX_ROWS_OF_AN_IMAGE:,} rows name this image, which is the limit. Remove the repeated rows."
            )

    def _add_labels(self, row: _Row, cell: Any, has_flag: bool, rows: Rows, lookup: Lookup) -> None:
        """Keep a row's lists for when all can be split alike."""
        if isinstance(cell, Others) and not nested.label_keys(cell.headers):
            self.flag_columns.add(row.number, cell, rows)
            return
        for each in cell.cells if isinstance(cell, Others) else [cell]:
            if len(str(each)) > MAX_CELL:
                raise rows.error(f"a cell of labels has over {MAX_CELL:,} characters, which is the limit. Shorten it.")
            if rows.delimiter and "\n" in each:
                _refuse_swallowed_rows(each, rows, lookup)
        if isinstance(cell, Others):
            lists = nested.lists_in(dict(zip(cell.headers, cell.cells, strict=True)))
        else:
            header = _spelling(rows.headers.get("tags", ""))
            cell = spreadsheet.unescape_formula(cell) if rows.delimiter and cell[:1] == "'" else cell
            written = nested.written_in(cell)
            is_one_label = header in _CLASS_HEADERS or (has_flag and (self._has_flags or header in _ONE_LABEL_HEADERS))
            lists = {header: (written,) if is_one_label and isinstance(written, str) else written} if written else {}
        for key, written in lists.items():
            self.texts.setdefault(key, {})[row] = written

    def _flag(self, cell: Any, rows: Rows) -> int | None:
        """Return whether a row gives its labels or denies them, or None if the row has no such verdict."""
        tags, header = (_spelling(rows.headers.get(role, "")) for role in ("tags", "positive"))
        is_score = header in scores.KEYS
        # Beside a list, a booru's "score" counts votes, and a "label" is the image's class.
        is_about_list = is_score and header != "score" and tags in nested.LIST_KEYS
        if not (self._has_flags or tags in _ONE_LABEL_HEADERS or is_about_list):
            return None
        if is_score and str(cell).strip().lower() in nested.NOTHING:  # Tools leave it empty for a person's label.
            return None
        if (flag := flags.flag(cell)) != flags.OTHER:
            return flag
        if (score := scores.number(cell)) is not None and 0 <= score <= 1:
            self._has_scores = True
            return _FLAGS[scores.verdict(score)]
        fault = f'"{rows.headers["positive"]}" is "{str(cell)[:80]}"'
        if header == "label" and not self._has_flags:
            return None
        if header == "score" and not self._has_flags:
            raise NoProbability(f"{rows.place}: {fault}, which is no probability, so every row is a label.")
        raise rows.error(f"{fault}. Write 1, 0 or a probability, or rename the column if it holds something else.")

    def has_flags_for_text(self, tag_names: Sequence[str]) -> bool:
        """Whether the column that was taken for the labels is only one among a column for each label."""
        if (header := _spelling(self.rows.headers.get("tags", ""))) not in ALSO_LABELS:
            return False
        is_flag = (flags.flag("".join(written)) != flags.OTHER for written in self.texts.get(header, {}).values())
        has_named_column = not set(map(normalise, self.rows.other_headers)).isdisjoint(map(normalise, tag_names))
        return has_named_column or (header in self.texts and all(is_flag))

    def missing_labels(self) -> InputError:
        others = ", ".join(sorted(self.rows.other_headers))[:200]
        if others:
            return self.rows.missing_columns(f"none of its other columns ({others}) holds only 1 and 0")
        return self.rows.missing_columns("it has no other column" if self.rows.delimiter else "no record has such keys")


def _refuse_swallowed_rows(text: str, rows: Rows, lookup: Lookup) -> None:
    swallowed = (other.strip('"') for line in text.split("\n")[1:] for other in line.split(rows.delimiter))
    if any("." in other and lookup.by_path(other) for other in swallowed):
        raise rows.error("a quote opens in this row and takes in the next one. Close it.")


@functools.cache
def _spelling(header: str) -> str:
    """Return the usual header that a table's header stands for, as `label_name` for `LabelName`."""
    usual = (*USUAL_HEADERS["tags"], *USUAL_HEADERS["positive"])
    return next((name for name in usual if header_key(name) == header_key(header)), header)


def _is_deleted(cell: Any, rows: Rows) -> bool:
    flag = flags.flag(cell)
    if flag == flags.OTHER:
        raise rows.error(f'"{rows.headers["deleted"]}" is "{str(cell)[:80]}". Write true or false.')
    return flag == flags.YES
