"""Which images each view offers for a tag, and in what order.

Missing and suspect labels are those that `scan` found with the tag's head. The page's own solve stands in for a tag
that has no head, or whose head has not been scanned.
"""

from dataclasses import dataclass

import numpy as np

from jtp_dist.library.image_table import ImageTable, raw_hashes
from jtp_dist.library.tag_labels import TagLabels
from jtp_dist.review.ranking import Ranking
from jtp_dist.workspace.records import TagFindings


@dataclass(frozen=True)
class Offer:
    images: np.ndarray  # Their numbers, the most deserving first.
    logits: np.ndarray  # NaN where there is no score to show.
    count: int | None  # For a view that has an end worth knowing.

    @classmethod
    def of(cls, images: np.ndarray, ranking: Ranking | None, sources: TagLabels, count: int | None = None) -> "Offer":
        # While a tag is grown, its unanswered images count as negatives, and its probabilities are far too low.
        logits = ranking.logits[images] if ranking and sources.positive.any() else np.full(len(images), np.nan)
        return cls(images, logits, count)


def ranked_views(ranking: Ranking, sources: TagLabels, answered: np.ndarray) -> dict[str, Offer]:
    margins = ranking.logits - ranking.threshold
    doubts = np.where(sources.positive, -margins, margins)
    untagged, labelled = _unanswered(sources, answered)

    def offer(mask: np.ndarray, keys: np.ndarray, counted: np.ndarray | None = None) -> Offer:
        images = np.flatnonzero(mask & ~np.isnan(margins))
        count = int(counted[images].sum()) if counted is not None and sources.positive.any() else None
        return Offer.of(images[np.argsort(keys[images])], ranking, sources, count)

    return {
        "missing": offer(untagged, -margins, counted=margins >= 0),
        "suspect": offer(labelled & (doubts > 0), -doubts, counted=labelled),
        "uncertain": offer(untagged | labelled, np.abs(margins)),
    }


def scanned_views(
    findings: TagFindings, library: ImageTable, sources: TagLabels, answered: np.ndarray, ranked: Offer | None
) -> dict[str, Offer]:
    """The findings that still hold. After the missing tags that the head found, those that were `ranked` follow."""

    def offer(found: dict[str, float], mask: np.ndarray) -> Offer:
        images = library.search.numbers(raw_hashes(found))
        holds = (images >= 0) & mask[images]
        return Offer(images[holds], np.array([*found.values()])[holds], int(holds.sum()))

    untagged, labelled = _unanswered(sources, answered)
    missing = offer(findings.missing, untagged)
    if ranked:
        rest = ranked.images[~np.isin(ranked.images, missing.images)]
        logits = np.concatenate([missing.logits, np.full(len(rest), np.nan)])
        missing = Offer(np.concatenate([missing.images, rest]), logits, missing.count)
    return {"missing": missing, "suspect": offer(findings.suspect, labelled)}


def written_view(written: np.ndarray, ranking: Ranking | None, sources: TagLabels, answered: np.ndarray) -> Offer:
    """The unanswered images in whose captions `predict` wrote the tag, the least likely first."""
    images = np.sort(written[written >= 0])
    images = images[~answered[images]]
    if ranking:
        images = images[np.argsort(ranking.logits[images], kind="stable")]
    return Offer.of(images, ranking, sources, len(images))


def _unanswered(sources: TagLabels, answered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the images to ask about: those that lack a label for the tag, and those that have one."""
    # A label that a caption may or may not give is unknown until somebody answers, so it is offered too.
    offered = ~answered & (~sources.ignored | sources.unknown)
    labelled = sources.positive | sources.given
    return offered & ~labelled, offered & labelled
