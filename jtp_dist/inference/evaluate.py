"""Measure releases side by side on the same images, at any resolution. Nothing is written, and no cache is read."""

import logging
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.inference.published import ServedHeads, all_gone, intact_checkpoint, open_release, tags_with_heads
from jtp_dist.library.hashes import Hashes
from jtp_dist.library.tag_labels import label
from jtp_dist.library.written.reader import OwnedCaptions
from jtp_dist.maintenance.unpublished import with_todays_thresholds
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.manifest.values import absolute
from jtp_dist.model.extension import THRESHOLDS
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import NEVER, Sample, calibrate, choose_threshold
from jtp_dist.runtime import progress
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources import layout
from jtp_dist.sources.relations import Relations
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.checkpoints import Counts, LabelledImages
from jtp_dist.workspace.library import read_library
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease, listed_tags
from jtp_dist.workspace.report import BadImage, Metrics

log = logging.getLogger(__name__)

SEQLENS = range(64, 2049)  # The numbers of patches that the clients allow.
_SCORED = "images scored"


class SeqlenMetrics(Metrics):
    """A head's metrics at one resolution and its own threshold. They are None if a class has no images left."""

    validation: Counts  # How many of the measured images are validation images of the current release.
    best_threshold: float | None = None  # The threshold that calibration on these images would choose.
    best_cti: float | None = None  # The CTI at `best_threshold`.


class ReleaseMetrics(FrozenModel):
    release: int
    max_seqlen: int  # The resolution at which the release was trained.
    seqlens: list[int]
    tags: dict[str, dict[int, SeqlenMetrics]]


class Evaluation(FrozenModel):
    releases: list[ReleaseMetrics]  # Oldest first.
    on: Path | None  # The labelled folder, or None for the held-out images of release `current`.
    current: int
    trained_on: int  # The images that some tag leaves out, since one of its heads was trained on them.
    left_out: dict[str, int]  # The same, for each tag.
    not_measured: list[str]  # Why a tag lacks figures, for one release or for all.
    gone: list[BadImage]


@dataclass(frozen=True)
class _Images:
    """What the heads of one tag are measured on."""

    labelled: LabelledImages
    library: Counts | None = None  # What to weigh the classes up to. None leaves them at their own prevalence.
    validation: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class _Head:
    tag: str
    release: int
    weights: np.ndarray
    threshold: float
    lift: float
    seqlens: list[int]


def evaluate(
    manifest: Manifest,
    seqlens: Sequence[int] = (),
    tags: Sequence[str] = (),
    device: str = "auto",
    on: Path | None = None,
    releases: Sequence[int] = (),
) -> Evaluation:
    """By default: the current release, on its held-out images. Without `seqlens`, each release has its own."""
    if outside := [seqlen for seqlen in seqlens if seqlen not in SEQLENS]:
        raise InputError(f"--seqlen {outside[0]}: the clients allow {SEQLENS[0]} to {SEQLENS[-1]} patches.")
    current = StoredRelease.require(Workspace.of(manifest))
    compared = _open_releases(current.workspace, releases) if releases else [with_todays_thresholds(manifest, current)]
    newest = ServedHeads.open(manifest, release=compared[-1], weak=True)
    names = tags_with_heads(manifest, compared, tags)
    ours = {name: tag for release in (*compared, current) for name, tag in listed_tags(manifest, release).items()}
    images, paths = _in_folder(manifest, ours, on, names) if on else _held_out(current, names)
    not_measured = _lacking(names, images, current, on, strict=bool(tags)) + [
        f"{name}: release {release.number} has no head for this tag"
        for name in images
        for release in compared
        if name not in release.state.heads
    ]
    resolutions = {release.number: sorted(set(seqlens)) or [release.state.max_seqlen] for release in compared}
    heads = []
    left_out = {name: set[str]() for name in images}
    for release in compared:
        for name in (name for name in images if name in release.state.heads):
            checkpoint = intact_checkpoint(release, name)
            threshold = calibrate(checkpoint, release.state.listed[name]).threshold
            lift = checkpoint.candidate.lift
            heads.append(_Head(name, release.number, checkpoint.head, threshold, lift, resolutions[release.number]))
            left_out[name] |= set(checkpoint.split("train").images).intersection(images[name].labelled.images)
    images = {name: _without(own, left_out[name]) for name, own in images.items()}
    trained_on = len(set[str]().union(*left_out.values()))
    if not any(own.labelled.images for own in images.values()):
        cause = f"the heads were trained on all {trained_on} images" if trained_on else "no image was held out"
        raise InputError(f"nothing is left to measure: {cause}. Give a folder of other images with --on.")

    logits, gone = _score(newest, heads, images, paths, device)
    images = {name: _without(own, set(gone)) for name, own in images.items()}
    if not any(own.labelled.images for own in images.values()):
        first = next(iter(gone.values()))
        unreadable = InputError(f"none of the images in {on} can be read, as {first.path}: {first.reason}.")
        raise unreadable if on else all_gone(current, list(gone.values()))
    for name, own in images.items():
        not_measured += [f"{name}: no {kind} image is left" for kind, count in own.labelled.counts if not count]
    measured = defaultdict[int, dict[str, dict[int, SeqlenMetrics]]](dict)
    for head in heads:
        by_seqlen = {n: _measure(images[head.tag], logits[head, n], head) for n in head.seqlens}
        measured[head.release][head.tag] = by_seqlen
    results = [
        ReleaseMetrics(
            release=r.number, max_seqlen=r.state.max_seqlen, seqlens=resolutions[r.number], tags=measured[r.number]
        )
        for r in compared
    ]
    return Evaluation(
        releases=results,
        on=on,
        current=current.number,
        trained_on=trained_on,
        left_out={name: len(own) for name, own in left_out.items()},
        not_measured=not_measured,
        gone=sorted(gone.values(), key=lambda image: image.path),
    )


def _open_releases(workspace: Workspace, numbers: Sequence[int]) -> list[StoredRelease]:
    """Oldest first. They must share a base, since one pass of its trunk serves them all."""
    releases = [open_release(workspace, number) for number in sorted(set(numbers))]
    newest = releases[-1]
    if other := next((release for release in releases if release.state.base.key != newest.state.base.key), None):
        raise InputError(
            f'--release: release {other.number} is for another base, "{other.state.base.title}", than release '
            f'{newest.number}, "{newest.state.base.title}". Evaluate it by itself, with --set model=ITS_BASE.'
        )
    return releases


def _held_out(current: StoredRelease, names: Sequence[str]) -> tuple[dict[str, _Images], Mapping[str, str]]:
    """The validation and test images of the tags that have a head, and the images' paths by hash."""
    images = {}
    for name in (name for name in names if name in current.state.heads):
        checkpoint = intact_checkpoint(current, name)
        validation = checkpoint.fair("validation")
        labelled = validation + checkpoint.fair("test")
        library = head_metrics.in_library(labelled, checkpoint, current.state.tags[name].prevalence).library
        images[name] = _Images(labelled, library, frozenset(validation.images))
    return images, current.paths


def _in_folder(
    manifest: Manifest, ours: Mapping[str, Tag], folder: Path, names: Sequence[str]
) -> tuple[dict[str, _Images], Mapping[str, str]]:
    """The same for the tags that a folder has. Its sources are those of `init`, and the tags mean what ours do."""
    tags = [ours.get(name, Tag(name=name)).model_copy(update={"hard_negatives": ()}) for name in names]
    with tempfile.TemporaryDirectory() as scratch:  # For the folder's hashes, which are no part of the workspace.
        # A head must not be measured against the tags that `predict` wrote there.
        workspace = Workspace(Path(scratch), Path(scratch))
        if Workspace.of(manifest).written.exists():
            shutil.copytree(Workspace.of(manifest).written, workspace.written)
        canonical = Relations.load(manifest.aliases, None).canonical
        owned = OwnedCaptions(workspace.written, Hashes(workspace.hashes), canonical)
        found = layout.recognise(absolute(folder, Path.cwd()), read_owned=owned)
        of_folder = Manifest(
            model=manifest.model,
            workspace=Path(scratch),
            sources=tuple(source for source, _ in found.sources),
            aliases=found.relation_tables.get("aliases", manifest.aliases),
            implications=found.relation_tables.get("implications", manifest.implications),
            tags=tuple(tags),
        )
        library = read_library(of_folder, tags)
    for warning in (*found.notes, *library.warnings):
        log.warning("%s", warning)
    hashes = library.catalog.hashes
    images = {}
    for tag in tags:
        labels = label(tag, library.catalog, library.relations)
        if labels.positive.any():
            for warning in labels.warnings:
                log.warning("%s: %s", tag.name, warning)
            everything = LabelledImages(hashes, labels.positive.astype(np.uint8))
            images[tag.name] = _Images(everything.where(labels.positive | labels.given | labels.drawable))
    return images, {image: str(library.path(number)) for number, image in enumerate(hashes)}


def _lacking(
    names: Sequence[str], images: Mapping[str, _Images], current: StoredRelease, on: Path | None, strict: bool
) -> list[str]:
    """A line for each tag without images. It is an error if the tag was asked for, or if no tag has any."""
    lack = f"no image in {on} has" if on else f"the current release, {current.number}, has no held-out images for"
    lacking = [name for name in names if name not in images]
    if lacking and (strict or not images):
        cure = "Check the spelling of its labels" if on else "Give a labelled folder with --on"
        raise InputError(f'{lack} the tag "{lacking[0]}"{"" if strict else ", or any other tag of ours"}. {cure}.')
    return [f"{name}: {lack} this tag" for name in lacking]


def _without(images: _Images, dropped: set[str]) -> _Images:
    return replace(images, labelled=images.labelled.where([image not in dropped for image in images.labelled.images]))


def _score(
    published: ServedHeads, heads: Sequence[_Head], images: Mapping[str, _Images], paths: Mapping[str, str], device: str
) -> tuple[dict[tuple[_Head, int], dict[str, float]], dict[str, BadImage]]:
    """Return the logits, by head and seqlen and then by image hash, and the images that cannot be read, by hash."""
    from jtp_dist.features.extraction import ImageFile

    logits = defaultdict[tuple[_Head, int], dict[str, float]](dict)
    gone: dict[str, BadImage] = {}

    def failed(file: ImageFile, error: Exception) -> None:
        gone[str(file.hash)] = BadImage(path=str(file.path), reason=str(error))
        progress.advance(_SCORED)

    for seqlen in sorted({seqlen for head in heads for seqlen in head.seqlens}):
        users = defaultdict[str, list[int]](list)  # The numbers of the heads that are measured on each image.
        for number, head in enumerate(heads):
            for image in images[head.tag].labelled.images if seqlen in head.seqlens else ():
                users[image].append(number)
        progress.expect(_SCORED, len(users))
        scorer = published.scorer(LocalRank(device), seqlen)
        weights = scorer.upload([head.weights for head in heads])
        wanted = [ImageFile(Path(paths.get(image, "")), image, published.release.workspace.hashes) for image in users]
        for file, features in scorer.extract(wanted, failed, published.manifest.cache):
            numbers = users[str(file.hash)]
            for number, logit in zip(numbers, scorer.logits_of_features(weights[numbers], features), strict=True):
                logits[heads[number], seqlen][str(file.hash)] = float(logit)
            progress.advance(_SCORED)
    return logits, gone


def _measure(images: _Images, logits: Mapping[str, float], head: _Head) -> SeqlenMetrics:
    scored = replace(images.labelled, logits=np.array([logits[image] for image in images.labelled.images]))
    counts = scored.counts
    validation = scored.where([image in images.validation for image in scored.images]).counts
    if not counts.positive or not counts.negative:
        return SeqlenMetrics(validation=validation, measured=counts)
    sample = Sample(scored, images.library or counts, smooth=False, lift=head.lift)
    best = choose_threshold(sample.table_at(metrics.thresholds(THRESHOLDS))) or NEVER
    best_cti = head_metrics.measure(sample, best).cti
    measured = head_metrics.measure(sample, head.threshold)
    return SeqlenMetrics(validation=validation, best_threshold=round(best, 6), best_cti=best_cti, **dict(measured))
