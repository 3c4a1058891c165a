"""The third stage: one part's tags, from cached features to a result each."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jtp_dist.runtime.world import Seat
from jtp_dist.stages.opened_plan import Work

if TYPE_CHECKING:
    from jtp_dist.training.run import Run

Watch = Callable[["Run"], bool]  # Sees each tag after each epoch, and ends the training by returning False.


def train(work: Work, part: int, seat: Seat, watch: Watch | None = None) -> dict[str, str]:
    """Train this part's tags that have no result yet. Returns the reasons of those that failed."""
    with work.part("train", part) as done:
        if tags := work.plan.tags_of(part):
            from jtp_dist.stages.training import Training

            Training(work, seat, done).train(tags, watch)
        return done.failures
