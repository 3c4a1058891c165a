"""The gate's baseline: the published head's logits on a new head's validation images."""

from typing import TYPE_CHECKING

import numpy as np

from jtp_dist.features.cache import FeatureCache
from jtp_dist.release import gate
from jtp_dist.workspace.checkpoints import Checkpoint

if TYPE_CHECKING:
    from jtp_dist.features.scorer import Scorer


def score_baseline(
    new: Checkpoint, published: Checkpoint, cache: FeatureCache, scorer: "Scorer"
) -> gate.BaselineScores | None:
    """Score and store the baseline. Returns None if one of the images is gone."""
    images = new.split("validation").images

    def score() -> np.ndarray | None:
        if not cache.store.has(images).all():
            return None
        return scorer.logits(scorer.upload([published.head]), cache.store, images)[:, 0]

    logits = cache.with_repair(images, score)
    return None if logits is None else gate.store_baseline(cache.workspace, new, published, logits)
