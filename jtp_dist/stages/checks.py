"""The checks by which a plan refuses a tag, or a whole run."""

import logging
import shutil
from collections.abc import Sequence

from jtp_dist.data.split import TagSplits
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Tag
from jtp_dist.workspace.checkpoints import Counts
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import SourceCount

log = logging.getLogger(__name__)

LEAST_TRAINING = 100
LEAST_VALIDATION = 40
LEAST_STEP = 16
RATIOS = 0.25, 1.5  # Positives to negatives.


def impossible(tag: Tag, train: Counts, validation: Counts) -> str | None:
    """Why the tag cannot be trained even with --force, or None."""
    for name in ("positive", "negative"):
        if not getattr(train, name):
            found = getattr(validation, name)
            return (
                f"all {found} of its {name} images are needed for validation" if found else f"it has no {name} images"
            )
        if not getattr(validation, name):
            return f"it has no {name} images to validate on"
    images, step = train.positive + train.negative, tag.batch * tag.accumulate
    return f"its {images} training images are too few for one step of {step}" if images < step else None


def refusal(tag: Tag, split: TagSplits, train: Counts, validation: Counts, force: bool) -> str | None:
    if reason := impossible(tag, train, validation):
        nearest = " or ".join(f'"{label}"' for label in split.suggestions)
        return f"{reason}; did you mean {nearest}?" if nearest else reason
    if force or tag.force:
        return None
    low, high = RATIOS
    if "negatives_per_positive" in tag.model_fields_set:  # With some room for rounding.
        low, high = min(low, 0.9 / tag.negatives_per_positive), max(high, 1.1 / tag.negatives_per_positive)
    ratio, faults = train.positive / train.negative, []
    if (images := train.positive + train.negative) < LEAST_TRAINING:
        faults.append(f"{images} training images are under {LEAST_TRAINING}")
    if (images := validation.positive + validation.negative) < LEAST_VALIDATION:
        faults.append(f"{images} validation images are under {LEAST_VALIDATION}")
    if ratio > high or (ratio < low and not split.capped):
        faults.append(f"its ratio of positives to negatives, {ratio:.2f}, is outside {RATIOS[0]} to {RATIOS[1]}")
    if tag.batch * tag.accumulate < LEAST_STEP:
        faults.append(f"batch × accumulate is under {LEAST_STEP}")
    return f"{', and '.join(faults)}. Fix that, or give --force" if faults else None


def check_shrinking(today: Sequence[SourceCount], released: Sequence[SourceCount]) -> None:
    """A source is matched by its kind and folder, or by its place in the list if it has moved."""
    unmatched = dict(enumerate(released))
    places = {(source.kind, source.root) for source in today}
    for number, source in enumerate(today):
        same = [at for at, old in unmatched.items() if (old.kind, old.root) == (source.kind, source.root)]
        old = unmatched.pop(same[0]) if same else unmatched.get(number)
        if old and not same and (old.kind != source.kind or (old.kind, old.root) in places):
            continue
        if old and 2 * source.images < old.images:
            raise InputError(
                f"the source {source.root} has {source.images} images, and had {old.images} at the last release. "
                "Check its disk, or give --allow-shrink if that is meant."
            )


def check_disk(workspace: Workspace, needed: int) -> None:
    if needed > (free := shutil.disk_usage(workspace.cache).free):
        log.warning(
            "the cache will not fit: it needs %.1f MiB more, and the disk of %s has %.1f MiB free. "
            "Free some space, set cache.path, or lower cache.max_seqlen.",
            *(needed / 2**20, workspace.cache, free / 2**20),
        )
