"""The third stage: one part's tags, from cached features to a result each."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages.opened_plan import OpenedPlan

if TYPE_CHECKING:
    from jtp_dist.training.run import TagRun

Watch = Callable[["TagRun"], bool]  # Sees each tag after each epoch, and ends the training by returning False.


def train(opened: OpenedPlan, part: int, local: LocalRank, watch: Watch | None = None) -> dict[str, str]:
    """Train this part's tags that have no result yet. Returns the reasons of those that failed."""
    with opened.part("train", part) as done:
        if tags := opened.plan.tags_of(part):
            from jtp_dist.stages.training import Training

            Training(opened, local, done).train(tags, watch)
        return done.failures
