"""Ten nights on which the clipart library grows by 1%, and what the label guard makes of sound and of broken labels.

The library's features come from the cache of `quality`. New images get new bytes, so that they are extracted.
"""

import random
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import clipart, quality
from benchmarks.options import StudyOptions
from jtp_dist.bench.result import Result
from jtp_dist.errors import InputError
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.runtime.world import World
from jtp_dist.sources.table import TableSource
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.plan import plan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.storage import spreadsheet
from jtp_dist.workspace.report import Report

Labels = dict[str, set[str]]  # By file name.

_NIGHTS = 10
_GROWTH = 0.01
_TIMED_IMAGES = 150
_TRIALS = 3
# For each tag, a label of which half the images come in a later import, wrongly labelled with that tag.
_IMPORTED_AS = (
    "games",
    "shapes",
    "applications",
    "map_symbols",
    "games",
    "special",
    "map_symbols",
    "patterns",
    "shapes",
    "applications",
)
_SERVED: dict[str, Any] = {"min_precision": 0.1}  # Even if it is weak, so that every head can be judged.
_SOLVE_ONLY: dict[str, Any] = {"solve": True, "query": "even", "max_epochs": 0, "candidates": ()}


class _Job:
    """The library's images in a scratch folder, labelled by a table."""

    def __init__(self, options: StudyOptions, manifest: Manifest, tags: tuple[str, ...]) -> None:
        self._options = options
        self._images = options.folder / "nights"
        self._images.mkdir()
        self._table = TableSource(path=options.folder / "nights.csv", images=self._images, style="commas")
        self._manifest = manifest
        self.tags = tags

    def add(self, images: list[Path], as_new: bool) -> Labels:
        labels = {}
        for path in images:
            name = f"{uuid.uuid4().hex}.png" if as_new else path.name
            (self._images / name).write_bytes(path.read_bytes() + (name.encode() if as_new else b""))
            labels[name] = set(path.with_suffix(".txt").read_text().split(", "))
        return labels

    def manifest(self, workspace: str, labels: Labels, **settings: Any) -> Manifest:
        rows = [(name, ", ".join(sorted({"image", *own}))) for name, own in labels.items()]
        self._table.path.write_bytes(spreadsheet.dumps([("path", "tags"), *rows], for_people=False))
        tags = tuple(Tag(name=name, force=True, **_SERVED | settings) for name in self.tags)
        changes = {"workspace": self._options.folder / workspace, "sources": (self._table,), "tags": tags}
        return self._manifest.model_copy(update=changes)

    def run(self, workspace: str, labels: Labels, **settings: Any) -> tuple[OpenedPlan, Report, float]:
        manifest = self.manifest(workspace, labels, **settings)
        began = time.perf_counter()
        opened, report = run_job(manifest, PlanOptions(), World(), device=self._options.device)
        assert report
        return opened, report, time.perf_counter() - began

    def refused(self, workspace: str, labels: Labels, **settings: Any) -> float:
        """The share of the tags whose labels a plan refuses."""
        try:
            opened = plan(self.manifest(workspace, labels, **settings), 1, PlanOptions())
        except InputError:
            return 1.0
        return fmean(planned.action == "refuse" for planned in opened.plan.tags.values())

    def seconds_to_extract(self, images: list[Path]) -> float:
        """For each image."""
        labels = {name: set(self.tags * (at % 2)) for at, name in enumerate(self.add(images, as_new=True))}
        manifest = self.manifest("nights-timed", labels)
        opened, _ = run_job(manifest, PlanOptions(), World(), device=self._options.device, no_train=True)
        record = opened.folder.record("extract", 0)
        return record.seconds / len(record.extracted)


def nights(options: StudyOptions) -> Iterator[Result]:
    library = clipart.LIBRARIES[0]
    manifest, unseen = quality.clipart_job(options, library, library.tags)
    trial = quality.Trial(options, manifest, unseen)
    job = _Job(options, trial.manifest, library.tags)
    seen, spare = (sorted((options.libraries / library.name / third).glob("*.png")) for third in ("seen", "unseen"))
    labels = job.add(seen, as_new=False)
    _, first, cold = job.run("nights-grown", labels)
    cold += first.images.cached * job.seconds_to_extract(seen[:_TIMED_IMAGES])

    random.Random(0).shuffle(spare)
    seconds, trained, held, added = [], [], [], set[str]()
    for _ in range(_NIGHTS):
        new = [spare.pop() for _ in range(round(_GROWTH * len(labels)))]
        added.update(map(hash_file, new))
        labels |= job.add(new, as_new=True)
        grown, report, taken = job.run("nights-grown", labels)
        seconds.append(taken)
        trained.append(sum(tag.part is not None for tag in report.tags.values()))
        held.append(sum(tag.status == "held" for tag in report.tags.values()))
    extra: dict[str, Any] = {"cold_seconds": cold, "night_seconds": seconds, "tags_trained": trained}
    extra["tags_held"] = held
    extra["tags_failed_on_the_last_night"] = len(report.failed)
    for name, (opened, own) in (("grown", (grown, report)), ("fresh", job.run("nights-fresh", labels)[:2])):
        scores = [outcome.scores() for outcome in trial.outcomes(opened, own, without=added).values()]
        extra |= {f"{name}_{key}": fmean(score[key] for score in scores) for key in ("F1", "mAP")}
    sizes = {"images": first.images.total, "tags": len(library.tags), "nights": _NIGHTS}
    extra |= _guard(job, labels)
    extra |= _gate(job, labels)
    yield options.result(
        "nights", base=Path(manifest.model).stem, ratio=fmean(seconds) / cold, sizes=sizes, extra=extra
    )


def _guard(job: _Job, labels: Labels) -> dict[str, Any]:
    """The share of the tags that is refused, under each change of the labels."""
    noisy, by_night = labels, []
    for night in range(4):
        noisy = _shuffled(noisy, 0.05, random.Random(night))
        by_night.append(job.refused("nights-grown", noisy))
    honest = []
    for seed in range(_TRIALS):
        generator = random.Random(seed)
        faulty = _shuffled(labels, 0.15, generator)
        job.run(f"nights-faulty-{seed}", faulty, **_SOLVE_ONLY)
        for share in (0.3, 1):
            repaired = {name: labels[name] if generator.random() < share else faulty[name] for name in labels}
            honest.append(job.refused(f"nights-faulty-{seed}", repaired, **_SOLVE_ONLY))
    return {
        "refused_when_shuffled": job.refused("nights-grown", _shuffled(labels, 1, random.Random(0))),
        "refused_as_noise_grows": by_night,
        "refused_after_corrections": fmean(honest),
    }


def _gate(job: _Job, labels: Labels) -> dict[str, Any]:
    """The share of the tags that is held after a bad import, and that of tags with random labels which is served."""
    generator = random.Random(0)
    imported = dict(labels)
    kept_back: Labels = {}
    for tag, other in zip(job.tags, _IMPORTED_AS, strict=True):
        names = [name for name, own in labels.items() if other in own and tag not in own]
        for name in generator.sample(names, len(names) // 2):
            kept_back[name] = kept_back.get(name, labels[name]) | {tag}
            imported.pop(name, None)
    job.run("nights-import", imported)
    after_import = job.run("nights-import", imported | kept_back)[1]
    of_random = job.run("nights-random", _shuffled(labels, 1, generator), min_precision=None)[1]
    return {
        "stopped_after_bad_import": fmean(tag.status != "promoted" for tag in after_import.tags.values()),
        "random_labels_served": fmean(bool(tag.extension) for tag in of_random.tags.values()),
    }


def _shuffled(labels: Labels, share: float, generator: random.Random) -> Labels:
    names = generator.sample(list(labels), round(share * len(labels)))
    return labels | {name: labels[other] for name, other in zip(names, names[1:] + names[:1], strict=True)}
