"""Which images each view offers for a tag, and in what order."""

from dataclasses import dataclass

import numpy as np

from jtp_dist.library.tag_labels import TagLabels
from jtp_dist.review.ranking import Ranking


@dataclass(frozen=True)
class Offer:
    images: np.ndarray  # Their numbers, the most deserving first.
    count: int | None = None  # For a view that has an end worth knowing.


def ranked_views(ranking: Ranking, sources: TagLabels, answered: np.ndarray, calibrated: bool) -> dict[str, Offer]:
    """What these count is what `scan` lists, if the ranking is a head's."""
    logits = ranking.logits
    tagged = logits >= ranking.threshold
    # A label that a caption may or may not give is unknown until somebody answers, so it is offered too.
    offered = ~np.isnan(logits) & ~answered & (~sources.ignored | sources.unknown)
    labelled = sources.positive | sources.given

    def offer(mask: np.ndarray, keys: np.ndarray, counted: np.ndarray | None = None) -> Offer:
        images = np.flatnonzero(offered & mask)
        count = int(counted[images].sum()) if counted is not None and calibrated else None
        return Offer(images[np.argsort(keys[images], kind="stable")], count)

    return {
        "missing": offer(~labelled, -logits, counted=tagged),
        "suspect": offer(labelled & (tagged != sources.positive), np.where(tagged, -logits, logits), counted=labelled),
        "uncertain": offer(offered, np.abs(logits - ranking.threshold)),
    }


def written_view(written: np.ndarray, ranking: Ranking | None, answered: np.ndarray) -> Offer:
    """The unanswered images in whose captions `predict` wrote the tag, the least likely first."""
    images = np.flatnonzero(written & ~answered)
    if ranking:
        images = images[np.argsort(ranking.logits[images], kind="stable")]
    return Offer(images, len(images))
