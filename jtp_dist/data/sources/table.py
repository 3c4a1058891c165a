"""A table with a row for each image: a booru's export, or a sheet of paths and labels."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jtp_dist.data import labels
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.rows import Rows
from jtp_dist.data.sources.lookup import Ambiguous, Lookup
from jtp_dist.data.walk import images_under
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import TableSource

# In the order of a row's cells.
USUAL_HEADERS = {
    "path": ("path", "file_path", "image_path", "file_name", "file", "image"),
    "md5": ("md5",),
    "id": ("id", "post_id"),
    "tags": ("tag_string", "tags", "labels", "tag", "label", "keywords", "caption", "text"),
    "parent": ("parent_id", "parent"),
    "deleted": ("is_deleted", "deleted"),
}

_YES = frozenset({"t", "true", "1", "1.0", "y", "yes", "x"})
_NO = frozenset({"f", "false", "0", "0.0", "n", "no"})
_NOTHING = frozenset({"", "none", "null", "nan", "na", "n/a", "\\n", "-"})


class _Post(NamedTuple):
    line: int
    images: list[int]
    tags: str | tuple[str, ...]  # Text is still to be split in the table's style.
    id: str | None
    parent: str | None
    deleted: bool


def rows_of(source: TableSource) -> Rows:
    named = source.columns.model_dump(exclude_none=True)
    columns = {
        role: (named[role],) if role in named else [name for name in usual if name not in named.values()] or [role]
        for role, usual in USUAL_HEADERS.items()
    }
    required = [["path", "md5", "id"], ["tags"], *([role] for role in named if role != "tags")]
    return Rows(source.path, columns, required, last="tags", cure='Name other columns under "columns".')


def read(source: TableSource, tag_names: Sequence[str]) -> Listing:
    root = source.images or source.path.parent
    rows = rows_of(source)
    cells = iter(rows)  # Finds the header, so that a wrong table is refused before the walk.
    folders, skipped = images_under(root, tag_names)
    unlabelled = [Entry(f.prefix + name, size, mtime, None) for f in folders for name, size, mtime in f.images]
    listing = Listing(root, skipped=skipped)
    posts = _posts(rows, cells, Lookup(root, [entry.path for entry in unlabelled]), listing)
    if not posts:
        raise InputError(
            f"no row of {source.path} names an image in {root}, such as {unlabelled[0].path}. "
            'Set "images" to the folder that the rows refer to; its disk may be unmounted.'
        )
    style = _style(source, rows, posts, tag_names, listing)

    entries: dict[int, Entry] = {}
    for post in posts:
        if post.deleted:
            continue
        own = labels.split(post.tags, style) if isinstance(post.tags, str) else post.tags
        # The ids of two tables have nothing to do with each other.
        identity, parent = (number and f"{source.path}#{number}" for number in (post.id, post.parent))
        for index in post.images:
            earlier = entries.get(index, unlabelled[index])
            merged = tuple(dict.fromkeys(earlier.labels + own)) if earlier.labels else own
            entries[index] = Entry(*earlier[:3], merged or None, (), earlier.post or identity, earlier.parent or parent)
    deleted = {index for post in posts if post.deleted for index in post.images}.difference(entries)
    if deleted:
        skipped["deleted posts"] = len(deleted)
    if not any(entry.labels for entry in entries.values()):
        raise InputError(
            f"{source.path}: every row that has an image is deleted or has no labels. "
            'Export it again, or name the column of labels under "columns".'
        )
    listing.entries = [entries.get(index, entry) for index, entry in enumerate(unlabelled) if index not in deleted]
    return listing


def _posts(rows: Rows, cells: Iterator[tuple[Any, ...]], lookup: Lookup, listing: Listing) -> list[_Post]:
    """The rows that have an image. The others may be millions, so they cost as little as can be."""
    posts, absent = [], 0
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
                tags = _tags(tags, rows, lookup)
                posts.append(_Post(rows.line, images, tags, _id(number), _id(parent), _is_deleted(deleted, rows)))
            else:
                absent += 1
    except Ambiguous as fault:
        raise rows.error(str(fault)) from None
    if absent:
        listing.skipped["rows without an image"] = absent
    return posts


def _style(source: TableSource, rows: Rows, posts: list[_Post], tag_names: Sequence[str], listing: Listing) -> str:
    if source.style != "auto":
        return source.style
    texts = {f"line {post.line}": post.tags for post in posts if isinstance(post.tags, str)}
    if rows.headers.get("tags", "").lower() == "tag_string" and not any(", " in text for text in texts.values()):
        return "spaces"
    style, doubts = labels.detect_style(texts, tag_names)
    listing.warnings += [f"{source.path}: {doubt}" for doubt in doubts]
    return style


def _tags(cell: Any, rows: Rows, lookup: Lookup) -> str | tuple[str, ...]:
    if not isinstance(cell, str):
        return labels.distinct(_names(cell))
    text = cell.strip()
    if rows.delimiter and "\n" in text:
        swallowed = (other.strip('"') for line in text.split("\n")[1:] for other in line.split(rows.delimiter))
        if any("." in other and lookup.by_path(other) for other in swallowed):
            raise rows.error("a quote opens in this row and takes in the next one. Close it.")
    if text.startswith(("['", '["', "[]")) and text.endswith("]"):  # How pandas writes a list.
        try:
            return labels.distinct(_names(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise rows.error(f"the list {text[:80]} cannot be read. Write its labels with commas between.") from None
    return text


def _names(value: Any) -> Iterator[str]:
    """The labels in a list of names, in Danbooru's list of objects, or in e621's lists by category."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += [value["name"]] if "name" in value else reversed(value.values())
        elif isinstance(value, list):
            waiting += reversed(value)
        elif value is not None:
            yield str(value)


def _id(cell: Any) -> str | None:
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
