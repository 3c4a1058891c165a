"""Keep a review up to date with its manifest and its workspace, since people edit and run while the page is open."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from jtp_dist.errors import JtpDistError, explained
from jtp_dist.library.audit import audits_path
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.review import examples
from jtp_dist.review.addition import TagList
from jtp_dist.review.library import AnswerChange, stamp_of
from jtp_dist.review.session import Review
from jtp_dist.runtime.world import LocalRank
from jtp_dist.storage.documents import digest
from jtp_dist.workspace.paths import Workspace

log = logging.getLogger(__name__)


class LiveReview:
    """Threads may share it. `latest` never waits for the library to be read again, so answers are saved through it."""

    def __init__(self, path: Path, load: Callable[[], Manifest], local: LocalRank, extract: bool = False) -> None:
        """`load` reads the manifest at `path`."""
        self.path = path
        self.problem: str | None = None  # Why `latest` is out of date.
        self._load = load
        self._local = local
        self._extract = extract
        self._lock = threading.Lock()
        manifest = load()
        self._workspace = Workspace.of(manifest)
        self._stamp = self._inputs()
        self.latest = Review(manifest, local, extract, TagList(path))
        examples.take_remembered_folders(self.latest.reviewed.images, self._workspace)

    def current(self) -> Review:
        """The review for today's manifest and release. If they cannot be read, the one before, and a `problem`."""
        with self._lock:
            if self._inputs() != self._stamp:
                try:
                    self._reopen()
                except (JtpDistError, OSError) as error:
                    self.problem = f"the page is out of date, since {explained(error)}"
                    log.warning("%s", self.problem)
            return self.latest

    def version(self) -> str:
        """It changes with the manifest, the release, the answers and the audits."""
        table = self.latest.reviewed.table
        return digest(self._stamp, stamp_of(table), stamp_of(audits_path(table)))

    def start(self, name: str, folder: Path | None) -> tuple[Tag, list[str]]:
        """Check a tag's name, and answer yes on each image of its folder of examples. Also name the broken ones."""
        review = self.current()
        released = review.release.state.listed if review.release else ()
        tag = review.reviewed.tag(name, known=(*released, *review.pooler.base.labels))
        if folder is None:
            return tag, []
        images, broken = examples.take_folder(folder, review.reviewed.images, self._workspace)
        if not all(image in review.reviewed.images for image in images):
            with self._lock:
                self._reopen()
        reviewed = self.latest.reviewed
        before = reviewed.answers_for(tag)
        reviewed.save(tag, [AnswerChange(image=image, label="1", was=before.get(image)) for image in images])
        return tag, broken

    def _reopen(self) -> None:
        self._stamp = self._inputs()
        self.latest = Review(self._load(), self._local, self._extract, TagList(self.path), self.latest)
        self._workspace = self.latest.workspace
        self.problem = None

    def _inputs(self) -> tuple[object, ...]:
        return stamp_of(self.path), self._workspace.current.resolve(), stamp_of(self._workspace.examples)
