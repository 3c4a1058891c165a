"""report.json. docs/formats.md describes each field."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import ValidationError, model_validator

from jtp_dist.errors import Damaged
from jtp_dist.metrics import Interval
from jtp_dist.runtime.phases import PHASES
from jtp_dist.storage import files
from jtp_dist.storage.documents import FrozenModel, newer_field, refuse_newer
from jtp_dist.workspace.checkpoints import Counts

FORMAT = 1
Status = Literal["promoted", "unchanged", "held", "weak", "failed"]
# Why the served head is served: it is the newest, a newer one was held, a rollback restored it, or it is pinned.
Standing = Literal["newest", "held", "restored", "pinned"]
# What the figures rest on: absent labels that are known to be no, an estimate of the missing ones, or audit answers.
Basis = Literal["labels", "estimate", "audit"]
HISTORY_METRICS = {"precision", "recall", "average_precision", "cti"}


class Metrics(FrozenModel):
    """What to expect of a head in the library, at its threshold, with 95% intervals. Without a head, each is None."""

    precision: float | None = None
    recall: float | None = None
    conclusive: bool | None = None  # False if the sample is too small to tell the precision.
    measured: Counts | None = None  # The images that the metrics come from.
    threshold: float | None = None
    average_precision: float | None = None
    cti: float | None = None
    loss: float | None = None
    precision_interval: Interval | None = None
    recall_interval: Interval | None = None
    false_positive_rate: float | None = None
    false_positive_rate_interval: Interval | None = None
    prevalence: float | None = None
    labelled_share: float | None = None  # The estimated share of the tag's images that have its label.
    labelled_share_interval: Interval | None = None
    audited: int = 0  # The audit answers behind the figures.
    basis: Basis | None = None


class MetricsChange(FrozenModel):
    """A tag's metrics less those of the head that it replaces, or of the same head in the release before."""

    cti: float
    average_precision: float


def signed(change: float) -> str:
    """A change for people. One that rounds to nothing has no sign."""
    return f"{change:+.2f}" if round(change, 2) else "0.00"


class HistoryEntry(FrozenModel):
    """A head's metrics, from the release in which it began to be served."""

    release: int
    head: str  # Its tag key.
    precision: float
    recall: float
    average_precision: float
    cti: float


class TagReport(Metrics):
    """The counts and metrics describe the tag's head, which is in `extension` unless it is weak."""

    status: Status
    reason: str | None = None  # Why it was held, is weak or failed.
    why: str | None = None  # Why it was trained or rolled back, or how its figures moved without that.
    failed_in: int | None = None  # The earlier release in which it failed, if this one did not try it again.
    part: int | None = None
    steps: int = 0
    extension: str | None = None
    client_threshold: float | None = None  # What a client takes from the extension. None if it never gives the tag.
    built_in: bool = False  # Whether the base has the tag. A client then keeps the base's threshold.
    train: Counts = Counts()
    validation: Counts = Counts()
    test: Counts = Counts()
    measured_on: Literal["validation", "test"] | None = None
    epoch: int | None = None
    start: str | None = None
    seconds: float = 0.0  # Of training for this release: an even share of its pack's.
    change: MetricsChange | None = None
    standing: Standing | None = None
    head_release: int | None = None  # The release that first published the served head.
    head_reason: str | None = None  # Why that head is served.
    waiting: int = 0  # Changes to its positives since its last training.
    history: list[HistoryEntry] = []
    warnings: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _without_precision_at_prevalence(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """The reports of formats 1 and 3 have two such fields, which nothing reads."""
        return {name: value for name, value in stored.items() if not name.startswith("precision_at_prevalence")}

    @property
    def has_head(self) -> bool:
        return self.measured_on is not None

    @property
    def has_just_failed(self) -> bool:
        return self.status == "failed" and self.failed_in is None

    @property
    def is_news(self) -> bool:
        """Whether something happened to the tag in this release. The statuses weak and failed outlast their nights."""
        if self.status == "unchanged":
            return self.change is not None
        return self.status in ("promoted", "held") or self.has_just_failed or self.why is not None

    @property
    def badge(self) -> str:
        """The status for people, who should not read a restored, pinned, held or adjusted head as new or unchanged."""
        if self.status in ("failed", "weak"):
            return self.status
        if self.status == "unchanged" and self.change:
            return "adjusted"
        return self.status if self.standing in (None, "newest") else str(self.standing)

    @property
    def problem(self) -> str | None:
        """Why the tag is failed, weak or held, on every night for which that lasts."""
        if self.failed_in:
            return f"{str(self.reason).rstrip('.')} (in release {self.failed_in}, and not tried since)"
        return self.reason or (self.head_reason if self.standing == "held" else None)


class BadImage(FrozenModel):
    path: str
    reason: str


class Images(FrozenModel):
    total: int = 0
    cached: int = 0
    extracted: int = 0
    rejected: list[BadImage] = []
    lacking: list[BadImage] = []  # Changed, gone or unreadable since the plan.
    blank: list[str] = []
    skipped: dict[str, int] = {}


def add_phases(*timed: Mapping[Any, float]) -> dict[str, float]:
    """The total seconds of each phase that occurs, in the order of a run."""
    occurring = (phase for phase in PHASES if any(phase in seconds for seconds in timed))
    return {phase: round(sum(seconds.get(phase, 0) for seconds in timed), 3) for phase in occurring}


class PartReport(FrozenModel):
    extracted: int
    seconds: float
    extract_seconds: float
    train_seconds: float
    error: str | None = None
    phases: dict[str, float] = {}  # Seconds. Those of threads add up, so they may exceed `seconds`.
    device: str | None = None  # None for a part without work.
    dtype: str | None = None
    backend: str | None = None  # Of the pool's attention. None for a part that trained nothing.


class Report(FrozenModel):
    format: int = FORMAT
    plan: str | None = None  # None after a rollback.
    release: int = 0
    time: str = ""
    base: str = ""
    images: Images = Images()
    parts: list[PartReport] = []
    tags: dict[str, TagReport] = {}
    removed: list[str] = []  # Tags that the release before served, and this one does not.
    plan_seconds: float = 0.0
    gather_seconds: float = 0.0  # Up to the report itself.
    warnings: list[str] = []

    @property
    def failed(self) -> list[str]:
        """The tags that failed in this release's own run."""
        return [name for name, tag in self.tags.items() if tag.has_just_failed]

    @property
    def means(self) -> dict[str, float]:
        """The served heads' mean precision, recall and average precision. It is empty without a head."""
        served = [tag for tag in self.tags.values() if tag.extension]
        names = ("precision", "recall", "average_precision") if served else ()
        return {name: fmean(getattr(tag, name) for tag in served) for name in names}

    @property
    def phases(self) -> dict[str, float]:
        """The seconds of each phase, over all parts."""
        return add_phases(*(part.phases for part in self.parts))

    def dumps(self) -> bytes:
        return json.dumps(self.model_dump()).encode() + b"\n"

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            document = json.loads(files.read_bytes(path))
            refuse_newer(document["format"], FORMAT, path)
            return cls.model_validate(document)
        except ValidationError as error:
            if all(fault["type"] in ("extra_forbidden", "literal_error") for fault in error.errors()):
                raise newer_field(path, error) from None
        except (ValueError, KeyError, TypeError):
            pass
        raise Damaged(f"{path} is damaged. The next run publishes a new one.")
