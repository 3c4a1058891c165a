"""Write a stream of predictions into caption files. Rank 0 alone writes, and records each batch before it does."""

import logging
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jtp_dist.inference.captions import edit
from jtp_dist.inference.captions.history import CaptionHistory
from jtp_dist.inference.captions.locator import CaptionLocator, Refused, labels_elsewhere, read_caption
from jtp_dist.inference.tagging.job import PredictOptions, Predictor, Results, readable
from jtp_dist.inference.tagging.vocabulary import Tagged
from jtp_dist.library.written import Addition, WrittenBatch
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World
from jtp_dist.sources.labels import normalise
from jtp_dist.storage import decoding, files
from jtp_dist.storage.documents import FrozenModel, digest
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)
Changed = Callable[[Path, list[str]], object]

# A batch is written at either limit, so a kill loses little work.
_BATCH_CAPTIONS = 1000
_BATCH_SECONDS = 20
_WRITERS = 16  # Each mostly waits for the disk's flush.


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
    extended: int = 0
    unchanged: int = 0
    tags_added: int = 0
    removed_before: int = 0
    denied: int = 0
    unreadable: list[BadImage]
    refused: list[BadImage]  # Images whose captions could not take some or all of their tags.


@dataclass(frozen=True)
class _CaptionEdit:
    image: Path
    target: Path
    before: bytes | None  # None if the target does not exist.
    content: bytes
    tags: list[str]
    addition: Addition


@dataclass(frozen=True)
class Captioning:
    manifest: Manifest
    paths: Sequence[Path]
    predicting: PredictOptions
    options: CaptionOptions

    def run(self, world: World, changed: Changed | None) -> CaptionsWritten:
        """Call it on every rank. `changed` is called on rank 0, with each caption and the tags that it gained."""
        predictor = Predictor.open(self.manifest, self.paths, replace(self.predicting, with_hashes=True), world)
        with ExitStack() as held:
            if not self.options.dry_run:
                lock = predictor.published.release.workspace.captions_lock
                world.first(lambda: held.enter_context(files.locked(lock, "the writing of captions")))
            return predictor.run(lambda results: _Writer(self, predictor, changed).write(results))


class _Writer:
    def __init__(self, job: Captioning, predictor: Predictor, changed: Changed | None) -> None:
        self._options = job.options
        self._changed = changed
        self._names = predictor.vocabulary.names
        self._release = predictor.published.release
        self._locator = CaptionLocator(job.manifest, job.paths, job.options.out, self._names)
        self._history = CaptionHistory(job.manifest, self._names)
        self._counts = Counter[str](images=len(predictor.images))
        self._refused: list[BadImage] = []
        self._batch: dict[Path, _CaptionEdit] = {}
        self._batch_began = time.monotonic()

    def write(self, results: Results) -> CaptionsWritten:
        unreadable: list[BadImage] = []
        for tagged in readable(results, unreadable):
            try:
                self._consider(tagged)
            except (Refused, decoding.NotText) as reason:
                self._refuse(tagged.path, reason)
            if len(self._batch) >= _BATCH_CAPTIONS or time.monotonic() - self._batch_began >= _BATCH_SECONDS:
                self._flush()
        self._flush()
        lists = {"unreadable": unreadable, "refused": self._refused}
        facts = {"release": self._release.number, "dry_run": self._options.dry_run}
        return CaptionsWritten.model_validate({**self._counts, **lists, **facts})

    def _consider(self, tagged: Tagged) -> None:
        caption = self._locator.of(tagged.path)
        own, target, habits, others = caption
        if target in self._batch:  # Two paths lead to one folder.
            self._flush()
        before = read_caption(target)
        old = before if before is not None or target == own else read_caption(own)
        if habits.annotated or edit.is_annotation(old or b""):
            if target == own or edit.is_annotation(before or b""):
                raise Refused(f"{target} is for annotations, such as boxes, and not for tags. Give --out a new folder")
            old = before
        tags = [self._names[number] for number in tagged.ranked()]
        withheld = {"denied": self._history.denied(tagged.path, tagged.hash)}
        if not self._options.restore and old is not None:
            withheld["removed_before"] = self._history.written_before(tagged.hash, (own, target))
        new = edit.add_tags(old or b"", str(target), tags, habits, set().union(*withheld.values()))
        for tag in new.withheld:
            self._counts[next(why for why, labels in withheld.items() if normalise(tag) in labels)] += 1
        if new.unfit:
            self._refuse(tagged.path, f"the style or the encoding of {target} cannot hold {', '.join(new.unfit)}")
        if new.content == (before or b""):
            self._counts["unchanged"] += before is not None and not new.unfit
            return
        if before is not None and not os.access(target, os.W_OK):
            raise Refused(f"{target} is read-only")
        theirs = labels_elsewhere(caption, tagged.path.name, tags, with_caption=True) if others else set()
        if others and old is None and labels_elsewhere(caption, tagged.path.name, tags, with_caption=False) - theirs:
            raise Refused(f"its caption is in {others[-1]}, which a new caption file would hide")
        ours = [label for label in new.labels if label not in theirs]
        in_copies = [label for label in ours if label in self._history.own_labels(tagged.hash)]
        addition = Addition(tagged.hash, str(target), " ".join(ours), " ".join(in_copies))
        self._batch[target] = _CaptionEdit(tagged.path, target, before, new.content, new.added, addition)

    def _flush(self) -> None:
        changes = list(self._batch.values())
        self._batch = {}
        for change in changes if self._options.dry_run else self._store(changes):
            self._counts["created" if change.before is None else "extended"] += 1
            self._counts["tags_added"] += len(change.tags)
            if self._changed and change.tags:
                self._changed(change.target, change.tags)
        self._batch_began = time.monotonic()

    def _store(self, changes: list[_CaptionEdit]) -> list[_CaptionEdit]:
        """Record the changes, make them, and record which were made. Returns those."""
        path = self._release.workspace.written / f"{uuid.uuid4().hex}.json"

        def record(changes: list[_CaptionEdit], finished: bool) -> None:
            additions = [change.addition for change in changes if change.tags]
            mirrored = self._options.out is not None
            batch = WrittenBatch(
                release=self._release.number, mirrored=mirrored, finished=finished, additions=additions
            )
            if additions:
                batch.write(path)
            else:
                path.unlink(missing_ok=True)

        record(changes, finished=False)
        with ThreadPoolExecutor(_WRITERS) as threads:
            refusals = list(threads.map(_replace, changes))
        made = []
        for change, refusal in zip(changes, refusals, strict=True):
            if refusal:
                self._refuse(change.image, refusal)
            else:
                made.append(change)
        record(made, finished=True)
        return made

    def _refuse(self, image: Path, reason: object) -> None:
        self._refused.append(BadImage(path=str(image), reason=str(reason)))
        log.info("%s", terminal.printable(f"not tagged: {image}: {reason}"))


def _replace(change: _CaptionEdit) -> str | None:
    """Replace a caption by one rename. Returns the reason, if it was left alone."""
    target = change.target
    # The draft's name is always the same, so that the next run takes over one that a kill has left.
    draft = target.with_name(f"{files.DRAFT_PREFIX}{digest(target.name)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(change.content)
        if read_caption(target) != change.before:
            return f"{target} changed in the meantime. Run the command again"
        if change.before is not None:
            with suppress(PermissionError):  # Only root may give a file away, and some disks have no modes.
                shutil.copymode(target, draft)
                os.chown(draft, -1, target.stat().st_gid)
                os.chown(draft, target.stat().st_uid, -1)
        files.publish(draft, target)
    except Refused as reason:
        return str(reason)
    except PermissionError:
        return f"{target.parent} may not be written to"
    except OSError as error:
        error.filename = error.filename or str(target)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()
    return None
