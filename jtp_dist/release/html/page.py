"""report.html: one offline page. The table is plain HTML, and a script draws a tag's details when it is opened."""

import base64
import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2
import numpy as np

from jtp_dist import metrics
from jtp_dist.model.extension import THRESHOLDS
from jtp_dist.release import head_metrics
from jtp_dist.release.html.thumbnails import thumbnails_of
from jtp_dist.workspace.checkpoints import CandidateHistory, Checkpoint, LabelledImages
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.report import Metrics, Report, TagReport, signed

# Each tag shows this many false positives and as many misses. The more tags, the fewer, to bound the page's size.
_MOST_MISTAKES, _FEWEST_MISTAKES, _MISTAKES_IN_ALL = 8, 3, 3000
_MOST_ILLUSTRATED = 1000  # Tags whose mistakes have thumbnails.
_ROWS_AT_ONCE = 500  # A browser takes seconds to lay out a table of 10,000 rows.
_MOST_LISTED = 1000  # Files of one kind. report.json has them all.
_MOST_HEADS = 8  # Of a tag's history. The command `history` has them all.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


def render(
    report: Report,
    changed_in: int,
    heads: Mapping[str, Mapping[str, Any]],
    paths: Mapping[str, str],
    thumbnails: Workspace | None,
) -> bytes:
    """`heads` has each head's `head_details`, and `paths` those of the images that they name, by hash.

    `thumbnails` is where they are kept, or None to show none.
    """
    most = min(_MOST_MISTAKES, max(_FEWEST_MISTAKES, _MISTAKES_IN_ALL // max(len(heads), 1)))
    illustrated = _illustrated(report) if thumbnails else set()
    details: list[dict[str, Any]] = [
        _details(tag, heads.get(name), paths, most) | {"illustrated": name in illustrated}
        for name, tag in report.tags.items()
    ]
    kinds = (kind for tag in details if tag["illustrated"] for kind in tag.get("mistakes", ()))
    shown = {mistake["image"] for kind in kinds for mistake in kind["worst"]}
    made = thumbnails_of({image: paths[image] for image in sorted(shown)}, thumbnails) if thumbnails else {}
    errors = [f"part {number} did not finish: {part.error}" for number, part in enumerate(report.parts) if part.error]
    page = _template().render(
        report=report,
        changed_in=changed_in,
        quiet=_is_quiet(report, changed_in),
        badges=Counter(tag.badge for tag in report.tags.values()),
        warned=sum(bool(tag.problem or tag.warnings) for tag in report.tags.values()),
        notices=errors + report.warnings,
        means=report.means,
        stages=_stages(report),
        trained=Counter(tag.part for tag in report.tags.values() if tag.seconds),
        machines=Counter((part.device, part.dtype, part.backend) for part in report.parts if part.device),
        details=details,
        thumbnails={image: base64.b64encode(content).decode() for image, content in made.items()},
        with_thumbnails=thumbnails is not None,
        most_listed=_MOST_LISTED,
        rows_at_once=_ROWS_AT_ONCE,
    )
    return page.encode()


def head_details(tag: TagReport, head: Checkpoint, table: np.ndarray) -> dict[str, Any]:
    """What the page needs of a checkpoint, as plain JSON. `table` has the head's counts as validation.csv does."""
    assert tag.threshold is not None
    stride = math.ceil((len(table) + 1) / (THRESHOLDS + 1))  # The slider stops at some of the rows of a long table.
    tp, fp, tn, fn = table[stride - 1 :: stride].T.tolist()
    return {
        "library": {"positive": tp[0] + fn[0], "negative": fp[0] + tn[0]},
        "threshold_step": stride / (len(table) + 1),
        "tp": tp,
        "fp": fp,
        "chosen": head.record.chosen,
        "candidates": [_candidate(candidate, head.record.candidates) for candidate in head.record.candidates],
        "mistakes": _mistakes(_measured_images(head), tag.threshold),
    }


def shown_images(head: Checkpoint) -> list[str]:
    """The images that the page may show as the head's mistakes, at any threshold."""
    scored = _measured_images(head)
    return [scored.images[at] for label in (0, 1) for at in _worst_first(scored, label)[:_MOST_MISTAKES]]


def _measured_images(head: Checkpoint) -> LabelledImages:
    """The images behind the metrics. Without test images, a solved head's training images are scored as left out."""
    return head.fair("test") if head_metrics.measured_on(head) == "test" else head.calibration.drawn


def _worst_first(scored: LabelledImages, label: int) -> np.ndarray:
    """The numbers of one class's images, beginning with the one that the head most takes for the other class."""
    own = np.flatnonzero(scored.labels == label)
    return own[np.argsort(scored.logits[own] if label else -scored.logits[own], kind="stable")]


def _stages(report: Report) -> dict[str, float]:
    """Each stage's seconds. Parts run side by side, so a stage lasts as long as its slowest part."""
    return {
        "plan": report.plan_seconds,
        "extract": max((part.extract_seconds for part in report.parts), default=0),
        "train": max((part.train_seconds for part in report.parts), default=0),
        "gather": report.gather_seconds,
    }


def _illustrated(report: Report) -> set[str]:
    """The tags that a reader is most likely to open: those that this run changed, and then those that rank worst."""
    ranked = [(not tag.is_news, tag.average_precision, name) for name, tag in report.tags.items() if tag.has_head]
    return {name for *_, name in sorted(ranked)[:_MOST_ILLUSTRATED]}


def _is_quiet(report: Report, changed_in: int) -> bool:
    """Such a night's page holds nothing that tells it from the last one's, so that their releases share the file."""
    unchanged = not any(tag.is_news for tag in report.tags.values())
    return changed_in != report.release and unchanged and not report.images.extracted


def _details(tag: TagReport, head: Mapping[str, Any] | None, paths: Mapping[str, str], most: int) -> dict[str, Any]:
    words = {
        "status": tag.status,
        "problem": _showable(tag.problem),
        "adjusted": tag.why if tag.badge == "adjusted" else None,
        "head_release": tag.head_release,
        "head_reason": None if tag.problem == tag.head_reason or tag.status == "held" else _showable(tag.head_reason),
        "waiting": tag.waiting,
        "warnings": [_showable(warning) for warning in tag.warnings],
    }
    if not head:
        return words
    facts = {*Metrics.model_fields, "train", "validation", "test", "measured_on", "epoch", "steps", "extension"}
    facts.add("client_threshold")

    def with_paths(worst: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [mistake | {"path": _showable(paths[mistake["image"]])} for mistake in worst[:most]]

    return {
        **words,
        **tag.model_dump(include=facts),
        **head,
        "history": [entry.model_dump(exclude={"head"}) for entry in tag.history[-_MOST_HEADS:]],
        "heads": len(tag.history),
        "mistakes": [kind | {"worst": with_paths(kind["worst"])} for kind in head["mistakes"]],
    }


def _candidate(candidate: CandidateHistory, candidates: list[CandidateHistory]) -> dict[str, Any]:
    """A candidate is named by its start, and by the settings that tell it from an earlier one with that start."""
    twin = next(other for other in candidates if other.start == candidate.start)
    own = [f"{key} {value}" for key, value in candidate.recipe.items() if value != twin.recipe[key]]
    name = ", ".join([candidate.start, *own])
    # Without steps, the one entry of its history holds `solved_loss`, which is on another scale than the curves.
    epochs = candidate.history if candidate.steps or candidate.solved_loss is None else []
    return {
        "name": _showable(f"{name} (diverged)" if candidate.diverged else name),
        "kept": candidate.best and (candidate.best.epoch, _rounded(candidate.best.loss)),
        "solved_loss": _rounded(candidate.solved_loss),
        "history": [(epoch.epoch, _rounded(epoch.loss), _rounded(epoch.train_loss)) for epoch in epochs],
    }


def _mistakes(scored: LabelledImages, threshold: float) -> list[dict[str, Any]]:
    """False positives, then misses, among drawn images: how many images they stand for, and the most confident."""
    probabilities = metrics.probabilities(scored.logits)
    kinds = []
    for label in (0, 1):
        own = _worst_first(scored, label)
        wrong = own[(probabilities[own] >= threshold) != label]
        worst = [
            {"image": scored.images[at], "probability": _rounded(probabilities[at])} for at in wrong[:_MOST_MISTAKES]
        ]
        count, total = scored.weights[wrong].sum(), scored.weights[own].sum()
        kinds.append({"count": int(count), "of": int(total), "worst": worst})
    return kinds


def _rounded(value: float | None) -> float | None:
    """JSON has no word for what is not finite."""
    return float(f"{value:.4g}") if value is not None and np.isfinite(value) else None


def _showable(value: Any) -> Any:
    """Control characters, and the bytes of a file name that is not UTF-8, are spelt out as \\xNN."""
    if type(value) is not str:  # Markup is ours, and safe already.
        return value
    return _UNSHOWABLE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", value)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jtp_dist.release.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_showable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = _duration
    environment.filters["signed"] = signed
    environment.policies["json.dumps_kwargs"] = {"sort_keys": True, "separators": (",", ":"), "allow_nan": False}
    return environment.get_template("report.html")
