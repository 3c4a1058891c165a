"""The second stage: one part's images, from files to shards."""

from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.plans import decode_numbers


def extract(opened: OpenedPlan, part: int, local: LocalRank) -> None:
    """Cache the features of this part's images that the cache lacks."""
    with opened.part("extract", part) as done:
        if not opened.plan.extract[part]:
            return
        from jtp_dist.runtime.compute import choose_trunk_dtype, take_device

        device, _ = take_device(local)
        done.note_device(device, choose_trunk_dtype(device))
        precisions = {planned.tag.precision for planned in opened.plan.tags_of(part)}
        if device.type == "cuda" and precisions:  # Learn now, and not after hours of extraction, whether it can train.
            from jtp_dist.training.rehearsal import rehearse

            rehearse(opened.scorer(local), opened.plan.bits, precisions)
        images = opened.hashes(decode_numbers(opened.plan.extract[part]))
        opened.cache(local, done).fill(images, retry_rejected=bool(opened.plan.replaced_shards))
