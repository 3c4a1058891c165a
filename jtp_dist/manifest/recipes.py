"""The recipes that a tag tries. docs/quality.md describes the default ones."""

from collections.abc import Callable, Sequence

from jtp_dist.manifest.settings import STARTS, Recipe, Tag

_NO_START = dict.fromkeys(STARTS)
_DEFAULT_RECIPES = (
    Recipe(solve=True, max_epochs=0, query="even"),
    Recipe(solve=True, max_epochs=0, query="detector", sharpness=0.4, penalty=0.2),
    Recipe(solve=True, max_epochs=0, query="detector"),
)
_FOR_STEPS = (
    *("batch", "accumulate", "checkpoint_interval", "resume", "max_steps", "patience"),
    *("optimizer", "lr", "relative_lr", "query_lr", "beta1", "beta2", "weight_decay", "warmup_steps"),
    *("grad_clip", "ema_decay"),
)
# Settings that only some recipes use: what such a recipe does, and how to tell one.
_USED_ONLY_BY: list[tuple[Sequence[str], str, Callable[[Recipe], object]]] = [
    (_FOR_STEPS, "takes steps", lambda recipe: recipe.max_epochs),
    (("beta1_c",), "steps with schedulefree", lambda recipe: recipe.max_epochs and recipe.optimizer == "schedulefree"),
    (
        ("weight_decay_end", "decay_fraction"),
        "steps with adamw",
        lambda recipe: recipe.max_epochs and recipe.optimizer == "adamw",
    ),
    (("penalty",), "is solved with it", lambda recipe: recipe.solve),
    (("query",), "starts without an init_from_ key", lambda recipe: not recipe.has_start),
    (("sharpness",), "starts from query: detector", lambda recipe: recipe.query == "detector" and not recipe.has_start),
    (("resume",), "has an init_from_file", lambda recipe: recipe.init_from_file),
]


def recipes_of(tag: Tag) -> list[Recipe]:
    """The tag's own recipes, and then the default ones unless it lists `candidates`. No recipe appears twice."""
    defaults = _DEFAULT_RECIPES if tag.candidates is None else ()
    return list(dict.fromkeys([*_own_recipes(tag), *defaults]))


def _own_recipes(tag: Tag) -> list[Recipe]:
    """The recipe as written, if the tag writes any of its keys or lists `candidates`, and then those candidates."""
    if tag.candidates is None and tag.model_fields_set.isdisjoint(Recipe.model_fields):
        return []
    written = tag.model_dump(include=set(Recipe.model_fields))
    recipes = []
    for own in ({}, *(candidate.model_dump(exclude_unset=True) for candidate in tag.candidates or ())):
        replaces_start = "query" in own or any(own.get(start) is not None for start in STARTS)
        recipes.append(Recipe.model_validate(written | (_NO_START if replaces_start else {}) | own))
    return recipes


def takes_steps(tag: Tag) -> bool:
    return any(recipe.max_epochs for recipe in _own_recipes(tag))


def needs_validation(tag: Tag) -> bool:
    """Whether one of the tag's own recipes learns its query from the labels, which left-out scores cannot judge."""
    return any(recipe.max_epochs or recipe.start_sees_labels for recipe in _own_recipes(tag))


def unused_settings(tag: Tag) -> list[str]:
    """A sentence for each group of the tag's settings that none of its recipes uses."""
    written = tag.model_fields_set.union(*(candidate.model_fields_set for candidate in tag.candidates or ()))
    recipes = _own_recipes(tag)
    warnings = []
    for keys, what, uses in _USED_ONLY_BY:
        if (unused := [key for key in keys if key in written]) and not any(map(uses, recipes)):
            written -= set(unused)
            warnings.append(f"nothing uses {' or '.join(unused)}, since no recipe of the tag {what}")
    return warnings


def can_skip_validation(tag: Tag) -> bool:
    """Whether left-out scores alone can judge the tag, which takes the default candidates and the library sample."""
    return tag.candidates is None and tag.library_negatives > 0
