"""Where answers would help most, and whether a new tag has enough of them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.library.corrections import Answer
from jtp_dist.library.split import Splitter
from jtp_dist.library.tag_labels import Labeller, TagLabels
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.review.addition import Addition, TagList
from jtp_dist.review.library import ReviewedLibrary
from jtp_dist.review.ranking import Ranking
from jtp_dist.sources.labels import normalise
from jtp_dist.stages import checks
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.checkpoints import Counts
from jtp_dist.workspace.report import TagReport

# docs/review.md has the quality that 200 answers give. A rare tag runs out of images sooner.
ENOUGH_ANSWERS = 200
_LATEST = 40
_FEW_FINDS = 2  # Among the latest answers.
_LEAST_POSITIVES = 10
_LEAST_F1 = 0.5
_FEW_POSITIVES = 100


class TagSummary(FrozenModel):
    name: str
    state: Literal["new", "no head", "weak", "published"]
    positives: int
    answers: int
    written: dict[int, int]  # By release, the images in whose captions it wrote the tag.
    precision: float | None
    recall: float | None
    average_precision: float | None
    why: str


class Advice(FrozenModel):
    """What to do next with a tag that is not served."""

    enough: bool = False
    text: str
    view: Literal["missing", "library"] | None = None  # Where to go on.
    addition: Addition | None = None  # What the manifest needs.


FOR_A_WEAK_HEAD = Advice(
    text="Its head is not served, since it gives more wrong tags than right ones, or seems to for want of labels. "
    "Answer the Audit and Likely missing, and run again."
)


def summaries(reviewed: ReviewedLibrary, reports: Mapping[str, TagReport], rejected: np.ndarray) -> list[TagSummary]:
    """Tags that are being grown, then the unserved ones, and then the heads that one more example helps most."""
    by_tag = reviewed.answers().by_tag
    tags = dict(reviewed.listed)
    for name in by_tag:
        with suppress(InputError):  # Somebody wrote a name that no tag can have.
            tags[name] = reviewed.tag(name)
    labeller = Labeller(reviewed.catalog(by_tag), reviewed.library.relations)
    found = [
        summary(tag, reviewed, int((~rejected[labeller.label(tag).positives]).sum()), reports.get(name))
        for name, tag in tags.items()
    ]

    def order(tag: TagSummary) -> tuple[bool, bool, float]:
        # The error that is left falls about as the root of the examples, so this is what a few more can remove.
        need = (1 - (tag.average_precision or 0)) / math.sqrt(tag.positives + 1)
        return tag.state != "new", tag.state == "published", -need

    return sorted(found, key=order)


def summary(tag: Tag, reviewed: ReviewedLibrary, positives: int, report: TagReport | None) -> TagSummary:
    listed = tag.name in reviewed.listed
    head = report if listed and report else TagReport(status="failed")
    if not listed:
        why = "not in the manifest yet"
    elif not head.has_head:
        why = head.reason or "not trained yet"
    else:
        faults = {
            "few positives": positives < _FEW_POSITIVES,
            "many wrong tags": (head.precision or 0) < 0.7,
            "misses many": (head.recall or 0) < 0.7,
        }
        why = ", ".join(words for words, holds in faults.items() if holds)
    return TagSummary(
        name=tag.name,
        state="published" if head.extension else "weak" if head.has_head else "no head" if listed else "new",
        positives=positives,
        answers=len(reviewed.answers_for(tag)),
        written=dict(sorted(Counter(reviewed.written(tag).values()).items())),
        why=why,
        **head.model_dump(include={"precision", "recall", "average_precision"}),
    )


def progress(ranking: Ranking | None, labels: TagLabels, positives: int, finds: Sequence[bool], left: int) -> Advice:
    """Judge how far a tag has grown. `finds` marks the yeses in Likely missing, where `left` images remain.

    Only answers in that view count, since a yes is rare among unranked images however many are still to be found.
    """
    if not positives:
        return Advice(text="Answer yes on about ten images that show the tag, to start the ranking.", view="library")
    if ranking is None:
        return Advice(text="The ranking starts once the examples and some other images have been read.")
    latest = sum(finds[-_LATEST:])
    dried_up = not left or (len(finds) >= _LATEST and latest <= _FEW_FINDS)
    if not dried_up and len(finds) < ENOUGH_ANSWERS:
        text = f"Answer pages of Likely missing until yes becomes rare there, or for {ENOUGH_ANSWERS} answers."
        return Advice(text=text, view="missing")
    if positives < _LEAST_POSITIVES:
        text = (
            f"A head needs about {_LEAST_POSITIVES} positives. Find more in the Library view, or give a folder of them."
        )
        return Advice(text=text, view="library")
    if _f1(ranking, labels) < _LEAST_F1:
        text = "The ranking still confuses the tag with other images. Go on in Likely missing, and check your answers."
        return Advice(text=text, view="missing")
    if not dried_up and latest > _LATEST / 4:
        text = "There are enough answers for a head. You still find many, and each that is left costs a little."
        return Advice(enough=True, text=text)
    return Advice(enough=True, text="There are enough answers.")


def _f1(ranking: Ranking, labels: TagLabels) -> float:
    judged = ~np.isnan(ranking.logits) & ~labels.ignored
    tagged = judged & (ranking.logits >= ranking.threshold)
    return 2 * int((tagged & labels.positive).sum()) / int(tagged.sum() + (judged & labels.positive).sum())


def with_next_step(
    advice: Advice,
    manifest: Manifest,
    tag_list: TagList | None,
    reviewed: ReviewedLibrary,
    tag: Tag,
    answers: dict[str, Answer],
    built_in: bool,
) -> Advice:
    """Add what a run would need, by the checks that it applies."""
    split = Splitter(reviewed.catalog({tag.name: answers}), reviewed.library.relations).split(tag)
    train, validation, _ = (Counts(positive=len(yes), negative=len(no)) for yes, no in split.splits)
    if not len(split.positives):
        return advice
    if reason := checks.impossible(tag, train, validation):
        return Advice(text=f"It cannot be trained yet: {reason}.", view=advice.view)
    force = checks.refusal(tag, split, train, validation, force=False) is not None
    rules = (rule for rule in manifest.rules if rule.fits(normalise(tag.name), built_in))
    taken = tag.name in reviewed.listed or any(len(split.positives) >= rule.min_images for rule in rules)
    if taken and not force:
        step = "The next run trains it."
    elif any(tag.name == named.name for named in manifest.tags):
        step = 'Give its entry in the manifest "force: true", since it has fewer images than a run asks for.'
    else:
        return advice.model_copy(update={"addition": tag_list and tag_list.addition(tag.name, force)})
    return advice.model_copy(update={"text": f"{advice.text} {step}"})
