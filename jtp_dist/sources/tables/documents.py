"""Find the records in a table that is one JSON document."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from jtp_dist.sources import nested
from jtp_dist.sources.tables.roles import Roles, has_all


def records_of(document: Any, roles: Roles) -> Iterable[Any]:
    """Return the records of a list, of an object that wraps one, of columns, or of an object keyed by image."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        return _joined(document, roles)
    if "classes" in document and isinstance(document.get("labels"), dict):  # FiftyOne's labels.json.
        names = document["classes"] if isinstance(document["classes"], list) else ()
        return (
            _keyed(key, [nested.with_class_names(value, names)], roles) for key, value in document["labels"].items()
        )
    if roles.is_record(document):
        return [document]
    if has_all(roles.find(list(document)), roles.required):  # pandas writes a column under each key.
        columns = {key: dict(enumerate(cells)) if isinstance(cells, list) else cells for key, cells in document.items()}
        columns = {key: cells for key, cells in columns.items() if isinstance(cells, dict)}
        numbers = dict.fromkeys(chain.from_iterable(columns.values()))
        return ({key: cells.get(number) for key, cells in columns.items()} for number in numbers)
    # A list of Danbooru's tags has objects with an id too, but under the name of an image.
    lists = [value for key, value in document.items() if key.isalpha() and key.islower() and isinstance(value, list)]
    if lists := [value for value in lists if value and roles.is_record(value[0])]:
        return max(lists, key=len)
    return (_keyed(key, value, roles) for key, value in document.items())


def unwrapped(record: dict[str, Any], roles: Roles) -> Iterable[dict[str, Any]]:
    """Return the records in an API's answer, such as `{"posts": [...]}`, or else the record itself."""
    if len(record) == 1:
        (value,) = record.values()
        inner = value if isinstance(value, list) else [value]
        if all(isinstance(each, dict) for each in inner) and all(map(roles.is_record, inner[:1])):
            return inner
    return [record]


def _keyed(key: str, value: Any, roles: Roles) -> dict[str, Any]:
    """Make a record in which `key` has the first role, unless `value` has that role itself."""
    role, names = next(iter(roles.columns.items()))
    if not isinstance(value, dict) or all(isinstance(cell, list) for cell in value.values()):
        has_roles = isinstance(value, dict) and roles.find(list(value))
        value = value if has_roles else {roles.columns[roles.last or role][0]: value}
    return value if role in roles.find(list(roles.fields(value))) else {names[0]: key} | value


def _joined(document: dict[str, Any], roles: Roles) -> Iterator[dict[str, Any]]:
    """Yield a record for each image of COCO's format, whose annotations name images and categories by their ids."""
    try:
        names = {category["id"]: category["name"] for category in document["categories"]}
        labels: dict[Any, list[Any]] = {image["id"]: [] for image in document["images"]}
        for each in document["annotations"]:
            labels[each["image_id"]].append({"name": names[each["category_id"]], "score": each.get("score")})
        for image in document["images"]:
            yield _keyed(image["file_name"], labels[image["id"]], roles)
    except (KeyError, TypeError) as error:
        raise nested.BrokenList(
            f"this looks like COCO's format, but a key or an id is missing ({error!s:.80}). Export it again."
        ) from None
