"""A tag's audit as the page shows it: its open questions, and how far its answers settle the head's precision."""

from dataclasses import dataclass

import numpy as np

from jtp_dist.library import audit
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.library.tag_labels import TagLabels
from jtp_dist.manifest.settings import Tag
from jtp_dist.review.library import ReviewedLibrary
from jtp_dist.review.ranking import Ranking
from jtp_dist.storage.documents import FrozenModel


class AuditProgress(FrozenModel):
    counted: int
    yes: int  # Among those that count.
    unanswered: int  # The images that questions are drawn from.
    unscored: int  # A draw is fair only once the head has scored every cached image.
    to_settle: int


@dataclass(frozen=True)
class TagAudit:
    open: np.ndarray  # The images' numbers, in the order in which they were drawn.
    population: list[str]
    progress: AuditProgress

    @classmethod
    def of(
        cls,
        reviewed: ReviewedLibrary,
        tag: Tag,
        sources: TagLabels,
        labels: TagLabels,
        head: Ranking,
        cached: np.ndarray,
    ) -> "TagAudit":
        """`labels` are the `sources` with the answers."""

        def lacks_label(image: str) -> bool:
            number = reviewed.images.number(image)
            return number is not None and bool(sources.drawable[number])

        answers = reviewed.answers_for(tag)
        audits = audit.Audits.beside(reviewed.table).following(reviewed.library.successors)
        own = audits.of(tag.name, answers, lacks_label)
        tagged = (head.logits >= head.threshold) & (labels.positive | labels.given | labels.drawable)
        population = hex_hashes(reviewed.images.hashes[tagged & labels.drawable])
        yes = sum(answers[image] == "1" for image in own.counted)
        progress = AuditProgress(
            counted=len(own.counted),
            yes=yes,
            unanswered=len(population),
            unscored=int(np.count_nonzero(cached & np.isnan(head.logits))),
            to_settle=audit.answers_to_settle(int(tagged.sum()), len(population), yes, len(own.counted) - yes),
        )
        return cls(reviewed.numbers(own.open), population, progress)
