"""The second stage: one part's images, from files to shards."""

from jtp_dist.runtime.world import Seat
from jtp_dist.stages.opened_plan import Work
from jtp_dist.workspace.plans import unpack


def extract(work: Work, part: int, seat: Seat) -> None:
    """Cache the features of this part's images that the cache lacks."""
    with work.part("extract", part) as done:
        if not work.plan.extract[part]:
            return
        store, planned = work.store(), [work.selection.images[number] for number in unpack(work.plan.extract[part])]
        # A rebuild gives rejected files another try.
        missing = [i for i in planned if i not in store] if work.plan.replaced_shards else store.missing(planned)
        if not missing:
            return
        from jtp_dist.stages.worker import Worker

        work.check_sources()
        Worker(work.manifest, work.base, store, work.plan.max_seqlen, seat).extract(missing, work.paths, done)
        if done.lacking:
            work.check_sources()
