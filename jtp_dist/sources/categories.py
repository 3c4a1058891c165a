"""The categories of tags, from a booru's list of its tags."""

from collections.abc import Collection
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.sources.tables.rows import Rows
from jtp_dist.storage.decoding import fold

_E621_CATEGORIES = {1: "artist", 3: "copyright", 4: "character", 5: "species", 7: "meta", 8: "lore"}
_DANBOORU_CATEGORIES = {1: "artist", 3: "copyright", 4: "character", 5: "meta"}


def _tag_rows(path: Path) -> Rows:
    return Rows(path, {"name": ("name",), "category": ("category",)}, required=[["name"], ["category"]])


def lists_tags(path: Path) -> bool:
    if not path.name.lower().startswith("tags"):
        return False
    try:
        return any(str(category).isdigit() for _, category in _tag_rows(path))
    except InputError:
        return False


def read_categories(tag_table: Path | None, labels: Collection[str]) -> dict[str, str]:
    """Return the category of each of `labels` that the booru's table has, unless that is "general"."""
    if tag_table is None:
        return {}
    rows = _tag_rows(tag_table)
    # Not `normalise`, which would remember a million names, and take `artist:fox` for `fox`.
    named = ((fold(str(name)).strip(), category) for name, category in rows)
    numbers = {name: _number(category, rows) for name, category in named if name in labels or name == "highres"}
    # The sites differ from 5 on, which is Danbooru's meta. Only it deprecates tags, and only its lists have `highres`.
    is_danbooru = "is_deprecated" in rows.other_headers or numbers.get("highres") == 5
    names = _DANBOORU_CATEGORIES if is_danbooru else _E621_CATEGORIES
    return {label: names[number] for label, number in numbers.items() if number in names and label in labels}


def _number(category: object, rows: Rows) -> int:
    try:
        return int(float(str(category or 0)))
    except (ValueError, OverflowError):
        raise rows.error(f'the category "{category!s:.80}" is not a number. Export the list of tags again.') from None
