"""The keys under which finished work is stored. No key covers a path, a rank or the world size."""

import re
import unicodedata
from dataclasses import asdict
from typing import Any

from jtp_dist.images.decoder import PREPROCESSING_VERSION, Preprocessing
from jtp_dist.manifest.settings import Recipe, Tag
from jtp_dist.storage.documents import FrozenModel, digest

# Raise it when the same inputs would train another head.
TRAINER_VERSION = 5


def feature_key(trunk: str, trunk_heads: int, preprocessing: Preprocessing, cache_tag: str) -> str:
    return digest(trunk, trunk_heads, asdict(preprocessing), PREPROCESSING_VERSION, cache_tag)


class TagInputs(FrozenModel):
    """All that a head depends on, in pieces, so that a summary can say which piece changed."""

    trainer: int
    features: str
    pool: str
    start: str
    images: str
    settings: str
    bits: int = 16  # The key is older than this field, so 16 stays out of it.
    absent_labels: str = ""  # A digest of what is known of them, unless each is a no.

    @property
    def key(self) -> str:
        return digest(self.model_dump(exclude_defaults=True))

    def changes_since(self, earlier: "TagInputs") -> list[str]:
        """In words, apart from the images and the settings, of which a plan can say more."""
        if self.trainer != earlier.trainer and self.features == earlier.features:
            return ["the trainer is a new version"]
        words = {
            "features": "the features changed (the base, max_seqlen or cache.tag)",
            "pool": "the base's pool changed",
            "start": "its starting weights changed",
        }
        changes = [text for name, text in words.items() if getattr(self, name) != getattr(earlier, name)]
        return [*changes, "cache.bits was raised"] if self.bits > earlier.bits else changes


def tag_inputs(
    tag: Tag, recipes: list[Recipe], starts: list[Any], features: str, pool: str, images: str, bits: int, absent: str
) -> TagInputs:
    """`starts` names each recipe's starting weights by content, and `images` is the digest of the tag's split."""
    # Defaults are left out, so that a setting added later changes no key. A changed default raises TRAINER_VERSION.
    own = [recipe.model_dump(exclude={"init_from_file"}, exclude_defaults=True) for recipe in recipes]
    shared = tag.model_dump(
        include={"name", "seed", "batch", "accumulate", "precision", "resume", "prevalence"}, exclude_defaults=True
    )
    if tag.library_negatives:  # It then sets the ratio within an epoch, and no longer only which images there are.
        shared["negatives_per_positive"] = tag.negatives_per_positive
    return TagInputs(
        trainer=TRAINER_VERSION,
        features=features,
        pool=pool,
        start=digest(starts),
        images=images,
        settings=digest(own, shared),
        bits=bits,
        absent_labels=absent,
    )


def slug(tag: str) -> str:
    """A file name for a tag. No two tags share one, even on a disk that ignores case or accents."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_()-]{0,79}", tag) and "--" not in tag and not _RESERVED.fullmatch(tag):
        return tag
    plain = unicodedata.normalize("NFKD", tag).encode("ascii", "ignore").decode().lower()
    return f"{re.sub(r'[^a-z0-9()]+', '_', plain).strip('_')[:48] or 'tag'}--{digest(tag)[:12]}"


_RESERVED = re.compile(r"con|prn|aux|nul|com\d|lpt\d")  # Windows, where clients run too, cannot open these.
