"""The gate: a new head is held back only if it is clearly worse than the published one."""

from dataclasses import dataclass

import numpy as np
import xxhash

from jtp_dist import metrics
from jtp_dist.storage.documents import Document, digest
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.paths import Workspace

_BASELINE_FILE = "rival.json"
_CONFIDENCE = 0.95
_LEAST_OF_A_CLASS = 10


class BaselineScores(Document):
    """A published head's logits on a new head's validation images."""

    match: str  # A digest of the head and the images.
    logits: list[float]


@dataclass(frozen=True)
class Verdict:
    held_because: str | None = None
    warning: str | None = None


def stored_baseline(workspace: Workspace, new: Checkpoint, published: Checkpoint) -> BaselineScores | None:
    """The scores that `store_baseline` saved for this pair of heads, if it has."""
    scores = BaselineScores.read_if_intact(workspace.run(new.record.tag, new.record.key) / _BASELINE_FILE)
    return scores if scores and scores.match == _match(new, published) else None


def store_baseline(workspace: Workspace, new: Checkpoint, published: Checkpoint, logits: np.ndarray) -> BaselineScores:
    scores = BaselineScores(match=_match(new, published), logits=logits.tolist())
    scores.write(workspace.run(new.record.tag, new.record.key) / _BASELINE_FILE)
    return scores


def _match(new: Checkpoint, published: Checkpoint) -> str:
    return digest(xxhash.xxh3_128_hexdigest(published.head.tobytes()), new.split("validation").images)


def judge(new: Checkpoint, published: Checkpoint, baseline: BaselineScores) -> Verdict:
    """A paired, one-sided bootstrap on per-image loss, over the images that neither head was trained on."""
    split, trained_on = new.split("validation"), set(published.split("train").images)
    fair = np.array([image not in trained_on for image in split.images])
    labels = split.labels[fair]
    if (least := min(int(labels.sum()), int((1 - labels).sum()))) < _LEAST_OF_A_CLASS:
        return Verdict(warning=f"promoted without the gate: one class has only {least} images to compare the heads on")
    ours, theirs = (metrics.losses(logits[fair], labels) for logits in (split.logits, np.array(baseline.logits)))
    # Differences of rounding alone, as between two runs of one head, are no evidence.
    excess = np.where(abs(ours - theirs) > 1e-4, ours - theirs, 0)
    if metrics.share_of_resamples_above_zero(excess, new.record.seed) < _CONFIDENCE:
        return Verdict()
    return Verdict(
        f"the new head's loss is {ours.mean():.3f} and the published one's {theirs.mean():.3f}, "
        f"on {len(labels)} validation images"
    )
