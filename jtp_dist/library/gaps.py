"""Which of a tag's negatives may only lack its label, and what can tell how many of those show the tag."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jtp_dist.library.audit import Audit
from jtp_dist.library.catalog import Catalog, among, union, without
from jtp_dist.library.tag_labels import TagImages


@dataclass(frozen=True)
class LabelGaps:
    sure: np.ndarray  # The negatives that are known to lack the tag.
    sources: tuple[int, ...]  # Those of its negatives, unless most of its positives come from elsewhere.
    complete_sources: tuple[int, ...]  # Those of its negatives in which an absent label is a no.
    audit: dict[str, float]


def label_gaps(tag: str, labels: TagImages, splits: Sequence[np.ndarray], catalog: Catalog) -> LabelGaps | None:
    """`splits` holds each split's negatives. None if a folder, an answer or a source denies the tag of each."""
    complete = tuple(source for source in labels.pool.sources if source in catalog.complete)
    negatives = np.concatenate(splits)
    sure = among(negatives, union(labels.given, labels.corrected.negatives))
    for source in complete:
        sure |= catalog.labelled[source].take(negatives)
    for answers in catalog.explicit:
        sure |= answers.cover(negatives, labels.names)
    if sure.all():
        return None
    from_pool = labels.pool.mask.take(without(labels.positives, union(labels.chosen, labels.in_folders)))
    is_typical = 2 * np.count_nonzero(from_pool) > len(without(labels.positives, labels.chosen))
    sources = labels.pool.sources if is_typical else ()
    return LabelGaps(np.sort(negatives[sure]), sources, complete, audit_of(tag, labels, catalog).counted)


def audit_of(tag: str, labels: TagImages, catalog: Catalog) -> Audit:
    def lacks_label(image: str) -> bool:
        number = catalog.images.number(image)
        return number is not None and labels.pool.mask[number] and not among(np.array([number]), labels.settled)[0]

    return catalog.audits.of(tag, catalog.corrections.get(tag, {}), lacks_label)
