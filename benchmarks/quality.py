"""How good the heads are in a library: our default, the single-tag recipe, and a logistic regression.

Each job runs as a user's would. Its extension files are then judged on unseen images, at natural prevalence and at
the threshold that a client takes from the file.
"""

import itertools
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import clipart
from benchmarks.options import StudyOptions
from jtp_dist import metrics
from jtp_dist.bench.result import Result
from jtp_dist.errors import JtpDistError
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import upload_sample
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import CacheSettings, Manifest, Tag
from jtp_dist.model.extension import Extension
from jtp_dist.model.standin import USUAL_SOURCE, make_base
from jtp_dist.release.calibration import NEVER, Sample, choose_threshold
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.sources.base import Source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.training.solve import LogisticSolve, platt_scaling
from jtp_dist.workspace.checkpoints import LabelledImages
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.report import Report

SEEDS = (1, 2, 3)
METHODS: dict[str, dict[str, Any]] = {
    "default": {"candidates": None},
    "recipe": {"candidates": (), "library_negatives": 0},
}
_HELD_OUT = {"test_fraction": 0.3, "test_negatives_per_positive": 100}  # Of a job that has no unseen library.
_PENALTIES = (0.03, 0.1, 0.3)


@dataclass(frozen=True)
class Outcome:
    """One head on images that it has not seen."""

    unseen: LabelledImages
    threshold: float
    reported_precision: float

    @property
    def tagged(self) -> set[str]:
        return set(self.unseen.where(metrics.probabilities(self.unseen.logits) >= self.threshold).images)

    def scores(self) -> dict[str, float]:
        tp, fp, _, fn = metrics.confusion(self.unseen.logits, self.unseen.labels, np.array([self.threshold]))[
            0
        ].tolist()
        return {
            "precision": tp / max(tp + fp, 1),
            "recall": tp / max(tp + fn, 1),
            "F1": 2 * tp / max(2 * tp + fp + fn, 1),
            "mAP": metrics.average_precision(self.unseen.logits, self.unseen.labels),
            "reported_precision": self.reported_precision,
        }


class Trial:
    """Ways to train a manifest's tags. All share its cache, so each image is extracted once."""

    def __init__(self, options: StudyOptions, manifest: Manifest, unseen: Source | None) -> None:
        self._options = options
        shared = manifest.cache.model_copy(update={"path": Workspace.of(manifest).cache})
        self.manifest = manifest.model_copy(update={"cache": shared})
        self._unseen: OpenedPlan | None = None
        if unseen:
            # With every negative in the sample, a tag's splits hold the whole library.
            self._unseen, _ = self.run({"library_negatives": 10**9}, no_train=True, sources=(unseen,))

    def train(self, method: str, seed: int) -> tuple[OpenedPlan, dict[str, Outcome], float]:
        """Run a job. Returns its plan, each tag's outcome, and the seconds of its train stage."""
        opened, report = self.run(METHODS[method] | {"seed": seed} | ({} if self._unseen else _HELD_OUT))
        assert report
        if report.failed:
            raise JtpDistError(f"quality: {report.failed[0]} failed: {report.tags[report.failed[0]].reason}")
        return opened, self.outcomes(opened, report), report.parts[0].train_seconds

    def outcomes(self, opened: OpenedPlan, report: Report, without: Collection[str] = ()) -> dict[str, Outcome]:
        """Judge the current release's extension files on the unseen images, apart from those in `without`."""
        scorer = opened.scorer(LocalRank(self._options.device))
        store = opened.store()
        unseen = {tag: self._unseen_of(opened, tag, store) for tag in report.tags}
        unseen = {tag: own.where([image not in without for image in own.images]) for tag, own in unseen.items()}
        features = scorer.load(store, [image for own in unseen.values() for image in own.images], budget=scorer.budget)
        outcomes = {}
        for tag, reported in report.tags.items():
            file = Extension.load(opened.workspace.current / str(reported.extension), 2, scorer.base)
            head = scorer.upload([file.head])
            logits = features.logits(scorer.pool("fp32"), head, unseen[tag].images)[:, 0].cpu().numpy()
            threshold = choose_threshold(file.validation) or NEVER
            outcomes[tag] = Outcome(replace(unseen[tag], logits=logits), threshold, reported.precision or 0)
        return outcomes

    def regress(self, opened: OpenedPlan) -> tuple[dict[str, Outcome], float]:
        """On the mean features of a job's training and validation images together."""
        began = time.perf_counter()
        store = opened.store()

        @cache
        def mean(image: str) -> Tensor:
            return upload_sample(store.read(image), torch.device("cpu"))[0].float().mean(0)

        outcomes = {}
        for tag in opened.plan.tags:
            train, validation, _ = opened.splits_of(tag)
            seen = (train + validation).where([image in store for image in train.images + validation.images])
            outcomes[tag] = _regression(seen, self._unseen_of(opened, tag, store), mean)
        return outcomes, time.perf_counter() - began

    def _unseen_of(self, opened: OpenedPlan, tag: str, store: FeatureStore) -> LabelledImages:
        train, validation, test = (self._unseen or opened).splits_of(tag)
        unseen = train + validation + test if self._unseen else test
        return unseen.where([image in store for image in unseen.images])

    def run(self, settings: dict[str, Any], no_train: bool = False, **changes: Any) -> tuple[OpenedPlan, Report | None]:
        # Weak heads are served too, at the clients' threshold, so that every tag is judged.
        served = {"gate": False, "min_precision": metrics.CLIENT_MIN_PRECISION}
        tags = tuple(tag.model_copy(update=settings | served) for tag in self.manifest.tags)
        workspace = Path(tempfile.mkdtemp(dir=self._options.folder))
        manifest = self.manifest.model_copy(update={"tags": tags, "workspace": workspace} | changes)
        # The sanity limits would refuse the smallest tags.
        return run_job(manifest, PlanOptions(force=True), World(), device=self._options.device, no_train=no_train)


def quality(options: StudyOptions) -> Iterator[Result]:
    for name, manifest, unseen, tuned_on in _jobs(options):
        trial = Trial(options, manifest, unseen)
        runs: dict[str, list[tuple[dict[str, Outcome], float]]] = {"default": [], "recipe": [], "regression": []}
        for seed in SEEDS[:2] if options.quick else SEEDS:
            opened, outcomes, seconds = trial.train("default", seed)
            runs["default"].append((outcomes, seconds))
            runs["recipe"].append(trial.train("recipe", seed)[1:])
            if not (unseen and runs["regression"]):  # On a whole library, no seed changes it.
                runs["regression"].append(trial.regress(opened))
        reported = [tag.name for tag in manifest.tags if tag.name not in tuned_on]
        extra = {}
        for method, by_seed in runs.items():
            extra[f"{method}_seconds"] = fmean(seconds for _, seconds in by_seed)
            for prefix, tags in ((method, reported), (f"tuned_on_{method}", tuned_on)):
                summary = _summary([[outcomes[tag] for outcomes, _ in by_seed] for tag in tags])
                extra |= {f"{prefix}_{key}": value for key, value in summary.items()}
        sizes = {"tags": len(reported), "seeds": len(runs["default"]), "max_seqlen": manifest.cache.max_seqlen}
        ratio = extra["default_mAP"] / extra["recipe_mAP"]
        yield options.result(name, base=Path(manifest.model).stem, ratio=ratio, sizes=sizes, extra=extra)


def _jobs(options: StudyOptions) -> Iterator[tuple[str, Manifest, Source | None, Sequence[str]]]:
    """Each job's name, its manifest, its unseen library, and the tags that our defaults were chosen on."""
    if options.manifest:
        yield "quality", load_manifest(options.manifest), None, ()
        return
    for library in clipart.LIBRARIES:
        manifest, unseen = clipart_job(options, library, (*library.tags, *library.other_tags))
        yield f"quality {library.name}", manifest, unseen, library.other_tags


def clipart_job(options: StudyOptions, library: clipart.Library, tags: Sequence[str]) -> tuple[Manifest, Source]:
    """A manifest for the library's seen images, and the source of its unseen ones."""
    clipart.build(options.libraries)
    model = options.model or options.libraries / "siglip-standin.safetensors"
    if not options.model and not model.exists():
        make_base(USUAL_SOURCE, model)
    folder = options.libraries / library.name
    manifest = Manifest(
        model=str(model),
        workspace=options.libraries,
        sources=(CaptionsSource(path=folder / "seen", style="commas"),),
        cache=CacheSettings(max_seqlen=library.max_seqlen),
        tags=tuple(Tag(name=name) for name in tags),
    )
    return manifest, CaptionsSource(path=folder / "unseen", style="commas")


def _summary(by_tag: Sequence[Sequence[Outcome]]) -> dict[str, float]:
    """Means over tags and seeds. `flipped` is the share of tagged images on which two seeds disagree."""
    scores = [outcome.scores() for outcomes in by_tag for outcome in outcomes]
    summary = {key: fmean(score[key] for score in scores) for key in (scores[0] if scores else ())}
    pairs = [pair for outcomes in by_tag for pair in itertools.combinations(outcomes, 2)]
    if tagged := [(a.tagged, b.tagged) for a, b in pairs if set(a.unseen.images) == set(b.unseen.images)]:
        summary["flipped"] = fmean(len(a ^ b) / max(len(a | b), 1) for a, b in tagged)
    return summary


def _regression(seen: LabelledImages, unseen: LabelledImages, mean: Callable[[str], Tensor]) -> Outcome:
    """Left-out scores choose the penalty and the threshold."""
    x, unseen_x = (torch.stack([mean(image) for image in own.images]) for own in (seen, unseen))
    fits = []
    for penalty in _PENALTIES:
        solve = LogisticSolve(x, torch.from_numpy(seen.labels).float(), penalty)
        scores = solve.left_out_scores(x)
        slope, bias = platt_scaling(scores, seen.labels)
        fits.append((slope * scores + bias, slope * solve.scores(unseen_x).numpy() + bias))
    left_out, logits = min(fits, key=lambda fit: metrics.losses(fit[0], seen.labels).mean())
    threshold = choose_threshold(Sample(replace(seen, logits=left_out), seen.counts, smooth=True).table()) or NEVER
    precision = Outcome(replace(seen, logits=left_out), threshold, 0).scores()["precision"]
    return Outcome(replace(unseen, logits=logits), threshold, precision)
