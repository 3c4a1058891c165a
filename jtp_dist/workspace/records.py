"""What `scan` and `submit` leave for `prune` and `status` to read."""

from jtp_dist.storage.documents import Document


class ScanRecord(Document):
    """The images of the last scan, whose features `prune` keeps."""

    release: int
    feature_key: str
    images: list[str]


class QueueRecord(Document):
    """A plan was queued. Without this record, a plan of which no part has started is only a preview."""

    sequence: int  # Of the planning that was queued.
