"""A tag's audit as the page shows it: its open questions, and how far its answers settle the head's precision."""

from dataclasses import dataclass, replace

import numpy as np

from jtp_dist.library.audit import Audits, answers_to_settle
from jtp_dist.library.catalog import without
from jtp_dist.library.gaps import audit_of, label_gaps
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.library.tag_labels import Labeller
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
    def of(cls, reviewed: ReviewedLibrary, tag: Tag, head: Ranking, cached: np.ndarray) -> "TagAudit":
        """The answers that count are those that a run would count."""
        answers = reviewed.answers_for(tag)
        audits = Audits.beside(reviewed.table).following(reviewed.library.successors, [tag.name], reviewed.resolve)
        catalog = replace(reviewed.catalog({tag.name: answers}), audits=audits)
        images = Labeller(catalog, reviewed.library.relations).label(tag)
        own = audit_of(tag.name, images, catalog)
        labels = reviewed.labels(tag, answers)
        tagged = (head.logits >= head.threshold) & (labels.positive | labels.given | labels.drawable)
        negatives = np.flatnonzero(tagged & labels.drawable)
        gaps = label_gaps(tag.name, images, [negatives], catalog)  # A source may say that an absent label is a no.
        population = hex_hashes(reviewed.images.hashes[without(negatives, gaps.sure)]) if gaps else []
        yes = sum(answers[image] == "1" for image in own.counted)
        progress = AuditProgress(
            counted=len(own.counted),
            yes=yes,
            unanswered=len(population),
            unscored=int(np.count_nonzero(cached & np.isnan(head.logits))),
            to_settle=answers_to_settle(int(tagged.sum()), len(population), yes, len(own.counted) - yes),
        )
        return cls(reviewed.numbers(own.open), population, progress)
