"""The recipes that a tag tries. docs/quality.md shows how the default ones were chosen."""

from typing import Any

from jtp_dist.manifest.settings import STARTS, Recipe, Tag

_NO_START = dict.fromkeys(STARTS)
DEFAULT_CANDIDATES: tuple[dict[str, Any], ...] = (
    {"solve": True, "query": "even"},
    {"solve": True, "query": "seeking"},
    {"solve": True, "init_from_rank": 1},
)


def recipes_of(tag: Tag) -> list[Recipe]:
    """The recipe as written, then each candidate that differs from those before it."""
    written = tag.model_dump(include=set(Recipe.model_fields))
    if tag.candidates is not None:
        overrides = [candidate.model_dump(exclude_unset=True) for candidate in tag.candidates]
    elif any(written[start] is not None for start in STARTS):  # The user's own start stands in for a ranked one.
        overrides = [{"solve": True} if own.get("init_from_rank") else own for own in DEFAULT_CANDIDATES]
    else:
        overrides = list(DEFAULT_CANDIDATES)
    recipes = []
    for own in ({}, *overrides):
        replaces_start = "query" in own or any(own.get(start) is not None for start in STARTS)
        recipes.append(Recipe.model_validate(written | (_NO_START if replaces_start else {}) | own))
    return list(dict.fromkeys(recipes))
