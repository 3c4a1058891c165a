"""The recipes that a tag tries. docs/quality.md describes the default ones."""

from typing import Any

from jtp_dist.manifest.settings import STARTS, Recipe, Tag

_NO_START = dict.fromkeys(STARTS)
_EVEN: dict[str, Any] = {"solve": True, "query": "even", "max_epochs": 0}
_QUERY_STEPS: dict[str, Any] = {
    "solve": True,
    "optimizer": "adamw",
    "lr": 0.05,
    "relative_lr": True,
    "query_lr": 0.07,
    "beta2": 0.99,
    "weight_decay": 0,
    "warmup_steps": 0,
    "decay_fraction": 0,
    "ema_decay": 0.99,
    "max_steps": 300,
}


def recipes_of(tag: Tag) -> list[Recipe]:
    """The recipe as written and then the tag's own `candidates`, or else the default ones. No recipe appears twice."""
    written = tag.model_dump(include=set(Recipe.model_fields))
    if tag.candidates is None:
        return _default_recipes(Recipe.model_validate(written))
    recipes = []
    for own in ({}, *(candidate.model_dump(exclude_unset=True) for candidate in tag.candidates)):
        replaces_start = "query" in own or any(own.get(start) is not None for start in STARTS)
        recipes.append(Recipe.model_validate(written | (_NO_START if replaces_start else {}) | own))
    return list(dict.fromkeys(recipes))


def _default_recipes(written: Recipe) -> list[Recipe]:
    """The single-tag trainer's own recipe is not among them, since it does not win. A recipe that the user wrote is."""
    stepped = _QUERY_STEPS | {"max_epochs": written.max_epochs}
    recipes = [Recipe(**_EVEN), Recipe(**stepped, query="even")]
    changed = written.model_dump(exclude={"max_epochs", "patience"}, exclude_defaults=True)
    if start := {key: value for key, value in changed.items() if key in STARTS}:
        recipes.append(Recipe(**stepped, **start))
    return list(dict.fromkeys([written, *recipes] if changed else recipes))


def can_skip_validation(tag: Tag) -> bool:
    """Whether left-out scores alone can judge the tag, which takes the default candidates and the library sample."""
    return tag.candidates is None and tag.library_negatives > 0
