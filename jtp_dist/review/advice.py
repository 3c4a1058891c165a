"""Where answers would help most, and whether a new tag has enough of them."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.library.corrections import Answer
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.split import Splitter
from jtp_dist.library.tag_labels import Labeller
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.review.library import ReviewedLibrary
from jtp_dist.sources.labels import normalise
from jtp_dist.stages import checks
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.checkpoints import Counts
from jtp_dist.workspace.report import TagReport

# docs/review.md has the quality that 200 answers give. A rare tag runs out of images sooner.
ENOUGH_ANSWERS = 200
_LATEST = 40
_FEW_FINDS = 2  # Among the latest answers.
_FEW_POSITIVES = 100


class TagSummary(FrozenModel):
    name: str
    state: Literal["new", "no head", "published"]
    positives: int
    answers: int
    written: dict[int, int]  # By release, the images in whose captions it wrote the tag.
    precision: float | None
    recall: float | None
    average_precision: float | None
    why: str


class Advice(FrozenModel):
    """What to do next with a tag that has no head."""

    enough: bool
    text: str
    additions: dict[str, list[str]] = {}  # The entries that the manifest needs, by its key.


def summaries(reviewed: ReviewedLibrary, reports: dict[str, TagReport]) -> list[TagSummary]:
    """Tags that are being grown, then those without a head, and then the heads that one more example helps most."""
    by_tag = reviewed.answers().by_tag
    tags = dict(reviewed.listed)
    for name in by_tag:
        with suppress(InputError):  # Somebody wrote a name that no tag can have.
            tags[name] = reviewed.tag(name)
    labeller = Labeller(reviewed.catalog(by_tag), reviewed.library.relations)
    found = [
        summary(tag, reviewed, len(labeller.label(tag).positives), len(by_tag.get(name, ())), reports.get(name))
        for name, tag in tags.items()
    ]

    def order(tag: TagSummary) -> tuple[bool, bool, float]:
        # The error that is left falls about as the root of the examples, so this is what a few more can remove.
        need = (1 - (tag.average_precision or 0)) / math.sqrt(tag.positives + 1)
        return tag.state != "new", tag.state != "no head", -need

    return sorted(found, key=order)


def summary(tag: Tag, reviewed: ReviewedLibrary, positives: int, answers: int, report: TagReport | None) -> TagSummary:
    listed = tag.name in reviewed.listed
    head = report if listed and report and report.extension else TagReport(status="failed")
    if not listed:
        why = "not in the manifest yet"
    elif not head.extension:
        why = (report and report.reason) or "not trained yet"
    else:
        faults = {
            "few positives": positives < _FEW_POSITIVES,
            "many wrong tags": (head.precision or 0) < 0.7,
            "misses many": (head.recall or 0) < 0.7,
        }
        why = ", ".join(words for words, holds in faults.items() if holds)
    return TagSummary(
        name=tag.name,
        state="published" if head.extension else "no head" if listed else "new",
        positives=positives,
        answers=answers,
        written=dict(sorted(Counter(reviewed.written(tag).values()).items())),
        why=why,
        **head.model_dump(include={"precision", "recall", "average_precision"}),
    )


def advise(
    manifest: Manifest,
    reviewed: ReviewedLibrary,
    tag: Tag,
    answers: dict[str, Answer],
    finds: Sequence[bool],
    built_in: bool,
) -> Advice:
    """Judge the tag by the checks that a run applies. `finds` marks the yeses among answers on untagged images."""
    split = Splitter(reviewed.catalog({tag.name: answers}), reviewed.library.relations).split(tag)
    train, validation, _ = (Counts(positive=len(yes), negative=len(no)) for yes, no in split.splits)
    if not len(split.positives):
        return Advice(enough=False, text="Answer yes on about ten images that show the tag, to start the ranking.")
    if reason := checks.impossible(tag, train, validation):
        return Advice(enough=False, text=f"It cannot be trained yet: {reason}.")

    latest = sum(finds[-_LATEST:])
    dried_up = len(finds) >= _LATEST and latest <= _FEW_FINDS
    enough = dried_up or len(finds) >= ENOUGH_ANSWERS or len(answers) == len(reviewed.images)
    if not enough:
        text = f"It can be trained now, but keep going until yes becomes rare, or for {ENOUGH_ANSWERS} answers."
    elif latest > _LATEST / 4:
        text = "There are enough answers for a head. You still find many, and a run takes those left for negatives."
    else:
        text = "There are enough answers."

    force = checks.refusal(tag, split, train, validation, force=False) is not None
    rules = (rule for rule in manifest.rules if rule.fits(normalise(tag.name), built_in))
    taken = tag.name in reviewed.listed or any(len(split.positives) >= rule.min_images for rule in rules)
    additions = {"sources": _source_entries(manifest, reviewed, answers)}
    if force or not taken:
        name = _quoted(tag.name)
        additions["tags"] = [f"{{name: {name}, force: true}}" if force else f"{{name: {name}}}"]
    additions = {key: entries for key, entries in additions.items() if entries}
    if force and any(tag.name == named.name for named in manifest.tags):
        text += ' Give its entry in the manifest "force: true", since it has fewer images than a run asks for.'
        del additions["tags"]
    elif not additions:
        text += " The next run trains it."
    return Advice(enough=enough, text=text, additions=additions)


def _source_entries(manifest: Manifest, reviewed: ReviewedLibrary, answers: dict[str, Answer]) -> list[str]:
    """The folders of examples that the answers need, as sources."""
    sources = reviewed.images.sources[reviewed.images.search.numbers(raw_hashes(answers))]
    used = np.unique(sources[sources >= len(manifest.sources)]).tolist()
    return [f"{{kind: tree, path: {_quoted(str(reviewed.library.sources[source].root))}}}" for source in used]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # A JSON string is also a YAML one.
