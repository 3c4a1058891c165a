"""What `scan` and `submit` leave for `prune`, `review` and `status` to read."""

from pathlib import Path

from jtp_dist.storage.documents import Document
from jtp_dist.workspace.keys import slug
from jtp_dist.workspace.paths import Workspace


class ScanRecord(Document):
    """The images of the last scan, whose features `prune` keeps."""

    release: int
    feature_key: str
    images: list[str]


class TagFindings(Document):
    """One tag's rows in the last scan of it: the head's logits by image hash, the most confident first."""

    head: str  # The tag key of the head that was scanned.
    missing: dict[str, float]
    suspect: dict[str, float]

    @staticmethod
    def path(workspace: Workspace, tag: str) -> Path:
        return workspace.scans / "tags" / f"{slug(tag)}.json"


class QueueRecord(Document):
    """A plan was queued. Without this record, a plan of which no part has started is only a preview."""

    sequence: int  # Of the planning that was queued.
