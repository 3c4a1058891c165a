"""What the page asks for: the tags, a page of images for one of them, and its answers saved."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import Damaged, InputError
from jtp_dist.library.catalog import among
from jtp_dist.library.corrections import Answer
from jtp_dist.library.hashes import hash_file
from jtp_dist.library.image_table import hex_hashes, raw_hashes
from jtp_dist.library.tag_labels import TagLabels
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.review import advice, examples
from jtp_dist.review.advice import Advice, TagSummary
from jtp_dist.review.library import AnswerChange, ReviewedLibrary
from jtp_dist.review.pooler import Pooler
from jtp_dist.review.ranking import rank
from jtp_dist.review.views import Offer, ranked_views, scanned_views, written_view
from jtp_dist.runtime.world import LocalRank
from jtp_dist.storage.decoding import name_as_text
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.library import open_workspace
from jtp_dist.workspace.records import TagFindings
from jtp_dist.workspace.releases import StoredRelease
from jtp_dist.workspace.report import TagReport

log = logging.getLogger(__name__)

PAGE = 20
View = Literal["missing", "suspect", "uncertain", "answered", "library", "written"]
_EXAMPLES_EXTRACTED = 32  # A tag with fewer ranked positives gets its uncached ones extracted, up to this many.
_REFRESH_SECONDS = 30


class ShownImage(FrozenModel):
    hash: str
    path: str
    source_says: Literal["tagged", "negative", "untagged", "unconfirmed", "unlabelled"]
    written_by: int | None  # The release that wrote the tag into the image's caption.
    probability: float | None
    answer: Answer | None


class Coverage(FrozenModel):
    total: int
    ranked: int
    waiting: int  # Cached, or being extracted, and soon ranked.
    uncached: int
    problem: str | None


class Page(FrozenModel):
    tag: TagSummary
    view: View
    images: list[ShownImage]
    more: bool
    ranked: bool  # False while the tag has no ranked positive or negative.
    scanned: bool  # Whether the missing and suspect labels are those that `scan` found.
    preparing: int  # The tag's examples that are about to be ranked.
    counts: dict[str, int]  # Of the views that have an end worth knowing.
    finds: list[int]  # How many were yes in each page's worth of answers on images that lacked the tag.
    advice: Advice | None
    coverage: Coverage


class _Release(NamedTuple):
    path: Path
    heads: dict[str, str]  # The tag key of each served head.
    reports: dict[str, TagReport]


class Review:
    """Any thread may ask. One thread calls `work`, which makes more and more of the library rankable."""

    def __init__(self, manifest: Manifest, local: LocalRank, extract: bool = False) -> None:
        self._manifest = manifest
        self._workspace = open_workspace(manifest)
        self._extract_all = extract
        self._pooler = Pooler(manifest, local)
        self.reviewed = ReviewedLibrary(manifest, examples.unlisted_folders(manifest))
        self.problem: str | None = None  # Why `work` is failing.
        self._wanted: set[str] = set()  # Examples that go first.
        self._refreshed = time.monotonic()
        self._backlog = self._pooler.backlog(self.reviewed.library)
        self._solving = threading.Lock()
        self._release: _Release | None = None

    def work(self) -> bool:
        """Do a few seconds of extracting or pooling. Returns False if there is nothing to do now."""
        library = self.reviewed.library
        if time.monotonic() > self._refreshed + _REFRESH_SECONDS or library is not self._backlog.library:
            self._pooler.refresh()
            self._refreshed = time.monotonic()
            self._backlog = self._pooler.backlog(library)
        _, _, cached, uncached = self._backlog
        first = library.catalog.images.search.numbers(raw_hashes(self._wanted.copy()))
        if len(lacking := first[among(first, uncached)]):
            self._pooler.extract(library, lacking)
        elif len(cached):
            self._pooler.pool(library, cached[np.argsort(~np.isin(cached, first), kind="stable")])
        elif self._extract_all and len(uncached):
            self._pooler.extract(library, uncached)
        else:
            return False
        self._backlog = self._pooler.backlog(library)
        return True

    def coverage(self) -> Coverage:
        library, ranked, cached, uncached = self._backlog
        return Coverage(
            total=len(library.catalog.images),
            ranked=ranked,
            waiting=len(cached) + len(uncached) if self._extract_all else len(cached),
            uncached=0 if self._extract_all else len(uncached),
            problem=self.problem,
        )

    def tags(self) -> list[TagSummary]:
        return advice.summaries(self.reviewed, self._current().reports)

    def start(self, name: str, folder: Path | None) -> Tag:
        """Check a new tag's name, and answer yes on each image of its folder of examples."""
        tag = self.reviewed.tag(name)
        if folder is None:
            return tag
        images = list(dict.fromkeys(map(hash_file, examples.checked_images_in(folder))))
        if not all(image in self.reviewed.images for image in images):
            examples.remember(self._manifest, folder)
            self.reviewed = ReviewedLibrary(self._manifest, examples.unlisted_folders(self._manifest))
        if not all(image in self.reviewed.images for image in images):
            raise InputError(f"{folder} lies in a source that leaves its images out. Copy them to another folder.")
        before = self.reviewed.answers_for(tag)
        self.reviewed.save(tag, [AnswerChange(image=image, label="1", was=before.get(image)) for image in images])
        return tag

    def page(self, name: str, view: View | None, without: Sequence[str] = (), search: str = "") -> Page:
        """The first images of a view, apart from those in `without`. No `view` stands for the most useful one."""
        reviewed = self.reviewed
        vectors = self._pooler.vectors
        images = reviewed.images
        tag = reviewed.tag(name)
        answers = reviewed.answers_for(tag)
        answered = images.search.numbers(raw_hashes(answers))  # The latest is last.
        sources = reviewed.labels(tag, {})
        labels = reviewed.labels(tag, answers)
        rows = vectors.rows_of(images)
        is_answered = np.zeros(len(images), bool)
        is_answered[answered] = True
        with self._solving:  # Solves side by side would only slow each other.
            ranking = rank(vectors.x, rows, labels, is_answered)
        preparing = self._ask_for_examples(reviewed, labels.positive, rows >= 0)

        view = view or ("missing" if labels.positive.any() else "library")
        views = ranked_views(ranking, sources, is_answered) if ranking else {}
        if findings := self._findings(tag.name):
            views |= scanned_views(findings, images, sources, is_answered, views.get("missing"))
        views["answered"] = Offer.of(answered[::-1], ranking, sources, len(answered))
        views["library"] = Offer.of(reviewed.matching(search) if search else np.arange(len(images)), ranking, sources)
        written = reviewed.written(tag)
        if written:
            views["written"] = written_view(images.search.numbers(raw_hashes(written)), ranking, sources, is_answered)
        offer = views.get(view) or Offer.of(answered[:0], None, sources)
        unseen = np.flatnonzero(~np.isin(offer.images, [reviewed.number(image) for image in without]))

        report = self._current().reports.get(tag.name)
        summary = advice.summary(tag, reviewed, int(labels.positive.sum()), len(answers), report)
        finds = labels.positive[answered[~sources.positive[answered]]].tolist()
        built_in = tag.name in self._pooler.base.labels
        has_head = summary.state == "published"
        return Page(
            tag=summary,
            view=view,
            images=[
                _shown(reviewed, offer.images[at], offer.logits[at], sources, answers, written) for at in unseen[:PAGE]
            ],
            more=len(unseen) > PAGE,
            ranked=ranking is not None,
            preparing=preparing,
            scanned=findings is not None,
            counts={name: offer.count for name, offer in views.items() if offer.count is not None},
            finds=[sum(finds[max(end - PAGE, 0) : end]) for end in range(len(finds), 0, -PAGE)][::-1],
            advice=None if has_head else advice.advise(self._manifest, reviewed, tag, answers, finds, built_in),
            coverage=self.coverage(),
        )

    def _ask_for_examples(self, reviewed: ReviewedLibrary, positive: np.ndarray, ranked: np.ndarray) -> int:
        room = max(_EXAMPLES_EXTRACTED - np.count_nonzero(positive & ranked), 0)
        lacking = np.flatnonzero(positive & ~ranked)
        backlog = self._backlog
        if backlog.library is reviewed.library:  # It then tells which images have failed.
            lacking = lacking[among(lacking, backlog.cached) | among(lacking, backlog.uncached)]
        self._wanted.update(hex_hashes(reviewed.images.hashes[lacking[:room]]))
        return len(lacking[:room])

    def _findings(self, tag: str) -> TagFindings | None:
        """What `scan` found with the head that the tag has now."""
        findings = TagFindings.read_if_intact(TagFindings.path(self._workspace, tag))
        return findings if findings and findings.head == self._current().heads.get(tag) else None

    def _current(self) -> _Release:
        """A nightly run may replace the current release at any time."""
        path = self._workspace.current.resolve()
        if self._release is None or self._release.path != path:
            release = StoredRelease.current(self._workspace)
            try:
                reports = release.report().tags if release else {}
            except (Damaged, FileNotFoundError) as error:
                log.warning("the heads' figures are not shown: %s", error)
                reports = {}
            self._release = _Release(path, release.state.heads if release else {}, reports)
        return self._release


def _shown(
    reviewed: ReviewedLibrary,
    number: int,
    logit: float,
    sources: TagLabels,
    answers: dict[str, Answer],
    written: dict[str, int],
) -> ShownImage:
    image = reviewed.images.hashes[number].tobytes().hex()
    states = {
        "tagged": sources.positive[number],
        "negative": sources.given[number],
        "unconfirmed": sources.unknown[number],
        "untagged": any(labelled[number] for labelled in reviewed.library.catalog.labelled),
    }
    return ShownImage(
        hash=image,
        path=name_as_text(reviewed.images.path(number)),
        source_says=next((state for state, holds in states.items() if holds), "unlabelled"),
        written_by=written.get(image),
        probability=None if np.isnan(logit) else metrics.probabilities(np.array([logit]))[0],
        answer=answers.get(image),
    )
