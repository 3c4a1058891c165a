"""The recipes that a tag tries. docs/quality.md describes the default ones."""

from typing import Any

from jtp_dist.manifest.settings import STARTS, Recipe, Tag

_NO_START = dict.fromkeys(STARTS)
_SOLVED: dict[str, Any] = {"solve": True, "max_epochs": 0}
_QUERY_STEPS: dict[str, Any] = {
    "solve": True,
    "optimizer": "adamw",
    "lr": 0.03,
    "relative_lr": True,
    "query_lr": 0.04,
    "beta2": 0.99,
    "weight_decay": 0,
    "warmup_steps": 0,
    "decay_fraction": 0,
    "ema_decay": 0.99,
    "max_steps": 120,
}


def recipes_of(tag: Tag) -> list[Recipe]:
    """The recipe as written and then the tag's own `candidates`, or else the default ones. No recipe appears twice."""
    written = tag.model_dump(include=set(Recipe.model_fields))
    if tag.candidates is None:
        return _default_recipes(Recipe.model_validate(written), wants_epochs=bool(tag.checkpoint_interval))
    recipes = []
    for own in ({}, *(candidate.model_dump(exclude_unset=True) for candidate in tag.candidates)):
        replaces_start = "query" in own or any(own.get(start) is not None for start in STARTS)
        recipes.append(Recipe.model_validate(written | (_NO_START if replaces_start else {}) | own))
    return list(dict.fromkeys(recipes))


def _default_recipes(written: Recipe, wants_epochs: bool) -> list[Recipe]:
    """Three solves. Steps gain nothing over them, so they are taken only for a tag whose settings speak of steps."""
    recipes = [
        Recipe(**_SOLVED, query="even"),
        Recipe(**_SOLVED, query="detector", sharpness=0.4, penalty=0.2),
        Recipe(**_SOLVED, query="detector"),
    ]
    changed = written.model_dump(exclude={"max_epochs", "patience"}, exclude_defaults=True)
    if written.max_epochs and (wants_epochs or written != Recipe()):
        start = {key: value for key, value in changed.items() if key in STARTS} or {"query": "detector"}
        recipes.append(Recipe(**_QUERY_STEPS, max_epochs=written.max_epochs, **start))
    return list(dict.fromkeys([written, *recipes] if changed else recipes))


def can_skip_validation(tag: Tag) -> bool:
    """Whether left-out scores alone can judge the tag, which takes the default candidates and the library sample."""
    return tag.candidates is None and tag.library_negatives > 0
