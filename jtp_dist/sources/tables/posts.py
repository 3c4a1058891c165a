"""Turn a table's rows into the labels and families of the images that they name."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources import nested
from jtp_dist.sources.base import TextSource, is_many
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Entry, Listing, Parsed
from jtp_dist.sources.nested import Written
from jtp_dist.sources.tables import flags
from jtp_dist.sources.tables.claims import Claims, Guess
from jtp_dist.sources.tables.lookup import Ambiguous, Lookup
from jtp_dist.sources.tables.rows import Others, Rows
from jtp_dist.sources.text.reader import LabelReader
from jtp_dist.storage import spreadsheet
from jtp_dist.storage.documents import Settings

# The usual headers of each column, by preference. `Rows` yields the cells in the order of these keys.
USUAL_HEADERS = {
    "path": ("path", "file_path", "image_path", "file_name", "file", "image"),
    "md5": ("md5",),
    "id": ("id", "post_id"),
    "tags": ("tag_string", "tags", "labels", "tag", "label", "keywords", "caption", "text"),
    "parent": ("parent_id", "parent"),
    "deleted": ("is_deleted", "deleted"),
    "positive": ("positive", "label", "probability"),
}

_ALSO_LABELS = ("caption", "text")  # Usual headers that may head the column of one label.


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
        usual = "spaces" if found.rows.headers.get("tags", "tag_string").lower() == "tag_string" else None
        reader = LabelReader(listing, self._settings, tag_names)
        reader.add(found.texts, usual)
        entries = listing.entries
        table = f"{self._path}#"  # The ids of two tables have nothing to do with each other.
        for (row, _, _, post_id, parent, is_deleted, flag), indices in zip(found.posts, images, strict=True):
            if is_deleted or not indices:
                continue
            stop.check()
            labels, unknown = by_flags.get(row.number) or reader.labels(row)
            if flag not in (None, flags.YES):
                labels, unknown = Parsed((), labels if flag == flags.BLANK else ())
            # A no is a label too, whereas an empty cell is one that nobody has filled in.
            is_labelled = labels or flag == flags.NO or row.number in by_flags
            for index in indices:
                entry = entries[index]
                merged = tuple(dict.fromkeys(entry.labels + labels)) if entry.labels else labels
                entries[index] = Entry(
                    *entry[:3],
                    merged if is_labelled else entry.labels,
                    entry.negative_for,
                    entry.post or (post_id and table + post_id),
                    entry.parent or (parent and table + parent),
                    entry.unknown + unknown,
                )
        reader.finish(self._path)
        if not any(entry.labels for entry in entries):
            if "tags" not in found.rows.headers and not found.texts:
                raise Unlabelled(str(found.missing_labels()))
            raise Unlabelled(
                f"{self._path}: every row that has an image is deleted or has no labels. "
                'Export it again, or name the column of labels under "columns".'
            )
        deleted = {index for post, own in zip(found.posts, images, strict=True) if post.deleted for index in own}
        if deleted:
            deleted.difference_update(*(own for post, own in zip(found.posts, images, strict=True) if not post.deleted))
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
                        yield f"{rows.place}: {path or md5 or number}"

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
        self.texts: dict[_Row, Written] = {}
        self.flag_columns = flags.FlagColumns(tag_names)
        self.warnings: list[str] = []
        self._has_flags = has_flags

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
                    flag = self._flag(positive, rows) if "positive" in headers else None
                    row = _Row(self.count, rows.line, file)
                    self._add_labels(row, tags, flag is not None, rows, claims.lookup)
                    is_deleted = deleted not in ("", "f", False) and _is_deleted(deleted, rows)
                    self.posts.append(_Post(row, images, guess, _parse_id(number), _parse_id(parent), is_deleted, flag))
                self.count += 1
        except (Ambiguous, nested.BrokenList) as fault:
            raise rows.error(str(fault)) from None
        self.warnings += rows.warnings
        if headers.get("positive", "").lower() == "probability" and self.posts and self.posts[-1].flag is not None:
            self.warnings.append(
                f'{rows.path} has no column "positive", so a row is a label if its probability is '
                f"{nested.MIN_SCORE} or more."
            )

    def _add_labels(self, row: _Row, cell: Any, is_one_label: bool, rows: Rows, lookup: Lookup) -> None:
        if isinstance(cell, Others):
            if not nested.has_categories(cell.headers):
                self.flag_columns.add(row.number, cell, rows)
                return
            written = nested.by_category(dict(zip(cell.headers, cell.cells, strict=True)))
        else:
            if rows.delimiter:
                _refuse_swallowed_rows(cell, rows, lookup)
                cell = spreadsheet.unescape_formula(cell) if cell[:1] == "'" else cell
            written = (cell,) if is_one_label and isinstance(cell, str) else nested.written_in(cell)
        if written:
            self.texts[row] = written

    def _flag(self, cell: Any, rows: Rows) -> int | None:
        """Return whether a row gives its label or denies it, or None if the table has no such rows."""
        tags, header = (rows.headers.get(role, "").lower() for role in ("tags", "positive"))
        if not self._has_flags and (tags not in ("tag", "label") or tags == header):
            return None
        flag = flags.flag(cell)
        if header == "probability" and flag == flags.OTHER:
            try:
                return flags.YES if float(str(cell).replace(",", ".")) >= nested.MIN_SCORE else flags.NO
            except ValueError:
                pass
        if flag != flags.OTHER:
            return flag
        if header == "label" and not self._has_flags:
            return None
        raise rows.error(f'"{rows.headers["positive"]}" is "{str(cell)[:80]}". Write 1 or 0.')

    def has_flags_for_text(self, tag_names: Sequence[str]) -> bool:
        """Whether the column that was taken for the labels is only one among a column for each label."""
        if self.rows.headers.get("tags", "").lower() not in _ALSO_LABELS:
            return False
        is_flag = (isinstance(text, str) and flags.flag(text) != flags.OTHER for text in self.texts.values())
        has_named_column = not set(map(normalise, self.rows.other_headers)).isdisjoint(map(normalise, tag_names))
        return has_named_column or (bool(self.texts) and all(is_flag))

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


def _parse_id(cell: Any) -> str | None:
    if not cell:
        return None
    # A column of numbers with gaps comes out of pandas as 100.0, and Danbooru's "no parent" is 0.
    text = str(cell).strip().lower().removesuffix(".0").lstrip("0")
    return None if text in flags.NOTHING else text


def _is_deleted(cell: Any, rows: Rows) -> bool:
    flag = flags.flag(cell)
    if flag == flags.OTHER:
        raise rows.error(f'"{rows.headers["deleted"]}" is "{str(cell)[:80]}". Write true or false.')
    return flag == flags.YES
