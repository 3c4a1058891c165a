"""report.html."""

from collections.abc import Mapping

from jtp_dist.release.report import Report
from jtp_dist.train.checkpoint import Checkpoint
from jtp_dist.workspace import Workspace


def render(
    report: Report,
    changed_in: int,
    heads: Mapping[str, Checkpoint],
    paths: Mapping[str, str],
    thumbnails: Workspace | None,
) -> bytes:
    return b""
