"""A table with a row for each image: a booru's export, or a sheet of paths and labels."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jtp_dist.data import labels
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.rows import Rows
from jtp_dist.data.sources.base import Encoding, PathSource, Recognised, Survey
from jtp_dist.data.sources.captions import captioned_share
from jtp_dist.data.sources.lookup import Ambiguous, Lookup
from jtp_dist.data.walk import images_under
from jtp_dist.errors import InputError
from jtp_dist.manifest.base import Settings

# The usual headers of each column, by preference. `Rows` yields the cells in the order of these keys.
USUAL_HEADERS = {
    "path": ("path", "file_path", "image_path", "file_name", "file", "image"),
    "md5": ("md5",),
    "id": ("id", "post_id"),
    "tags": ("tag_string", "tags", "labels", "tag", "label", "keywords", "caption", "text"),
    "parent": ("parent_id", "parent"),
    "deleted": ("is_deleted", "deleted"),
}

_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
_RELATION_WORDS = {"aliases": "alias", "implications": "implication"}
_YES = frozenset({"t", "true", "1", "1.0", "y", "yes", "x"})
_NO = frozenset({"f", "false", "0", "0.0", "n", "no"})
_NOTHING = frozenset({"", "none", "null", "nan", "na", "n/a", "\\n", "-"})


class _Post(NamedTuple):
    """A row that names at least one image on disk."""

    line: int
    images: list[int]  # Indices into the source's image files.
    tags: str | tuple[str, ...]  # A string has yet to be split in the table's style.
    id: str | None
    parent: str | None
    deleted: bool


class Columns(Settings):
    """The headers of a table's columns, where they are not the usual ones."""

    path: str | None = None
    tags: str | None = None
    id: str | None = None
    md5: str | None = None
    parent: str | None = None
    deleted: str | None = None


class TableSource(PathSource):
    recognition_order = 20

    kind: Literal["table"] = "table"
    images: Path | None = None
    style: labels.Style = "auto"
    columns: Columns = Columns()
    encoding: Encoding | None = None  # The table's encoding, if the table is not UTF-8. None detects it.

    def root(self, demo_folder: Path) -> Path:
        return self.images or self.path.parent

    def protected_folder(self) -> Path | None:
        # The table's own folder is only where the search for images begins, and often holds the manifest too.
        return self.images

    def read(self, root: Path, tag_names: Sequence[str]) -> Listing:
        rows = _open_rows(self)
        cells = iter(rows)  # This finds the header, so that a wrong table is refused before the walk.
        folders, skipped = images_under(root, tag_names)
        unlabelled = [Entry(f.prefix + name, size, mtime, None) for f in folders for name, size, mtime in f.images]
        listing = Listing(root, skipped=skipped)
        posts = _posts(rows, cells, Lookup(root, [entry.path for entry in unlabelled]), listing)
        listing.warnings += rows.warnings
        if not posts:
            raise InputError(
                f"no row of {self.path} names an image in {root}, such as {unlabelled[0].path}. "
                'Set "images" to the folder that the rows refer to; its disk may be unmounted.'
            )
        style = _style(self, rows, posts, tag_names, listing)

        entries: dict[int, Entry] = {}
        for post in posts:
            if post.deleted:
                continue
            row_labels = labels.split(post.tags, style) if isinstance(post.tags, str) else post.tags
            # The ids of two tables have nothing to do with each other.
            post_id, parent = (number and f"{self.path}#{number}" for number in (post.id, post.parent))
            for index in post.images:
                earlier = entries.get(index, unlabelled[index])
                merged = tuple(dict.fromkeys(earlier.labels + row_labels)) if earlier.labels else row_labels
                entries[index] = Entry(
                    *earlier[:3], merged or None, (), earlier.post or post_id, earlier.parent or parent
                )
        deleted = {index for post in posts if post.deleted for index in post.images}.difference(entries)
        if deleted:
            skipped["deleted posts"] = len(deleted)
        if not any(entry.labels for entry in entries.values()):
            raise InputError(
                f"{self.path}: every row that has an image is deleted or has no labels. "
                'Export it again, or name the column of labels under "columns".'
            )
        listing.entries = [entries.get(index, entry) for index, entry in enumerate(unlabelled) if index not in deleted]
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        """Accept each table whose rows name images in a likely folder, unless most images have captions."""
        if captioned_share(survey) >= 0.5:
            return []
        images_below = Counter[str]()
        for folder in survey.folders:
            images_below[folder.prefix.partition("/")[0]] += len(folder.images)
        fullest = [survey.root / name for name, _ in images_below.most_common(3)]
        found: Recognised = []
        for path in (path for key, path in tables_in(survey) if key == "sources"):
            faults = []
            for images in dict.fromkeys([path.parent, survey.root, *fullest]):
                source = cls(path=path, images=images)
                try:
                    found.append((source, source.read(images, ())))
                    break
                except InputError as fault:
                    faults.append(fault)
            else:
                survey.notes.append(f"Not used: {faults[0]}")
        return found


def tables_in(survey: Survey) -> Iterator[tuple[str, Path]]:
    """Yield the tables in the top two levels of folders, each after the manifest key that its file name suggests."""
    for folder in survey.folders:
        for name in folder.others if len(folder.names) <= 1 else ():
            if _TABLE_SUFFIX.search(name):
                key = next((key for key, word in _RELATION_WORDS.items() if word in name.lower()), "sources")
                yield key, survey.root / folder.prefix / name


def _open_rows(source: TableSource) -> Rows:
    named = source.columns.model_dump(exclude_none=True)
    columns = {
        role: (named[role],) if role in named else [name for name in usual if name not in named.values()] or [role]
        for role, usual in USUAL_HEADERS.items()
    }
    required = [["path", "md5", "id"], ["tags"], *([role] for role in named if role != "tags")]
    advice = 'Name other columns under "columns".'
    return Rows(source.path, columns, required, last="tags", advice=advice, encoding=source.encoding)


def _posts(rows: Rows, cells: Iterator[tuple[Any, ...]], lookup: Lookup, listing: Listing) -> list[_Post]:
    """Collect the rows that name an image on disk. The other rows may be millions, and are only counted."""
    posts = []
    absent = 0
    try:
        for path, md5, number, tags, parent, deleted in cells:
            images = lookup.by_path(str(path)) if path else None
            if not images and md5:
                images = lookup.by_stem.get(str(md5).strip().lower())
            # Beside a path, an id is often a row's number, which says nothing of a file with that name.
            if "path" not in rows.headers:
                numbered = lookup.by_stem.get(str(number).strip().lower().removesuffix(".0"))
                images = [*(images or ()), *numbered] if numbered else images
            if images:
                tags = _parse_tags(tags, rows, lookup)
                posts.append(
                    _Post(rows.line, images, tags, _parse_id(number), _parse_id(parent), _is_deleted(deleted, rows))
                )
            else:
                absent += 1
    except Ambiguous as fault:
        raise rows.error(str(fault)) from None
    if absent:
        listing.skipped["rows without an image"] = absent
    return posts


def _style(source: TableSource, rows: Rows, posts: list[_Post], tag_names: Sequence[str], listing: Listing) -> str:
    """Return the style in which the table's labels are separated: the setting, or else the detected style."""
    if source.style != "auto":
        return source.style
    texts = {f"line {post.line}": post.tags for post in posts if isinstance(post.tags, str)}
    if rows.headers.get("tags", "").lower() == "tag_string" and not any(", " in text for text in texts.values()):
        return "spaces"
    style, warnings = labels.detect_style(texts, tag_names)
    listing.warnings += [f"{source.path}: {warning}" for warning in warnings]
    return style


def _parse_tags(cell: Any, rows: Rows, lookup: Lookup) -> str | tuple[str, ...]:
    """Return the labels of a cell that holds a list, or else the cell's text."""
    if not isinstance(cell, str):
        return labels.distinct(_label_names(cell))
    text = cell.strip()
    if rows.delimiter and "\n" in text:
        swallowed = (other.strip('"') for line in text.split("\n")[1:] for other in line.split(rows.delimiter))
        if any("." in other and lookup.by_path(other) for other in swallowed):
            raise rows.error("a quote opens in this row and takes in the next one. Close it.")
    if text.startswith(("['", '["', "[]")) and text.endswith("]"):  # pandas writes a list like this.
        try:
            return labels.distinct(_label_names(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise rows.error(f"the list {text[:80]} cannot be read. Write its labels with commas between.") from None
    return text


def _label_names(value: Any) -> Iterator[str]:
    """Yield the labels in a list of names, in Danbooru's list of objects, or in e621's lists by category."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack += [value["name"]] if "name" in value else reversed(value.values())
        elif isinstance(value, list):
            stack += reversed(value)
        elif value is not None:
            yield str(value)


def _parse_id(cell: Any) -> str | None:
    if not cell:
        return None
    # A column of numbers with gaps comes out of pandas as 100.0, and Danbooru's "no parent" is 0.
    text = str(cell).strip().lower().removesuffix(".0").lstrip("0")
    return None if text in _NOTHING else text


def _is_deleted(cell: Any, rows: Rows) -> bool:
    text = str(cell).strip().lower()
    if text not in _YES and text not in _NO and text not in _NOTHING:
        raise rows.error(f'"{rows.headers["deleted"]}" is "{str(cell)[:80]}". Write true or false.')
    return text in _YES
