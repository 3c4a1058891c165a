"""The checks by which a plan refuses a tag, or a whole run."""

import graphlib
import itertools
import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.features.costs import advice_on_bits, cache_bytes
from jtp_dist.library.labelling import SourceCount
from jtp_dist.library.split import TagSplits
from jtp_dist.manifest.chosen_tags import choose_tags
from jtp_dist.manifest.recipes import can_skip_validation, needs_validation, takes_steps, unused_settings
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.model.architecture import Sizes
from jtp_dist.model.base import Base
from jtp_dist.training.task import epoch_counts
from jtp_dist.workspace.checkpoints import Counts
from jtp_dist.workspace.paths import Workspace

log = logging.getLogger(__name__)

LEAST_TRAINING = 100
LEAST_VALIDATION = 40
LEAST_STEP = 16
LEAST_TO_LEAVE_OUT = 3  # Images of a class, for left-out scores to judge it.
RATIOS = 0.25, 1.5  # Positives to negatives.
_FEWEST_LOST_ROWS = 3


def impossible(tag: Tag, train: Counts, validation: Counts) -> str | None:
    """Why the tag cannot be trained even with --force, or None."""
    for name in ("positive", "negative"):
        trained, held_out = getattr(train, name), getattr(validation, name)
        if not trained and not held_out:
            return f"it has no {name} images"
        if not trained:
            return f"all {held_out} of its {name} images are needed for validation. Lower validation_samples"
        if not held_out and not can_skip_validation(tag):
            return f"it has no {name} images to validate on"
        if not held_out and trained < LEAST_TO_LEAVE_OUT:
            return f"it has only {trained} {name} images, and needs {LEAST_TO_LEAVE_OUT}"
    images = train.positive + train.negative
    step = tag.batch * tag.accumulate
    if takes_steps(tag) and images < step:
        return f"its {images} training images are too few for one step of {step}. Lower batch"
    return None


def refusal(tag: Tag, split: TagSplits, train: Counts, validation: Counts, force: bool) -> str | None:
    """Why the tag is not trained, or None. The sanity limits are the single-tag trainer's, on an epoch's images."""
    if reason := impossible(tag, train, validation):
        nearest = " or ".join(f'"{label}"' for label in split.suggestions)
        return f"{reason}; did you mean {nearest}?" if nearest else reason
    if force or tag.force:
        return None
    train, validation = epoch_counts(tag, train, least=1), epoch_counts(tag, validation, tag.validation_samples)
    low, high = RATIOS
    if "negatives_per_positive" in tag.model_fields_set:  # With some room for rounding.
        low, high = min(low, 0.9 / tag.negatives_per_positive), max(high, 1.1 / tag.negatives_per_positive)
    ratio, faults = train.positive / train.negative, []
    if (images := train.positive + train.negative) < LEAST_TRAINING:
        faults.append(f"{images} training images in an epoch ({train.positive} positive) are under {LEAST_TRAINING}")
    if (images := validation.positive + validation.negative) < LEAST_VALIDATION:
        faults.append(f"{images} validation images are under {LEAST_VALIDATION}")
    if ratio > high or (ratio < low and not split.capped):
        faults.append(f"its ratio of positives to negatives, {ratio:.2f}, is outside {RATIOS[0]} to {RATIOS[1]}")
    if takes_steps(tag) and tag.batch * tag.accumulate < LEAST_STEP:
        faults.append(f"batch × accumulate is under {LEAST_STEP}")
    return f'{", and ".join(faults)}. To train it all the same, give --force or set "force: true"' if faults else None


def check_chosen_tags(manifest: Manifest, asked: Sequence[str]) -> None:
    """Refuse a slip in --tags before the library is read, unless only the library can tell which tags there are."""
    if not manifest.rules:
        choose_tags(manifest.tags, asked)


def check_resolution(kept: Sequence[str], planned: Collection[str], before: int) -> None:
    """`kept` are the tags that would keep their heads, although max_seqlen is no longer the one `before`."""
    if left_out := [name for name in kept if name not in planned]:
        raise InputError(f"max_seqlen has changed, and the head of {left_out[0]} is for {before}. Leave out --tags.")
    for name in kept:  # It is pinned, or refused.
        log.warning("%s keeps its head, whose threshold and figures are for a max_seqlen of %d", name, before)


def check_implications(own: Mapping[str, Collection[str]], built_in: Mapping[str, Collection[str]]) -> None:
    """A cycle of implications crashes the clients, also one that closes through the base's own tags."""
    graph: dict[str, set[str]] = {}
    waiting = list(own)
    while waiting:
        if (name := waiting.pop()) not in graph:
            graph[name] = {*own.get(name, ()), *built_in.get(name, ())}
            waiting += graph[name]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        steps = [
            f"{a} implies {b}" if b in own.get(a, ()) else f"{a} implies {b} in the base"
            for a, b in itertools.pairwise(cycle)
        ]
        raise InputError(f"implies: {', and '.join(steps)}. Such a cycle crashes the clients, so remove one.") from None


def setting_warnings(tag: Tag, validation: Counts) -> list[str]:
    """No setting is ignored in silence."""
    if needs_validation(tag) and not (validation.positive and validation.negative):
        return ["its own recipe is not tried, since it has too few images to validate it on. Add images"]
    return unused_settings(tag)


def built_in_warning(tag: Tag, base: Base) -> list[str]:
    if tag.name not in base.labels:
        return []
    older = ", and the older client gets no file for it" if 1 in base.architecture.extension_outputs else ""
    return [
        f"the base has this tag: clients use our weights with the base's threshold, category and implications{older}. "
        'To avoid that, give the tag another name and set "positive"'
    ]


def check_shrinking(
    today: Sequence[SourceCount], released: Sequence[SourceCount], accept_labels: bool
) -> list[SourceCount]:
    """Raise if a source has lost half of the most that it has had, and else return today's with those peaks.

    A source is matched by its kind and folder, or by its place in the list if it has moved.
    """
    unmatched = dict(enumerate(released))
    todays = {(source.kind, source.root) for source in today}
    checked = list(today)
    for number, source in enumerate(today):
        same = [at for at, old in unmatched.items() if (old.kind, old.root) == (source.kind, source.root)]
        old = unmatched.pop(same[0]) if same else unmatched.get(number)
        if old is None or (not same and (old.kind != source.kind or (old.kind, old.root) in todays)):
            continue
        images = max(old.images, old.most_images)
        labelled = 0 if accept_labels else max(old.labelled, old.most_labelled)
        if 2 * source.images < images:
            raise InputError(
                f"the source {source.root} has {source.images} images, and had {images} in an earlier release. "
                "Check its disk, or give --allow-shrink if that is meant."
            )
        if 2 * source.labelled < labelled:
            raise InputError(
                f"the source {source.root} has labels for {source.labelled} images, and had them for {labelled} in "
                "an earlier release. Repair its table or captions, or give --allow-shrink if that is meant."
            )
        peaks = {"most_images": max(images, source.images), "most_labelled": max(labelled, source.labelled)}
        if (peaks["most_images"], peaks["most_labelled"]) != (source.images, source.labelled):
            checked[number] = source.model_copy(update=peaks)
    return checked


def check_corrections(table: Path | None, rows: int, released: int) -> None:
    """Rows are only ever added to the table, so fewer than the last release had may be lost answers."""
    fewer = f"{table} has {rows:,} rows, and the last release had {released:,} corrections"
    if 2 * rows < released and released - rows >= _FEWEST_LOST_ROWS:
        raise InputError(f"{fewer}. Restore the file, or give --allow-shrink if that is meant.")
    if rows < released:
        log.warning("%s. If you deleted none, an editor may have saved an older copy over it", fewer)


def check_disk(workspace: Workspace, patches: np.ndarray, sizes: Sizes, bits: int) -> int:
    """Return the bytes that new images with these patch counts add to the cache, and warn if they will not fit."""
    needed = cache_bytes(patches, sizes, bits)
    if needed > (free := shutil.disk_usage(workspace.cache).free):
        log.warning(
            "the cache will not fit: it needs %.1f MiB more, and the disk of %s has %.1f MiB free. "
            "%sFree some space, set cache.path, or lower cache.max_seqlen.",
            *(needed / 2**20, workspace.cache, free / 2**20, advice_on_bits(patches, sizes, bits, free)),
        )
    return needed
