"""Bring our tags in the caption files up to date with a stream of predictions. Rank 0 alone writes."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.inference.captions import edit
from jtp_dist.inference.captions.choice import TagChooser
from jtp_dist.inference.captions.ledger import BATCH, CaptionChange, Changed, Ledger, TagCounts
from jtp_dist.inference.captions.libraries import open_ledger
from jtp_dist.inference.captions.locator import CaptionFile, CaptionLocator, Refused, read_caption
from jtp_dist.inference.tagging.job import PredictOptions, Predictor, Results, readable
from jtp_dist.inference.tagging.vocabulary import Tagged
from jtp_dist.library.written.finder import check_dangling
from jtp_dist.library.written.record import WrittenCaption, WrittenTag
from jtp_dist.library.written.text import owned_bytes, with_owned, withdraw
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World
from jtp_dist.sources.labels import normalise
from jtp_dist.storage import decoding
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)

_BATCH_SECONDS = 20  # A batch is written after this long too, so a kill loses little work.


@dataclass(frozen=True, kw_only=True)
class CaptionOptions:
    out: Path | None = None
    dry_run: bool = False
    restore: bool = False  # Whether to add tags again that the user removed after an earlier write.


class CaptionsWritten(FrozenModel):
    release: int
    dry_run: bool
    images: int
    created: int = 0
    extended: int = 0  # The existing captions that gained or lost tags.
    deleted: int = 0  # The captions that we had created, and whose last tag was withdrawn.
    unchanged: int = 0
    tags_added: int = 0
    tags_withdrawn: int = 0
    removed_before: int = 0
    denied: int = 0
    written: TagCounts  # Our tags that the captions now hold.
    unreadable: list[BadImage]
    refused: list[BadImage]  # Images whose captions could not take some or all of their tags.


@dataclass(frozen=True)
class Captioning:
    manifest: Manifest
    paths: Sequence[Path]
    predicting: PredictOptions
    options: CaptionOptions

    def run(self, world: World, changed: Changed) -> CaptionsWritten:
        """Call it on every rank. `changed` is called on rank 0."""
        out = self.options.out
        if out and out.exists() and not out.is_dir():
            raise InputError(f"--out: {out} is a file. Give a folder.")
        predictor = Predictor.open(self.manifest, self.paths, replace(self.predicting, with_hashes=True), world)

        def write(results: Results) -> CaptionsWritten:
            with open_ledger(self.manifest, self.paths, out, self.options.dry_run) as ledger:
                for folder, matches in zip(ledger.folders, ledger.matches, strict=True):
                    check_dangling(ledger.finder, folder, matches)
                ledger.settle()
                ledger.mark_identical_images()
                ledger.save()
                written = _Writer(self, predictor, ledger, changed).write(results)
                ledger.save()
                return written

        return predictor.run(write)


class _Writer:
    def __init__(self, job: Captioning, predictor: Predictor, ledger: Ledger, changed: Changed) -> None:
        self._job = job
        self._ledger = ledger
        self._changed = changed
        self._release = predictor.published.release.number
        self._chooser = TagChooser(predictor, ledger, not job.predicting.tags, job.options.restore)
        self._locator = CaptionLocator(
            job.manifest, job.paths, job.options.out, predictor.vocabulary.names, ledger.read_owned
        )
        self._counts = Counter[str](images=len(predictor.images))
        self._refused: list[BadImage] = []
        self._done: set[Path] = set()  # Two paths may lead to one caption.
        self._batch: list[CaptionChange] = []
        self._batch_began = time.monotonic()

    def write(self, results: Results) -> CaptionsWritten:
        options = self._job.options
        unreadable: list[BadImage] = []
        for tagged in readable(results, unreadable):
            try:
                self._consider(tagged)
            except (Refused, decoding.NotText) as reason:
                self._refuse(tagged.path, reason)
            if len(self._batch) >= BATCH or time.monotonic() - self._batch_began >= _BATCH_SECONDS:
                self._flush()
        self._flush()
        return CaptionsWritten(
            release=self._release,
            dry_run=options.dry_run,
            written=self._ledger.counts([options.out] if options.out else self._job.paths),
            unreadable=unreadable,
            refused=self._refused,
            **self._counts,
        )

    def _consider(self, tagged: Tagged) -> None:
        caption = self._locator.of(tagged.path)
        target = caption.target
        if target in self._done:
            self._counts["unchanged"] += 1
            return
        self._done.add(target)
        before = read_caption(target)
        # A new caption under --out starts from the image's own.
        start = target if before is not None else caption.own
        old = before if start == target else self._locator.read(caption.own)
        if caption.habits.annotated or edit.is_annotation(old or b""):
            if target == caption.own or edit.is_annotation(before or b""):
                raise Refused(f"{target} is for annotations, such as boxes, and not for tags. Give --out a new folder")
            old = before
        written = self._ledger.entry(start, old, caption.habits.source.encoding) or WrittenCaption(tagged.hash, {}, {})
        written = written._replace(image=tagged.hash, mirrored=target != caption.own)
        change, unfit = self._updated(tagged, caption, old, written)
        if unfit:
            self._refuse(tagged.path, f"the style, encoding or size of {target} cannot hold {', '.join(unfit)}")
        if (change.after or b"") != (before or b""):
            if target.is_symlink():
                raise Refused(f"{target} is a symbolic link. Write into the folder that it leads to, or give --out")
            self._batch.append(change._replace(before=before))
        elif before is None:
            self._ledger.forget_deleted(target, tagged.hash)
        elif not unfit:
            self._counts["unchanged"] += 1

    def _updated(
        self, tagged: Tagged, caption: CaptionFile, old: bytes | None, written: WrittenCaption
    ) -> tuple[CaptionChange, list[str]]:
        """The change that brings a caption up to date, and the tags that the caption cannot hold."""
        habits = caption.habits
        canonical = self._ledger.relations.canonical
        owned = owned_bytes(written, old)
        theirs = set(map(canonical, edit.labels_in(owned or b"", str(caption.target), habits)))
        choice = self._chooser.choose(tagged, written.tags, written.removed)
        self._counts.update(why for name, why in choice.withheld.items() if canonical(normalise(name)) not in theirs)

        # Where the owner has added one of our tags too, the owner's stays.
        leaving = [label for label in written.tags if label in choice.withdrawn or canonical(label) in theirs]
        content, kept = withdraw(written, old, leaving, habits.source.encoding)
        lacking = [name for name in choice.wanted if canonical(normalise(name)) not in theirs]
        new = edit.add_tags(content or b"", str(caption.target), lacking, habits)
        if new.added:
            content = new.content
            added = {normalise(name): WrittenTag(self._release, choice.wanted[name]) for name in new.added}
            keys = set(map(self._chooser.key, added))
            removed = {label: tag for label, tag in kept.removed.items() if self._chooser.key(label) not in keys}
            kept = kept._replace(tags=kept.tags | added, removed=removed, separator=new.separator)
            kept = with_owned(kept, content, owned)
        withdrawn = {label: tag for label, tag in written.tags.items() if label not in kept.tags}
        return CaptionChange(tagged.path, caption.target, old, content, kept, new.added, withdrawn), new.unfit

    def _flush(self) -> None:
        for change, refusal in zip(self._batch, self._ledger.commit(self._batch), strict=True):
            if refusal:
                self._refuse(change.image, refusal)
                continue
            self._counts["created" if change.before is None else "deleted" if change.after is None else "extended"] += 1
            self._counts.update(tags_added=len(change.added), tags_withdrawn=len(change.withdrawn))
            if change.added or change.withdrawn:
                self._changed(change.caption, change.added, list(change.withdrawn))
        self._batch = []
        self._batch_began = time.monotonic()

    def _refuse(self, image: Path, reason: object) -> None:
        self._refused.append(BadImage(path=str(image), reason=str(reason)))
        log.info("%s", terminal.printable(f"not tagged: {image}: {reason}"))
