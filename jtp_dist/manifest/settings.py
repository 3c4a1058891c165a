"""Every key of a manifest, with its type, limits and default. docs/manifest.md describes them."""

import fnmatch
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator

from jtp_dist.sources import KINDS
from jtp_dist.sources.base import Source
from jtp_dist.sources.labels import NAMESPACES, normalise
from jtp_dist.storage.documents import Settings

MAX_TAGS = 50_000  # Named and by rule together. The published bases have under 10,000.

Category = Literal["general", "artist", "copyright", "character", "species", "meta", "lore"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
# A manifest's numbers arrive as text, which pydantic does not convert for a Literal.
Bits = Annotated[Literal[16, 8, 4], BeforeValidator(lambda bits: int(bits) if str(bits).isdecimal() else bits)]

if TYPE_CHECKING:
    AnySource = Source
else:
    AnySource = Annotated[Union[KINDS], Field(discriminator="kind")]  # noqa: UP007


class CacheSettings(Settings):
    """How features are extracted, and where they are cached."""

    max_seqlen: int = Field(default=1024, ge=64, le=2048)
    bits: Bits = 8
    path: Path | None = None
    tag: str = ""
    batch: int | None = Field(default=None, ge=1)
    workers: int = Field(default=-1, ge=-1)


class TrainSettings(Settings):
    """How training uses the machine. None of these settings changes a head, apart from rounding."""

    memory: Annotated[ByteSize, Field(gt=0)] | None = None
    pack: int | None = Field(default=None, ge=1)
    backend: Literal["auto", "torch", "triton"] = "auto"


class ReportSettings(Settings):
    thumbnails: bool = True


class About(Settings):
    """What the extensions and the model card say of their maker."""

    title: str | None = None
    author: str | None = None
    license: str | None = None


class Recipe(Settings):
    """How one head is initialised and optimised. A candidate may override any of these settings."""

    init_from_tag: str | None = None
    init_from_file: Path | None = None
    init_from_rank: int | None = Field(default=None, ge=1, le=16)
    query: Literal["random", "even", "seeking", "detector"] = "random"
    sharpness: float = Field(default=1.2, gt=0)
    solve: bool = False
    penalty: float | None = Field(default=None, gt=0)
    optimizer: Literal["schedulefree", "adamw"] = "schedulefree"
    lr: float = Field(default=1e-4, gt=0)
    relative_lr: bool = False
    query_lr: float | None = Field(default=None, gt=0)
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    beta1_c: float = Field(default=200, ge=0)
    weight_decay: float = Field(default=0.01, ge=0)
    weight_decay_end: float = Field(default=0, ge=0)
    warmup_steps: int = Field(default=20, ge=0)
    decay_fraction: float = Field(default=0.2, ge=0, le=1)
    grad_clip: float | None = Field(default=None, ge=0)
    ema_decay: Fraction | None = None
    max_epochs: int = Field(default=20, ge=0)
    max_steps: int | None = Field(default=None, ge=1)
    patience: int = Field(default=5, ge=0)

    @model_validator(mode="after")
    def _one_start(self) -> "Recipe":
        given = [key for key in STARTS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} exclude each other; keep one")
        if self.max_epochs == 0 and not self.solve:
            raise ValueError("max_epochs is 0, so nothing would be trained; raise it, or set solve")
        return self

    @property
    def starts_even(self) -> bool:
        return self.query == "even" and not self.has_start

    @property
    def has_start(self) -> bool:
        return any(getattr(self, key) is not None for key in STARTS)

    @property
    def start_sees_labels(self) -> bool:
        """A file may well hold an earlier head of this very tag."""
        return self.query in ("seeking", "detector") or bool(self.init_from_rank or self.init_from_file)


STARTS = ("init_from_tag", "init_from_file", "init_from_rank")


class TagSettings(Recipe):
    """What `defaults` may hold: every setting of a tag but its name."""

    category: Category = "general"
    implies: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    hard_negatives: tuple[str, ...] = ()
    negatives_per_positive: float = Field(default=2, gt=0)
    library_negatives: int = Field(default=5000, ge=0)
    prevalence: float | None = Field(default=None, ge=1e-6, lt=1)
    threshold: float | None = Field(default=None, gt=0, lt=1)
    min_precision: float | None = Field(default=None, gt=0, le=1)
    max_positives: int | None = Field(default=2000, ge=1)
    validation_samples: int = Field(default=20, ge=1)
    validation_fraction: Fraction = 0.1
    test_fraction: Fraction = 0
    test_negatives_per_positive: float | None = Field(default=None, gt=0)
    seed: int = Field(default=3407, ge=0, lt=2**63)
    batch: int = Field(default=16, ge=1)
    accumulate: int = Field(default=1, ge=1)
    precision: Precision = "auto"
    candidates: tuple[Recipe, ...] | None = None
    checkpoint_interval: int = Field(default=0, ge=0)
    validation_thresholds: int = Field(default=99, ge=1, le=9999)
    force: bool = False
    gate: bool = True
    retrain_after: float = Field(default=0.01, ge=0)
    pin: int | None = Field(default=None, ge=1)
    resume: bool = False

    @field_validator("implies", "positive", "ignore", "hard_negatives", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("implies")
    @classmethod
    def _implies_are_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({_exportable(name) for name in names}))

    @model_validator(mode="after")
    def _some_left_to_train(self) -> "TagSettings":
        if self.validation_fraction + self.test_fraction >= 1:
            raise ValueError("validation_fraction and test_fraction leave nothing to train on; lower them")
        return self

    @model_validator(mode="after")
    def _one_way_to_a_threshold(self) -> "TagSettings":
        if self.threshold is not None and self.min_precision is not None:
            raise ValueError("threshold and min_precision exclude each other; keep one")
        return self


class Tag(TagSettings):
    """One tag to train, with all of its settings."""

    name: str

    @field_validator("name")
    @classmethod
    def _name_is_exportable(cls, name: str) -> str:
        return _exportable(name)


class TagRule(TagSettings):
    """An entry of `tags` that makes a tag, with these settings, of each label that fits it."""

    match: tuple[str, ...] = Field(min_length=1)
    min_images: int = Field(default=1, ge=1)
    exclude: tuple[str, ...] = ()
    built_in: bool = False

    @field_validator("match", "exclude", mode="before")
    @classmethod
    def _patterns_can_match(cls, value: Any) -> Any:
        patterns = (value,) if isinstance(value, str) else value
        for pattern in patterns:
            namespace, _, rest = pattern.lower().partition(":")
            if namespace in NAMESPACES and rest.strip().startswith(("*", "?", "[")):
                raise ValueError(f'labels are read without the prefix "{namespace}:", so "{pattern}" cannot find them')
        return patterns

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        match, exclude = (
            "|".join(fnmatch.translate(normalise(pattern)) for pattern in patterns)
            for patterns in (self.match, self.exclude)
        )
        return re.compile(f"(?!{exclude})(?:{match})" if exclude else match)

    @cached_property
    def _template(self) -> Tag:
        given = self.model_fields_set & TagSettings.model_fields.keys()
        return Tag(name="template", **{key: getattr(self, key) for key in given})

    def fits(self, label: str, built_in: bool) -> bool:
        """Whether the rule takes this normalised label, if enough images have it."""
        return (self.built_in or not built_in) and self._pattern.match(label) is not None

    def tag(self, name: str) -> Tag:
        """Raises ValueError if no tag can have this name."""
        implies = tuple(implied for implied in self.implies if implied != name)
        return self._template.model_copy(update={"name": _exportable(name), "implies": implies})


def _exportable(name: str) -> str:
    """Return a tag's name as exported. The clients split lists of tags at whitespace, and refuse a backslash."""
    name = "_".join(name.split())
    if not name or "\\" in name or any(ord(letter) < 32 or 0xD800 <= ord(letter) <= 0xDFFF for letter in name):
        raise ValueError(f"{name!r} cannot be a tag: a tag is not empty, and has no backslash or control character")
    return name


class Manifest(Settings):
    """The settings of a job. Paths are absolute, and `defaults` are already merged into `tags`."""

    model: str
    workspace: Path
    about: About = About()
    sources: tuple[AnySource, ...] = Field(min_length=1)
    aliases: Path | None = None
    implications: Path | None = None
    categories: Path | None = None  # A booru's list of tags, for the tags of rules that set no category.
    corrections: Path | None = None
    cache: CacheSettings = CacheSettings()
    train: TrainSettings = TrainSettings()
    report: ReportSettings = ReportSettings()
    defaults: TagSettings = TagSettings()
    tags: tuple[Tag, ...]  # The named entries of the key `tags`.
    rules: tuple[TagRule, ...] = ()  # Its other entries.

    @model_validator(mode="after")
    def _has_a_tag(self) -> "Manifest":
        if not self.tags and not self.rules:
            raise ValueError("a manifest needs a tag or a rule")
        return self
