"""A tag's or a recipe's settings inside a stored file.

They are stored as plain values, so that a later change to the manifest's limits cannot make an old file unreadable.
"""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, ValidationError

from jtp_dist.manifest.settings import Recipe, Tag
from jtp_dist.storage.documents import newer_field

R = TypeVar("R", bound=Recipe)


def _has_known_keys(settings: dict[str, Any]) -> dict[str, Any]:
    if unknown := settings.keys() - Tag.model_fields.keys():
        raise ValueError(f'the setting "{min(unknown)}" is unknown')
    return settings


SavedSettings = Annotated[dict[str, Any], AfterValidator(_has_known_keys)]


def restore(model: type[R], settings: SavedSettings) -> R:
    """The settings as the trainer takes them."""
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise newer_field("the plan", error) from None
