"""Turn a table's rows into the labels and families of the images that they name."""

import functools
import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources import nested
from jtp_dist.sources.base import TextSource, is_many
from jtp_dist.sources.labels import distinct, normalise
from jtp_dist.sources.listing import Listing
from jtp_dist.sources.nested import Written
from jtp_dist.sources.tables import flags
from jtp_dist.sources.tables.claims import Claims, Guess
from jtp_dist.sources.tables.lookup import Ambiguous, Lookup
from jtp_dist.sources.tables.roles import header_key
from jtp_dist.sources.tables.rows import Others, Rows
from jtp_dist.sources.text.reader import LabelReader
from jtp_dist.storage import spreadsheet
from jtp_dist.storage.documents import Settings

MAX_CELL = 2**20  # Characters of labels, as in a sidecar.
MAX_ROWS_OF_AN_IMAGE = 100_000  # `predict` writes one for each tag.

_CLASS_HEADERS = ("label_name", "class_name", "class", "choice")  # A cell under one of these is never split.
_ONE_LABEL_HEADERS = ("tag", "label", *_CLASS_HEADERS)
_SCORE_HEADERS = ("probability", "confidence", "score", "prob", "conf")
_ALSO_LABELS = (*nested.CAPTION_KEYS, *_CLASS_HEADERS, *nested.ANNOTATION_KEYS)  # These may head one label's column.

# The usual headers of each column, by preference. `Rows` yields the cells in the order of these keys.
USUAL_HEADERS = {
    "path": ("path", "file_path", "image_path", "file_name", "file", "image", "image_id", "data.image"),
    "md5": ("md5", "file.md5", "files.meta.md5"),
    "id": ("id", "post_id"),
    "tags": (*nested.LIST_KEYS[:3], "tag", "label", *nested.LIST_KEYS[3:], *_ALSO_LABELS),
    "parent": (*nested.PARENT_KEYS, "parent"),
    "deleted": ("is_deleted", "deleted", "flags.deleted"),
    "positive": ("positive", "label", *_SCORE_HEADERS),
}


class Columns(Settings):
    """The headers of a table's columns, where they are not the usual ones."""

    path: str | None = None
    tags: str | None = None
    id: str | None = None
    md5: str | None = None
    parent: str | None = None
    deleted: str | None = None
    positive: str | None = None


class NoImages(InputError):
    """None of a table's rows names an image."""


class Unlabelled(InputError):
    """A table's rows name images, and give them no labels."""


class _NoProbability(InputError):
    """A column "score" holds something else, such as votes."""


class _Row(NamedTuple):
    number: int  # Among all rows of the table.
    line: int
    file: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class _Post(NamedTuple):
    """A row that names, or may name, an image on disk."""

    row: _Row
    images: Sequence[int]  # Indices into the listing's entries.
    guess: Guess | None
    id: str | None
    parent: str | None
    deleted: bool
    flag: int | None  # In a table with a row for each image and label, whether the image has the label.
    scored: tuple[str, ...]  # The labels that have a score within the row's cell.


def parts_of(path: Path) -> list[Path]:
    """Return a table's files. A `*` in the file name stands for the parts of one table."""
    if "*" not in path.name or path.exists():
        return [path]
    return sorted(path.parent.glob(glob.escape(path.name).replace("[*]", "*"))) or [path]


class Table:
    def __init__(self, path: Path, columns: Columns, settings: TextSource) -> None:
        self._path = path
        self._parts = parts_of(path)
        self._named = columns.model_dump(exclude_none=True)  # The headers that the user gave, by role.
        self._settings = settings
        self._unusable = set(self._named.values())  # Headers that no other role may take.

    def read_header(self) -> Rows:
        """Read the first part up to its first row, which tells the table's headers or raises what is wrong."""
        rows = self._open(self._parts[0])
        next(iter(rows), None)
        return rows

    def _open(self, part: Path) -> Rows:
        named = self._named
        columns = {
            role: (named[role],) if role in named else [name for name in usual if name not in self._unusable] or [role]
            for role, usual in USUAL_HEADERS.items()
        }
        return Rows(
            part,
            columns,
            required=[["path", "md5", "id"], ["tags"], *([role] for role in named if role != "tags")],
            last="tags",
            advice='Name other columns under "columns".',
            encoding=self._settings.encoding,
            others=None if "tags" in named else "tags",
        )

    def label(self, listing: Listing, tag_names: Sequence[str], hashes_folder: Path | None) -> None:
        """Fill in the listing's entries, and leave out those of deleted posts."""
        claims = Claims(listing, self._path, hashes_folder)
        try:
            found = self._read(claims, tag_names)
        except _NoProbability as fault:
            listing.warnings.append(str(fault))
            self._unusable.add("score")
            found = self._read(claims, tag_names)
        if found.has_flags_for_text(tag_names) and "tags" not in self._named:
            self._unusable.update(_ALSO_LABELS)
            found = self._read(claims, tag_names)
        images = claims.settle([(post.images, post.guess) for post in found.posts])
        claims.save_md5s()
        if not any(images):
            raise NoImages(
                f"no row of {self._path} names an image in {listing.root}, such as {listing.entries[0].path}. "
                'Set "images" to the folder that the rows refer to; its disk may be unmounted.'
            )
        listing.warnings += found.warnings
        self._report_absent(listing, found, images, claims)
        self._fill(listing, found, images, tag_names)

    def _read(self, claims: Claims, tag_names: Sequence[str]) -> "_Matches":
        found = _Matches(self._open(self._parts[0]), tag_names, "positive" in self._named)
        for part in self._parts:
            found.add(self._open(part), claims)
        return found

    def _fill(self, listing: Listing, found: "_Matches", images: list[Sequence[int]], tag_names: Sequence[str]) -> None:
        by_flags = found.flag_columns.parsed() if "tags" not in found.rows.headers else {}
        for header in found.flag_columns.doubtful[:1]:
            listing.warnings.append(
                f"{found.flag_columns.passed_over[header]}, so that column is passed over, and each column of 1 and 0 "
                'is read as a label. If it holds the labels, name it as "tags" under "columns".'
            )
        if by_flags:
            listing.skipped.add("columns that hold no labels", *found.flag_columns.passed_over)
        reader = LabelReader(listing, self._settings, tag_names)
        for key, texts in found.texts.items():
            reader.add(texts, nested.usual_style(key), key)

        def said_by(post: _Post) -> tuple[tuple[str, ...] | None, ...]:
            """Return a row's labels, or None if nobody has filled it in, its unknown labels, and those it answers."""
            if post.row.number in by_flags:
                (labels, unknown), answered = by_flags[post.row.number]
                return labels, unknown, answered
            labels, unknown = reader.labels(post.row)
            if post.flag == flags.BLANK:
                return None, labels, ()
            answered = distinct(post.scored) if post.flag is None else labels
            return () if post.flag == flags.NO else labels if labels or answered else None, unknown, answered

        entries = listing.entries
        posts_of: dict[int, list[_Post]] = {}
        for post, indices in zip(found.posts, images, strict=True):
            for index in indices:
                posts_of.setdefault(index, []).append(post)
        table = f"{self._path}#"  # The ids of two tables have nothing to do with each other.
        shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        deleted = set()
        for index, posts in posts_of.items():
            stop.check()
            if not (posts := [post for post in posts if not post.deleted]):
                deleted.add(index)
                continue
            labels, unknown, answered = map(_union, zip(*map(said_by, posts), strict=True))
            entries[index] = entries[index]._replace(
                labels=labels,
                unknown=unknown or (),
                answered=shared.setdefault(answered, answered) if answered else (),
                post=next((table + post.id for post in posts if post.id), None),
                parent=next((table + post.parent for post in posts if post.parent), None),
            )
        reader.finish(self._path)
        if not any(entry.labels for entry in entries):
            if "tags" not in found.rows.headers and not found.texts:
                raise Unlabelled(str(found.missing_labels()))
            raise Unlabelled(
                f"{self._path}: every row that has an image is deleted or has no labels. "
                'Export it again, or name the column of labels under "columns".'
            )
        if deleted:
            listing.skipped.add("deleted posts", *(entries[index].path for index in sorted(deleted)))
            listing.entries = [entry for index, entry in enumerate(entries) if index not in deleted]

    def _report_absent(self, listing: Listing, found: "_Matches", images: list[Sequence[int]], claims: Claims) -> None:
        """Record the rows without an image, and warn if there are many of those, or many images without a row."""
        has_image = bytearray(found.count)
        for post, indices in zip(found.posts, images, strict=True):
            has_image[post.row.number] = bool(indices)
        absent = has_image.count(0)

        def absent_rows() -> Iterator[str]:
            is_found = iter(has_image)
            for rows in map(self._open, self._parts):
                for path, md5, number, *_ in rows:
                    if not next(is_found, True):
                        yield f"{rows.place}: {path or md5 or number!s:.1000}"

        listing.skipped.add_on_demand("rows without an image", absent, absent_rows)
        claimed = {index for indices in images for index in indices}
        bare = [entry.path for index, entry in enumerate(listing.entries) if index not in claimed]
        # A booru's export has millions of rows of which the user has no image. That is a fault only beside bare images.
        has_many_absent = is_many(absent, found.count) and (bare or "path" in found.rows.headers)
        if not has_many_absent and not is_many(len(bare), len(listing.entries)):
            return
        faults = []
        if absent:
            faults.append(f"{absent:,} of {found.count:,} rows name no image, such as {next(absent_rows(), '')}")
        if bare:
            faults.append(
                f"{len(bare):,} of {len(listing.entries):,} images have no row and are unlabelled, such as {bare[0]}"
            )
        if others := sorted(set(claims.with_another_md5) - claimed):
            example = listing.entries[others[0]].path
            faults.append(f"{len(others):,} of them have a row's id in their name but another md5, as {example} has")
        listing.warnings.append(f'{self._path}: {"; ".join(faults)}. Check "images", and how the files are named.')


class _Matches:
    """What a table's rows say of the images on disk. The other rows may be millions, and are only counted."""

    def __init__(self, rows: Rows, tag_names: Sequence[str], has_flags: bool) -> None:
        self.rows = rows  # The last part that was read.
        self.count = 0
        self.posts: list[_Post] = []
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
        try:
            for path, md5, number, tags, parent, deleted, positive in rows:
                if not self.count and not rows.other_headers.isdisjoint(("added_tags", "removed_tags")):
                    raise InputError(f"{rows.path} is the history of the posts' tags. Use the export of the posts.")
                # Beside a path, an id is often a row's number, which says nothing of a file with that name.
                images, guess = claims.find(path, md5, None if "path" in headers else number)
                if images or guess:
                    self._count_row(images[0] if images or not guess else guess.path or guess.id, rows)
                    flag = self._flag(positive, rows) if "positive" in headers else None
                    row = _Row(self.count, rows.line, file)
                    scored = self._add_labels(row, tags, flag is not None, rows, claims.lookup)
                    is_deleted = deleted not in ("", "f", False) and _is_deleted(deleted, rows)
                    family = nested.post_id(number), nested.post_id(parent)
                    self.posts.append(_Post(row, images, guess, *family, is_deleted, flag, scored))
                self.count += 1
        except (Ambiguous, nested.BrokenList) as fault:
            raise rows.error(str(fault)) from None
        self.warnings += rows.warnings
        if self._has_scores and "positive" in headers:
            self.warnings.append(
                f'{rows.path}: a row is a label if its "{headers["positive"]}" is {nested.MIN_SCORE} or more. '
                'To decide otherwise, add a column "positive" of 1 and 0.'
            )

    def _count_row(self, image: int | str, rows: Rows) -> None:
        self._rows_of[image] += 1
        if self._rows_of[image] > MAX_ROWS_OF_AN_IMAGE:
            raise rows.error(
                f"over {MAX_ROWS_OF_AN_IMAGE:,} rows name this image, which is the limit. Remove the repeated rows."
            )

    def _add_labels(self, row: _Row, cell: Any, has_flag: bool, rows: Rows, lookup: Lookup) -> tuple[str, ...]:
        """Keep a row's lists for when all can be split alike, and return its labels that have a score."""
        if isinstance(cell, Others) and not nested.label_keys(cell.headers):
            self.flag_columns.add(row.number, cell, rows)
            return ()
        for each in cell.cells if isinstance(cell, Others) else [cell]:
            if len(str(each)) > MAX_CELL:
                raise rows.error(f"a cell of labels has over {MAX_CELL:,} characters, which is the limit. Shorten it.")
            if rows.delimiter:
                _refuse_swallowed_rows(each, rows, lookup)
        if isinstance(cell, Others):
            stated = nested.in_record(dict(zip(cell.headers, cell.cells, strict=True)))
        else:
            header = _spelling(rows.headers.get("tags", ""))
            cell = spreadsheet.unescape_formula(cell) if rows.delimiter and cell[:1] == "'" else cell
            stated = nested.in_values({header: cell})
            is_one_label = header in _CLASS_HEADERS or (has_flag and (self._has_flags or header in _ONE_LABEL_HEADERS))
            if is_one_label and isinstance(text := stated.lists.get(header), str):
                stated.lists[header] = (text,)
        for key, written in stated.lists.items():
            self.texts.setdefault(key, {})[row] = written
        return stated.answered

    def _flag(self, cell: Any, rows: Rows) -> int | None:
        """Return whether a row gives its labels or denies them, or None if the row has no such verdict."""
        tags, header = (_spelling(rows.headers.get(role, "")) for role in ("tags", "positive"))
        is_score = header in _SCORE_HEADERS
        # Beside a list, a booru's "score" counts votes, and a "label" is the image's class.
        is_about_list = is_score and header != "score" and tags in nested.LIST_KEYS
        if not (self._has_flags or tags in _ONE_LABEL_HEADERS or is_about_list):
            return None
        if is_score and str(cell).strip().lower() in nested.NOTHING:  # Tools leave it empty for a person's label.
            return None
        if (flag := flags.flag(cell)) != flags.OTHER:
            return flag
        if (score := _probability(cell)) is not None:
            self._has_scores = True
            return flags.YES if score >= nested.MIN_SCORE else flags.NO
        fault = f'"{rows.headers["positive"]}" is "{str(cell)[:80]}"'
        if header == "label" and not self._has_flags:
            return None
        if header == "score" and not self._has_flags:
            raise _NoProbability(f"{rows.place}: {fault}, which is no probability, so every row is a label.")
        raise rows.error(f"{fault}. Write 1, 0 or a probability, or rename the column if it holds something else.")

    def has_flags_for_text(self, tag_names: Sequence[str]) -> bool:
        """Whether the column that was taken for the labels is only one among a column for each label."""
        if (header := _spelling(self.rows.headers.get("tags", ""))) not in _ALSO_LABELS:
            return False
        is_flag = (flags.flag("".join(written)) != flags.OTHER for written in self.texts.get(header, {}).values())
        has_named_column = not set(map(normalise, self.rows.other_headers)).isdisjoint(map(normalise, tag_names))
        return has_named_column or (header in self.texts and all(is_flag))

    def missing_labels(self) -> InputError:
        others = ", ".join(sorted(self.rows.other_headers))[:200]
        return self.rows.missing_columns(
            f"none of its other columns ({others}) holds only 1 and 0" if others else "no record has such keys"
        )


def _refuse_swallowed_rows(text: str, rows: Rows, lookup: Lookup) -> None:
    if "\n" in text:
        swallowed = (other.strip('"') for line in text.split("\n")[1:] for other in line.split(rows.delimiter))
        if any("." in other and lookup.by_path(other) for other in swallowed):
            raise rows.error("a quote opens in this row and takes in the next one. Close it.")


@functools.cache
def _spelling(header: str) -> str:
    """Return the usual header that a table's header stands for, as `label_name` for `LabelName`."""
    usual = (*USUAL_HEADERS["tags"], *USUAL_HEADERS["positive"])
    return next((name for name in usual if header_key(name) == header_key(header)), header)


def _probability(cell: Any) -> float | None:
    text = str(cell).strip().replace(",", ".")
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return number if 0 <= number <= 1 else None


def _union(lists: Sequence[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """Join what several rows say of one image. The result is None if all of them say None."""
    given = [own for own in lists if own is not None]
    return tuple(dict.fromkeys(chain.from_iterable(given))) if len(given) > 1 else next(iter(given), None)


def _is_deleted(cell: Any, rows: Rows) -> bool:
    flag = flags.flag(cell)
    if flag == flags.OTHER:
        raise rows.error(f'"{rows.headers["deleted"]}" is "{str(cell)[:80]}". Write true or false.')
    return flag == flags.YES
