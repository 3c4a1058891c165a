"""The second stage: one part's images, from files to shards."""

from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.plans import decode_numbers


def extract(opened: OpenedPlan, part: int, local: LocalRank) -> None:
    """Cache the features of this part's images that the cache lacks."""
    with opened.part("extract", part) as done:
        if not opened.plan.extract[part]:
            return
        store, planned = (
            opened.store(),
            [opened.selection.images[number] for number in decode_numbers(opened.plan.extract[part])],
        )
        # A rebuild gives rejected files another try.
        missing = [i for i in planned if i not in store] if opened.plan.replaced_shards else store.missing(planned)
        if not missing:
            return
        from jtp_dist.stages.worker import Worker

        opened.check_sources()
        Worker(opened.manifest, opened.base, store, opened.plan.max_seqlen, local).extract(missing, opened.paths, done)
        if done.lacking:
            opened.check_sources()
