"""What the page asks for, under one manifest and one release: the tags, a page of images, and its answers saved."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import Damaged, InputError
from jtp_dist.images.grid import grid
from jtp_dist.library import audit
from jtp_dist.library.corrections import Answer
from jtp_dist.library.tag_labels import TagLabels
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.review import advice, attention
from jtp_dist.review.addition import TagList
from jtp_dist.review.advice import Advice, TagSummary
from jtp_dist.review.auditing import AuditProgress, TagAudit
from jtp_dist.review.head_scores import HeadScores
from jtp_dist.review.library import AnswerChange, Hash, ReviewedLibrary
from jtp_dist.review.pooler import Pooler
from jtp_dist.review.ranking import Ranking, rank
from jtp_dist.review.views import Offer, ranked_views, written_view
from jtp_dist.runtime.world import LocalRank
from jtp_dist.storage.decoding import name_as_text
from jtp_dist.storage.documents import Document, FrozenModel
from jtp_dist.workspace.keys import slug
from jtp_dist.workspace.library import open_workspace
from jtp_dist.workspace.releases import StoredRelease
from jtp_dist.workspace.report import TagReport

log = logging.getLogger(__name__)

PAGE = 20
View = Literal["missing", "suspect", "uncertain", "answered", "library", "written", "audit"]
_EXAMPLES_EXTRACTED = 32  # A tag with fewer ranked positives gets its uncached ones extracted, up to this many.
_REFRESH_SECONDS = 30
_HEADS_KEPT = 8
_BROKEN_NAMED = 5


class ShownImage(FrozenModel):
    hash: Hash
    path: str
    source_says: Literal["tagged", "negative", "untagged", "unconfirmed", "unlabelled"]
    written_by: int | None  # The release that wrote the tag into the image's caption.
    probability: float | None
    cached: bool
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
    ranked: bool  # False while the tag has no head, and no ranked positive or negative.
    head: str | None  # The tag key of the head whose scores these are. None stands for the page's own solve.
    preparing: int  # The tag's examples that are about to be ranked.
    counts: dict[str, int]  # Of the views that have an end worth knowing.
    finds: list[int]  # How many were yes in each page's worth of answers in Likely missing.
    advice: Advice | None
    audit: AuditProgress | None  # In that view.
    notes: list[str]
    coverage: Coverage


class Searched(Document):
    """The images that were answered in a tag's view Likely missing."""

    images: list[str] = []


class Review:
    """Any thread may ask. One thread calls `work`, which makes more and more of the library rankable."""

    def __init__(
        self,
        manifest: Manifest,
        local: LocalRank,
        extract: bool = False,
        tag_list: TagList | None = None,
        earlier: "Review | None" = None,
    ) -> None:
        self.workspace = open_workspace(manifest)
        self.release = StoredRelease.current(self.workspace)
        self.reviewed = ReviewedLibrary(manifest, self.release)
        self.pooler: Pooler = Pooler(manifest, self.reviewed, local, earlier.pooler if earlier else None)
        self.problem: str | None = None  # Why `work` is failing.
        self._manifest = manifest
        self._extract_all = extract
        self._tag_list = tag_list
        self._reports = self._read_reports()
        self._head = lru_cache(_HEADS_KEPT)(self._open_head)
        self._watched: HeadScores | None = None  # Of the tag that a page last asked about.
        self._wanted = np.zeros(len(self.reviewed.images), bool)  # Examples that go first.
        self._refreshed = -math.inf
        self._solving = threading.Lock()
        self._saving = threading.Lock()

    def work(self) -> bool:
        """Do a few seconds of scoring, extracting or pooling. Returns False if there is nothing to do now."""
        pooler = self.pooler
        if time.monotonic() > self._refreshed + _REFRESH_SECONDS:
            pooler.refresh()
            self._refreshed = time.monotonic()
        stock = pooler.stock
        head = self._watched
        unpooled = stock.cached & (stock.rows < 0)
        unextracted = stock.uncached & (stock.rows < 0)
        if head and len(numbers := np.flatnonzero(stock.cached & np.isnan(head.ranking.logits))):
            head.add(pooler.score(head.head, numbers))
        elif len(numbers := np.flatnonzero(unextracted & self._wanted)):
            pooler.extract(numbers)
        elif len(numbers := np.flatnonzero(unpooled)):
            pooler.pool(numbers[np.argsort(~self._wanted[numbers], kind="stable")])
        elif self._extract_all and stock.uncached.any():
            pooler.extract(np.flatnonzero(stock.uncached))
        else:
            return False
        return True

    def coverage(self, name: str | None = None) -> Coverage:
        """How much of the library the tag's head has scored or, without one, has its even vector."""
        stock = self.pooler.stock
        head = self._watch(self.reviewed.tag(name)) if name else None
        lacking = np.isnan(head.ranking.logits) if head else stock.rows < 0
        cached, uncached = (int(np.count_nonzero(lacking & mask)) for mask in (stock.cached, stock.uncached))
        return Coverage(
            total=len(lacking),
            ranked=len(lacking) - int(np.count_nonzero(lacking)),
            waiting=cached + uncached if self._extract_all else cached,
            uncached=0 if self._extract_all else uncached,
            problem=self.problem,
        )

    def tags(self) -> list[TagSummary]:
        return advice.summaries(self.reviewed, self._reports, self.pooler.stock.rejected)

    def page(
        self,
        name: str,
        view: View | None,
        without: Sequence[str] = (),
        search: str = "",
        only: Sequence[str] = (),
    ) -> Page:
        """The first images of a view, apart from those in `without`, or else the images `only` as they are now.

        No `view` stands for the most useful one.
        """
        reviewed = self.reviewed
        stock = self.pooler.stock
        tag = reviewed.tag(name)
        answers = reviewed.answers_for(tag)
        answered = reviewed.mask(answers)
        sources = reviewed.labels(tag, {})
        labels = reviewed.labels(tag, answers)
        head = self._watch(tag)
        ranking = head.ranking if head else self._solve(labels, answered)
        # While a tag is grown, its unanswered images count as negatives, and its probabilities are far too low.
        calibrated = bool(head or sources.positive.any())

        view = view or ("missing" if labels.positive.any() else "library")
        views = ranked_views(ranking, sources, answered, calibrated) if ranking else {}
        views["answered"] = Offer(reviewed.numbers(answers)[::-1], len(answers))
        views["library"] = Offer(reviewed.matching(search) if search else np.arange(len(answered)))
        if written := reviewed.written(tag):
            views["written"] = written_view(reviewed.mask(written), ranking, answered)
        audited = None
        if view == "audit" and head:
            audited = TagAudit.of(reviewed, tag, head.ranking, stock.cached)
            views["audit"] = Offer(audited.open, len(audited.open))
            without = ()  # An answer counts only once those before it are given, so none is passed over.
        offered = views[view].images if view in views else np.zeros(0, int)
        shown = reviewed.numbers(only) if only else offered[~reviewed.mask(without)[offered]][:PAGE]

        positives = int(np.count_nonzero(labels.positive & ~stock.rejected))
        summary = advice.summary(tag, reviewed, positives, self._reports.get(tag.name))
        searched = set(self._searched(tag).images)
        finds = [answer == "1" for image, answer in answers.items() if image in searched]
        advised = advice.FOR_A_WEAK_HEAD if summary.state == "weak" else None
        if summary.state in ("new", "no head"):
            left = len(views["missing"].images) if ranking else 0
            advised = self._with_next_step(advice.progress(ranking, labels, positives, finds, left), tag, answers)
        scores = ranking if calibrated and view != "audit" else None  # A score would sway an audit's answer.
        return Page(
            tag=summary,
            view=view,
            images=[self._shown(number, tag, sources, scores) for number in shown],
            ranked=ranking is not None,
            head=head.key if head else None,
            preparing=0 if head else self._ask_for_examples(labels.positive),
            counts={name: offer.count for name, offer in views.items() if offer.count is not None},
            finds=[sum(finds[max(end - PAGE, 0) : end]) for end in range(len(finds), 0, -PAGE)][::-1],
            advice=advised,
            audit=audited.progress if audited else None,
            notes=self._notes(summary, head, labels.positive & stock.rejected),
            coverage=self.coverage(tag.name),
        )

    def save(self, name: str, view: View | None, changes: Sequence[AnswerChange]) -> dict[str, Answer | None]:
        """Save the answers that were given in this view, and return the answer that each image has now."""
        tag = self.reviewed.tag(name)
        now = self.reviewed.save(tag, changes)
        if view == "missing":
            with self._saving:
                Searched(images=sorted({*self._searched(tag).images, *now})).write(self._searched_path(tag))
        return now

    def draw(self, name: str) -> None:
        """Add a page of questions to the tag's audit, unless it has open ones."""
        reviewed = self.reviewed
        tag = reviewed.tag(name)
        head = self._watch(tag)
        if head is None:
            raise InputError(f'"{tag.name}" has no head to audit. Run the manifest first.')
        with self._saving:
            audited = TagAudit.of(reviewed, tag, head.ranking, self.pooler.stock.cached)
            if unscored := audited.progress.unscored:
                raise InputError(f"a fair draw must wait until the head has scored {unscored:,} more images.")
            if not len(audited.open):
                audit.draw(reviewed.table, tag.name, audited.population, PAGE)

    def where_it_looks(self, name: str, image: str, side: int) -> bytes | None:
        """The image's thumbnail, lit where the tag's head finds it. None without a head, a file or cached features."""
        head = self._head(self.reviewed.tag(name).name)
        thumbnail = self.reviewed.thumbnail(image, side)
        if not head or not thumbnail or image not in self.pooler.store:
            return None
        scorer = self.pooler.scorer
        evidence = attention.evidence(scorer.pool("fp32"), head.head, self.pooler.store.read(image))
        height, width = self.reviewed.library.catalog.shapes[self.reviewed.number(image)].tolist()
        return attention.spotlight(thumbnail, evidence.reshape(grid(height, width, scorer.max_seqlen)))

    def _read_reports(self) -> dict[str, TagReport]:
        try:
            return self.release.report().tags if self.release else {}
        except (Damaged, FileNotFoundError) as error:
            log.warning("the heads' figures are not shown: %s", error)
            return {}

    def _open_head(self, name: str) -> HeadScores | None:
        """A head fits only the base and the resolution that it was trained for, and the manifest may name others."""
        release = self.release
        today = self.pooler.base_id.key, self._manifest.cache.max_seqlen
        if (
            not release
            or name not in self.reviewed.listed
            or (release.state.base.key, release.state.max_seqlen) != today
        ):
            return None
        checkpoint = release.checkpoint(name)
        return HeadScores(release, name, checkpoint, self.reviewed.images) if checkpoint else None

    def _watch(self, tag: Tag) -> HeadScores | None:
        head = self._watched = self._head(tag.name)
        return head

    def _solve(self, labels: TagLabels, answered: np.ndarray) -> Ranking | None:
        stock = self.pooler.stock
        with self._solving:  # Solves side by side would only slow each other.
            return rank(stock.x, stock.rows, labels, answered)

    def _ask_for_examples(self, positive: np.ndarray) -> int:
        stock = self.pooler.stock
        room = max(_EXAMPLES_EXTRACTED - np.count_nonzero(positive & (stock.rows >= 0)), 0)
        lacking = np.flatnonzero(positive & (stock.rows < 0) & (stock.cached | stock.uncached))[:room]
        self._wanted[lacking] = True
        return len(lacking)

    def _searched(self, tag: Tag) -> Searched:
        return Searched.read_if_intact(self._searched_path(tag)) or Searched()

    def _searched_path(self, tag: Tag) -> Path:
        return self.workspace.review / "searched" / f"{slug(tag.name)}.json"

    def _with_next_step(self, progress: Advice, tag: Tag, answers: dict[str, Answer]) -> Advice:
        usable = {image: answer for image, answer in answers.items() if image not in self.pooler.store.rejected}
        built_in = tag.name in self.pooler.base.labels
        return advice.with_next_step(progress, self._manifest, self._tag_list, self.reviewed, tag, usable, built_in)

    def _notes(self, tag: TagSummary, head: HeadScores | None, broken: np.ndarray) -> list[str]:
        notes = []
        if head and not head.is_solved:
            notes.append("The head was trained without a solve, so it judges labels that it has learnt.")
        if not head and tag.state in ("weak", "published"):
            notes.append(
                "These are not the head's scores: its checkpoint is lost, or the manifest names another base or "
                "max_seqlen. Run the manifest."
            )
        if len(numbers := np.flatnonzero(broken)):
            paths = ", ".join(name_as_text(self.reviewed.images.path(number)) for number in numbers[:_BROKEN_NAMED])
            notes.append(f"Positives that cannot be decoded are not counted ({len(numbers):,}): {paths}")
        return notes

    def _shown(self, number: int, tag: Tag, sources: TagLabels, ranking: Ranking | None) -> ShownImage:
        reviewed = self.reviewed
        image = reviewed.images.hashes[number].tobytes().hex()
        states = {
            "tagged": sources.positive[number],
            "negative": sources.given[number],
            "unconfirmed": sources.unknown[number],
            "untagged": any(labelled[number] for labelled in reviewed.library.catalog.labelled),
        }
        logit = ranking.logits[number] if ranking else np.nan
        return ShownImage(
            hash=image,
            path=name_as_text(reviewed.images.path(number)),
            source_says=next((state for state, holds in states.items() if holds), "unlabelled"),
            written_by=reviewed.written(tag).get(image),
            probability=None if np.isnan(logit) else metrics.probabilities(np.array([logit]))[0],
            cached=bool(self.pooler.stock.cached[number]),
            answer=reviewed.answers_for(tag).get(image),
        )
