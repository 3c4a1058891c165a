"""A published head's scores on the library. An image that the head was trained on has its left-out score."""

from collections.abc import Mapping

import numpy as np
import scipy

from jtp_dist.inference.scan.findings import left_out_scores
from jtp_dist.library.image_table import Images, ImageTable
from jtp_dist.release.calibration import calibrate
from jtp_dist.review.ranking import Ranking
from jtp_dist.storage import arrays
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.records import TagFindings
from jtp_dist.workspace.releases import StoredRelease

FORMAT = 1


class HeadScores:
    """It starts from what is on the disk, and reads no features. `ranking` is replaced, and never changed.

    The checkpoint has the positives and the hardest negatives, so the first pages are good at once.
    """

    def __init__(self, release: StoredRelease, tag: str, checkpoint: Checkpoint, library: ImageTable) -> None:
        self.key = release.state.heads[tag]
        self.head = checkpoint.head
        self._library = library
        self._path = release.workspace.review_scores(tag)
        threshold = calibrate(checkpoint, release.state.listed[tag]).threshold
        self.ranking = Ranking(np.full(len(library), np.nan, np.float32), float(scipy.special.logit(threshold)))

        stored = arrays.read_if_intact(self._path, FORMAT)
        if stored and stored["head"].tobytes() == self.key.encode():
            self._take(stored["images"], stored["logits"])
        findings = TagFindings.read_if_intact(TagFindings.path(release.workspace, tag))
        if findings and findings.head == self.key:
            found = findings.missing | findings.suspect
            self._take(list(found), np.array(list(found.values())))
        left_out = left_out_scores(checkpoint)
        self.is_solved = bool(left_out.images)
        for scored in (checkpoint.answers, checkpoint.split("validation").drawn, checkpoint.split("test"), left_out):
            self._take(scored.images, scored.logits)

    def add(self, logits: Mapping[str, float]) -> None:
        """Take in more of the head's logits, and keep them all for the next start."""
        self._take(list(logits), np.array(list(logits.values())))
        scored = ~np.isnan(self.ranking.logits)
        stored = {"images": self._library.hashes[scored], "logits": self.ranking.logits[scored]}
        arrays.write(self._path, FORMAT, stored | {"head": np.frombuffer(self.key.encode(), np.uint8)})

    def _take(self, images: Images, logits: np.ndarray) -> None:
        numbers = self._library.search.numbers(images)
        merged = self.ranking.logits.copy()
        merged[numbers[numbers >= 0]] = logits[numbers >= 0]
        self.ranking = Ranking(merged, self.ranking.threshold)
