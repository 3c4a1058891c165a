"""What training on 8 and 4 bits costs: the default job at each width, with the same seeds.

The cache has 16 bits, which a narrower job rounds to just what it would have cached. Every head is judged on unseen
images at 16 bits, since a client never rounds its features.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from benchmarks import clipart
from benchmarks.options import StudyOptions
from benchmarks.quality import SEEDS, Outcome, Trial, clipart_job
from jtp_dist.bench.result import Result
from jtp_dist.features.samples import FULL, WIDTHS
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources.base import Source
from jtp_dist.workspace.releases import StoredRelease


def bits(options: StudyOptions) -> Iterator[Result]:
    seeds = SEEDS[:1] if options.quick else SEEDS
    if options.manifest:
        yield from compare_widths(options, "bits", load_manifest(options.manifest), None, seeds)
        return
    for library in clipart.LIBRARIES:
        yield from compare_widths(options, f"bits {library.name}", *clipart_job(options, library, library.tags), seeds)


def compare_widths(
    options: StudyOptions, name: str, manifest: Manifest, unseen: Source | None, seeds: Sequence[int]
) -> Iterator[Result]:
    """A result for each width. Its ratio is its mAP over that of 16 bits."""
    trial = Trial(options, _at(manifest, FULL), unseen)
    full: dict[str, Outcome] = {}
    for width in WIDTHS:
        trial.manifest = _at(trial.manifest, width)
        for_clients = {}
        as_cached = {}
        for seed in seeds:
            opened, rounded, _ = trial.train("default", seed)
            unrounded = replace(opened, plan=opened.plan.model_copy(update={"bits": FULL}))
            report = StoredRelease.require(opened.workspace).report()
            for tag, outcome in (rounded if width == FULL else trial.outcomes(unrounded, report)).items():
                for_clients[f"{tag}, seed {seed}"] = outcome
                as_cached[f"{tag}, seed {seed}"] = rounded[tag]
        full = full or for_clients
        extra = _quality(for_clients, full) | _logit_changes(for_clients, as_cached)
        sizes = {"bits": width, "tags": len(for_clients) // len(seeds), "seeds": len(seeds)}
        ratio = extra["mAP"] / (extra["mAP"] - extra["mAP_change"])
        yield options.result(name, base=Path(manifest.model).stem, ratio=ratio, sizes=sizes, extra=extra)


def _at(manifest: Manifest, width: int) -> Manifest:
    return manifest.model_copy(update={"cache": manifest.cache.model_copy(update={"bits": width})})


def _quality(outcomes: Mapping[str, Outcome], full: Mapping[str, Outcome]) -> dict[str, Any]:
    """The change is paired by tag and seed, and comes with its standard error."""
    scores = {head: outcome.scores() for head, outcome in outcomes.items()}
    changes = [scores[head]["mAP"] - full[head].scores()["mAP"] for head in scores]
    return {
        "mAP": fmean(own["mAP"] for own in scores.values()),
        "F1": fmean(own["F1"] for own in scores.values()),
        "mAP_change": fmean(changes),
        "mAP_change_error": stdev(changes) / math.sqrt(len(changes)) if len(changes) > 1 else None,
        "AP": {head: own["mAP"] for head, own in scores.items()},
    }


def _logit_changes(for_clients: Mapping[str, Outcome], as_cached: Mapping[str, Outcome]) -> dict[str, float]:
    """How far a client's logits are from those on rounded features, over 1 + |logit|: what `verify` must allow."""
    by_head = [
        abs(for_clients[head].unseen.logits - own.unseen.logits) / (1 + abs(own.unseen.logits))
        for head, own in as_cached.items()
    ]
    changes = np.concatenate(by_head)
    return {
        "logit_change_mean": float(changes.mean()),
        "logit_change_mean_of_worst_head": max(float(own.mean()) for own in by_head),
        "logit_change_99_percent": float(np.quantile(changes, 0.99)),
        "logit_change_largest": float(changes.max()),
    }
