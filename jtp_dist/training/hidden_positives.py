"""A tag's unlabelled positives are its hardest negatives, and pull its solve away from the tag."""

import numpy as np
import scipy

from jtp_dist.missing_labels.ceiling import SHARES, fit_ceilings
from jtp_dist.missing_labels.priors import own_prior
from jtp_dist.training.screen import Draw

_WORTH_A_SOLVE = 0.15  # Hidden positives for each labelled one.


def hidden_chances(draw: Draw, held_out: np.ndarray) -> np.ndarray | None:
    """For each drawn image, the chance that it shows the tag without the label. None if too few do to matter.

    It goes by the tag's own `held_out` logits alone, since a head may not depend on the other tags.
    """
    task, images = draw.task, draw.images
    if task.incomplete is None:
        return None
    fair = images.where(draw.fair)
    library = task.incomplete.library
    negative_weight = library.negative / fair.counts.negative * fair.counts.positive / library.positive
    ceilings = fit_ceilings(held_out[draw.fair], fair.labels, fair.weights, negative_weight)
    posterior = scipy.special.softmax(ceilings.log_likelihoods + np.log(own_prior(bool(task.incomplete.sources))))
    odds = np.exp(ceilings.log_odds(held_out).clip(max=50)) * (1 - SHARES[:, None])
    chances = posterior @ (odds / (1 + odds)) * ((images.labels == 0) & ~images.among(task.sure))
    return chances if negative_weight * chances @ images.weights >= _WORTH_A_SOLVE * fair.counts.positive else None
