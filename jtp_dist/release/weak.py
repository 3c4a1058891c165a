"""Which heads are not fit to serve."""

import numpy as np

from jtp_dist import metrics
from jtp_dist.release.calibration import Calibration
from jtp_dist.workspace.plans import ExportSettings
from jtp_dist.workspace.report import Metrics

_LEAST_PRECISION = 0.5  # Below it a head gives more wrong tags than right ones.


def why_weak(measured: Metrics, calibration: Calibration, settings: ExportSettings) -> str | None:
    """Why the head is weak and what would help, or None. Without own settings, `measured` is at its best threshold."""
    assert measured.precision is not None and measured.precision_interval
    if settings.threshold is not None or settings.min_precision is not None:
        return None
    scored = calibration.sample.scored
    tp, fp, _, _ = calibration.sample.table_at(np.array([calibration.threshold]))[0]
    precision = measured.precision if measured.conclusive else tp / max(tp + fp, 1)  # A few test images do not decide.
    cure = "Add images, or correct its labels with jtp-dist review"
    if not metrics.beats_chance(scored.logits, scored.labels):
        found = "it ranks held-out images no better than chance"
    elif precision >= _LEAST_PRECISION:
        return None
    elif not precision:
        found = "it finds none of its images at a usable precision"
    else:
        found = f"its precision is under {_LEAST_PRECISION} at its best threshold"
        if measured.basis == "estimate" and measured.precision_interval[1] >= _LEAST_PRECISION:
            cure = "Missing labels may be why, so audit it in jtp-dist review, or add images"
    return f"{found}. {cure}. To serve it as it is, give the tag a threshold or a min_precision"
