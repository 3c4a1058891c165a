"""Which heads are not fit to serve."""

from jtp_dist.workspace.plans import ExportSettings
from jtp_dist.workspace.report import Metrics

_LEAST_PRECISION = 0.5  # Below it a head gives more wrong tags than right ones.


def why_weak(measured: Metrics, settings: ExportSettings) -> str | None:
    """Why the head is weak and what would help, or None. Without own settings, `measured` is at its best threshold."""
    assert measured.precision is not None
    if settings.threshold is not None or settings.min_precision is not None or measured.precision >= _LEAST_PRECISION:
        return None
    found = f"its precision is under {_LEAST_PRECISION} at its best threshold"
    if not measured.recall:
        found = "it finds none of its images at a usable precision"
    return (
        f"{found}. Add images, or correct its labels with jtp-dist review. "
        "To serve it as it is, give the tag a threshold or a min_precision"
    )
