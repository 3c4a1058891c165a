"""Which heads are not fit to serve."""

from jtp_dist import metrics
from jtp_dist.release.calibration import Sample
from jtp_dist.workspace.plans import ExportSettings
from jtp_dist.workspace.report import Metrics

_LEAST_PRECISION = 0.5  # Below it a head gives more wrong tags than right ones.


def why_weak(measured: Metrics, sample: Sample, settings: ExportSettings) -> str | None:
    """Why the head is weak and what would help, or None. Without own settings, `measured` is at its best threshold."""
    assert measured.precision is not None and measured.precision_interval
    if settings.threshold is not None or settings.min_precision is not None:
        return None
    cure = "Add images, or correct its labels with jtp-dist review"
    if sample.missing and not metrics.beats_chance(sample.scored.logits, sample.scored.labels):
        found = "it ranks held-out images no better than chance"  # Then its scores tell nothing of missing labels.
    elif measured.precision >= _LEAST_PRECISION:
        return None
    elif not measured.recall:
        found = "it finds none of its images at a usable precision"
    else:
        found = f"its precision is under {_LEAST_PRECISION} at its best threshold"
        if measured.basis == "estimate" and measured.precision_interval[1] >= _LEAST_PRECISION:
            cure = "Missing labels may be why, so audit it in jtp-dist review, or add images"
    return f"{found}. {cure}. To serve it as it is, give the tag a threshold or a min_precision"
