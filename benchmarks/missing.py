"""How true the report stays when labels are missing, on the clipart libraries. Their own labels answer each audit."""

import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks import clipart, quality
from benchmarks.options import StudyOptions
from jtp_dist import metrics
from jtp_dist.bench.result import Result
from jtp_dist.library import audit, corrections
from jtp_dist.library.hashes import hash_file
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import calibration_sample, choose_threshold
from jtp_dist.sources.base import Source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.folders import FoldersSource
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.checkpoints import ANSWERS, Checkpoint
from jtp_dist.workspace.report import TagReport

Sizes = Mapping[Path, Mapping[str, int]]  # Each image's labels, with the size of what they name.

_KEPT = 0.6
_EXAMPLES = 12
_AUDIT = 20
_CASES = ("all labels", "missing at random", "smallest missing", "12 examples")
_AUDITED = ("missing at random", "smallest missing")


def missing(options: StudyOptions) -> Iterator[Result]:
    for library in clipart.LIBRARIES:
        manifest, unseen = quality.clipart_job(options, library, library.tags)
        trial = quality.Trial(options, manifest, unseen)
        sizes = clipart.label_sizes(options.libraries, library)
        hashes = {path: hash_file(path) for path in sizes}
        shown = {tag: {hashes[path] for path in sizes if tag in sizes[path]} for tag in library.tags}
        seeds = quality.SEEDS[:1] if options.quick else quality.SEEDS
        rows = defaultdict[str, list[dict[str, float]]](list)
        for seed in seeds:
            for case in _CASES:
                folder = Path(tempfile.mkdtemp(dir=options.folder))
                sources = _sources(folder, sizes, library.tags, case, random.Random(seed))
                job = {"sources": sources, "corrections": folder / "corrections.csv"}
                for name in (case, f"{case}, audited")[: 1 + (case in _AUDITED)]:
                    opened, report = trial.run({"seed": seed}, False, **job)
                    assert report
                    for tag, outcome in trial.outcomes(opened, report).items():
                        rows[name].append(_figures(opened, tag, report.tags[tag], outcome, shown[tag]))
                        if name in _AUDITED:
                            _audit(folder / "corrections.csv", opened, tag, outcome.threshold, shown[tag])
        for name, own in rows.items():
            extra = {key: fmean(row[key] for row in own) for key in own[0]}
            counts = {"tags": len(library.tags), "seeds": len(seeds)}
            yield options.result(
                f"missing {library.name}: {name}", base=Path(manifest.model).stem, sizes=counts, extra=extra
            )


def _sources(
    folder: Path, sizes: Sizes, tags: Sequence[str], case: str, generator: random.Random
) -> tuple[Source, ...]:
    """The seen images again, with some of each tag's labels left out."""
    labels = {path: {"clipart", *own} for path, own in sizes.items()}
    for tag in tags:
        positives = [path for path in sizes if tag in sizes[path]]
        generator.shuffle(positives)
        if case == "smallest missing":
            positives.sort(key=lambda path: -sizes[path][tag])
        kept = {"all labels": len(positives), "12 examples": 0}.get(case, round(_KEPT * len(positives)))
        for path in positives[kept:]:
            labels[path].remove(tag)
        for path in positives[: 0 if kept else _EXAMPLES]:
            _link(path, folder / "examples" / tag / "positive")
    for path, own in labels.items():
        _link(path, folder / "library").with_suffix(".txt").write_text(", ".join(sorted(own)))
    examples = [FoldersSource(path=folder / "examples")] if case == "12 examples" else []
    return CaptionsSource(path=folder / "library", style="commas"), *examples


def _link(path: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / path.name).symlink_to(path)
    return folder / path.name


def _audit(table: Path, opened: OpenedPlan, tag: str, threshold: float, shown: set[str]) -> None:
    """As `review` draws it: by the held-out scores. Here the library sample is the whole library."""
    scored = Checkpoint.read(opened.result(tag)).calibration.drawn
    population = scored.where((scored.labels == 0) & (metrics.probabilities(scored.logits) >= threshold)).images
    asked = [question.image for question in audit.draw(table, tag, population, _AUDIT).tags[tag]]
    corrections.append(
        table, [corrections.Correction(tag, "", "1" if image in shown else "0", image) for image in asked]
    )


def _figures(
    opened: OpenedPlan, tag: str, reported: TagReport, outcome: quality.Outcome, shown: set[str]
) -> dict[str, float]:
    """The report against the unseen third, and against the seen library's held-out scores under all of its labels."""
    assert reported.precision is not None and reported.precision_interval and reported.recall_interval
    head = Checkpoint.read(opened.result(tag))
    held_out = {
        image: logit
        for own in (head.calibration, head.split(ANSWERS))
        for image, logit in zip(own.images, own.logits, strict=True)
    }
    tagged = {image for image, logit in held_out.items() if metrics.probabilities(logit) >= outcome.threshold}
    precision, recall = len(tagged & shown) / max(len(tagged), 1), len(tagged & shown) / len(shown)
    unseen = outcome.scores()

    literal = replace(calibration_sample(head), missing=None)
    threshold = choose_threshold(literal.table(), 0) or outcome.threshold
    literal_precision = head_metrics.measure(literal, threshold).precision or 0

    def holds(interval: metrics.Interval, value: float) -> bool:
        return interval[0] <= value <= interval[1]

    return {key: unseen[key] for key in ("precision", "reported_precision", "F1", "mAP")} | {
        "error": abs(reported.precision - unseen["precision"]),
        "error_without_allowance": abs(literal_precision - replace(outcome, threshold=threshold).scores()["precision"]),
        "error_in_library": abs(reported.precision - precision),
        "interval_width": reported.precision_interval[1] - reported.precision_interval[0],
        "precision_held": holds(reported.precision_interval, precision),
        "recall_held": holds(reported.recall_interval, recall),
        "unseen_precision_held": holds(reported.precision_interval, unseen["precision"]),
        "weak": reported.precision < 0.5,
        "audited": reported.audited,
    }
