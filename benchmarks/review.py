"""The review loop: how good a head it grows from ten examples, and how long a page of images takes."""

import io
import statistics
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import clipart
from benchmarks.options import StudyOptions
from benchmarks.quality import Trial, clipart_job
from jtp_dist.bench import workload
from jtp_dist.bench.result import Rate, Result
from jtp_dist.errors import JtpDistError
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.review.library import AnswerChange
from jtp_dist.review.session import PAGE, Review
from jtp_dist.review.vectors import write_vectors
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources.captions import CaptionsSource

EXAMPLES = 10
ANSWERS = 200
_SEED = 1
# With this setting a tag takes no positive from the captions, as though nobody had used it yet.
_UNUSED = {"positive": ("a label that no image has",)}
_LIBRARY_SIZE = 20_000
_PREVALENCE = 0.05
_VECTORS_IN_A_FILE = 4096


def review(options: StudyOptions) -> Iterator[Result]:
    """The library's labels stand in for a person. Each head is published by a run, and judged on unseen images."""
    library = clipart.LIBRARIES[0]
    manifest, unseen = clipart_job(options, library, library.tags[:1] if options.quick else library.tags)
    trial = Trial(options, manifest, unseen)
    outcomes = {"every_label": trial.train("default", _SEED)[1]}  # This also fills the cache.
    found = {}
    for method in ("ranked", "random"):
        table = options.folder / f"{method}.corrections.csv"
        tags = tuple(tag.model_copy(update=_UNUSED) for tag in manifest.tags)
        changes = {"workspace": options.folder / "review", "corrections": table, "tags": tags}
        session = Review(trial.manifest.model_copy(update=changes), LocalRank(options.device))
        while session.work():
            pass
        found[method] = statistics.fmean(_grow(session, tag, method) for tag in manifest.tags)
        opened, report = trial.run(_UNUSED | {"seed": _SEED}, corrections=table)
        assert report
        if report.failed:
            raise JtpDistError(f"bench review: {report.failed[0]} failed: {report.tags[report.failed[0]].reason}")
        outcomes[method] = trial.outcomes(opened, report)

    scores = {method: [own.scores() for own in by_tag.values()] for method, by_tag in outcomes.items()}
    extra: dict[str, object] = {f"{method}_share_found": share for method, share in found.items()}
    for method, by_tag in scores.items():
        extra |= {f"{method}_{key}": statistics.fmean(own[key] for own in by_tag) for key in ("mAP", "F1")}
        extra[f"{method}_AP_by_tag"] = [own["mAP"] for own in by_tag]
    sizes = {"tags": len(manifest.tags), "examples": EXAMPLES, "answers": ANSWERS}
    yield options.result("review", base=Path(manifest.model).stem, sizes=sizes, extra=extra)


def _grow(session: Review, tag: Tag, method: str) -> float:
    """Give a tag its examples and its answers, and return the share of its positives that they have found."""
    images = session.reviewed.library.catalog.hashes
    positives = [images[number] for number in np.flatnonzero(session.reviewed.labels(tag, {}).positive)]
    generator = np.random.default_rng(_SEED)
    examples = generator.choice(positives, EXAMPLES, replace=False).tolist()
    _answer(session, tag, examples, positives)
    if method == "random":
        others = [image for image in images if image not in examples]
        _answer(session, tag, generator.choice(others, ANSWERS, replace=False).tolist(), positives)
    else:
        for _ in range(ANSWERS // PAGE):
            _answer(session, tag, [shown.hash for shown in session.page(tag.name, "missing").images], positives)
    return list(session.reviewed.answers_for(tag).values()).count("1") / len(positives)


def _answer(session: Review, tag: Tag, images: Collection[str], positives: Collection[str]) -> None:
    changes = [AnswerChange(image=image, label="1" if image in positives else "0", was=None) for image in images]
    session.reviewed.save(tag, changes)


def ranking(options: StudyOptions) -> Iterator[Result]:
    """From a page's answers to the next page, at the published pooled width. Both bases have the same."""
    size = 300 if options.quick else _LIBRARY_SIZE
    tag = Tag(name="tag")
    manifest = Manifest(
        model=str(workload.base(options, options.bases[0]).path),
        workspace=options.folder / "ranking",
        corrections=options.folder / "ranking.corrections.csv",
        sources=(CaptionsSource(path=options.folder / "ranked", style="commas"),),
        tags=(tag,),
    )
    _write_images(options.folder / "ranked", size)
    local = LocalRank("cpu")
    first = Review(manifest, local)
    reviewed = first.reviewed
    images = reviewed.library.catalog.hashes
    generator = torch.Generator().manual_seed(_SEED)
    # Twice as many images show the tag as have its label.
    shown = torch.from_numpy(reviewed.labels(tag, {}).positive) | (torch.rand(size, generator=generator) < _PREVALENCE)
    pooler = first.pooler
    pooled = _vectors(shown, pooler.base.sizes.pooled, generator)
    for at in range(0, size, _VECTORS_IN_A_FILE):
        write_vectors(pooler.folder, images[at : at + _VECTORS_IN_A_FILE], pooled[at : at + _VECTORS_IN_A_FILE])
    positives = {images[number] for number in np.flatnonzero(shown.numpy())}

    began = time.perf_counter()
    session = Review(manifest, local)
    session.pooler.refresh()
    page = session.page(tag.name, "missing")
    start_seconds = time.perf_counter() - began
    seconds = []
    cpu_seconds = []
    for _ in range(ANSWERS // PAGE):
        began = time.perf_counter()
        cpu_began = time.process_time()
        _answer(session, tag, [shown.hash for shown in page.images], positives)
        page = session.page(tag.name, "missing")
        seconds.append(time.perf_counter() - began)
        cpu_seconds.append(time.process_time() - cpu_began)
    extra = {
        "page_seconds": statistics.median(seconds),
        "slowest_page_seconds": max(seconds),
        "page_cpu_seconds": statistics.median(cpu_seconds),
        "start_seconds": start_seconds,
    }
    sizes = {"images": page.coverage.ranked, "pooled": pooled.shape[1]}
    yield options.result("ranking", unit="pages/s", rate=Rate.of(1, seconds), type="float32", sizes=sizes, extra=extra)


def _write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    content = io.BytesIO()
    Image.new("RGB", (16, 16)).save(content, "png")
    for number in range(count):
        (folder / f"{number}.png").write_bytes(content.getvalue() + b"%d" % number)  # Each gets a hash of its own.
        (folder / f"{number}.txt").write_text("other" if number % round(1 / _PREVALENCE) else "tag")


def _vectors(shown: torch.Tensor, width: int, generator: torch.Generator) -> torch.Tensor:
    """Random vectors [images, width] that are as hard to solve on as real ones, whose variances fall as a power law."""
    deviations = torch.arange(1, width + 1) ** -0.5
    direction = torch.randn(width, generator=generator) * (torch.arange(width) < 100) * 0.3
    return (torch.randn(len(shown), width, generator=generator) + shown[:, None] * direction) * deviations + 1
