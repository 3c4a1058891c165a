"""The gate's baseline: the published head's logits on a new head's drawn validation images."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jtp_dist.features.cache import FeatureCache
from jtp_dist.release import gate
from jtp_dist.workspace.checkpoints import Checkpoint

if TYPE_CHECKING:
    from jtp_dist.features.scorer import Scorer


def score_baselines(pairs: Sequence[tuple[Checkpoint, Checkpoint]], cache: FeatureCache, scorer: "Scorer") -> None:
    """Score and store the baseline of each new and published head, in one pass, unless one of its images is gone."""
    images = [new.split("validation").drawn.images for new, _ in pairs]

    def score() -> None:
        whole = [number for number, own in enumerate(images) if cache.store.has(own).all()]
        requests = [(pairs[number][1].head, images[number]) for number in whole]
        for number, logits in zip(whole, scorer.own_logits(requests, cache.store), strict=True):
            gate.store_baseline(cache.workspace, *pairs[number], logits)

    cache.with_repair([image for own in images for image in own], score)
