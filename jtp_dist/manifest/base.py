"""The base class of all settings, in its own module because both the source kinds and `Manifest` import it."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """An immutable section of a manifest, in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
