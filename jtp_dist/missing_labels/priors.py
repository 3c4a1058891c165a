"""What to expect of a tag's labelled share, before its own scores are seen. A prior is a chance for each of SHARES."""

import itertools
from functools import cache

import numpy as np
import scipy

from jtp_dist.missing_labels.ceiling import SHARES

_DEFICITS = -np.log(SHARES)
_EDGES = np.concatenate([[-np.inf], (_DEFICITS[1:] + _DEFICITS[:-1]) / 2, [np.inf]])
# A source's habit is the mean and the spread of its tags' deficits. Those under 0 count as 0: all labels are there.
_HABITS = np.array(list(itertools.product(np.arange(-0.2, 3.6, 0.05), (0.03, 0.15, 0.4))))
_TYPICAL_DEFICIT = 0.25  # The prior of a source's mean falls by e with each.
_UNUSUAL_TAGS = 0.05  # The share of a source's tags that do not follow its habit.

_ANY_SHARE = np.gradient(_DEFICITS) / np.gradient(_DEFICITS).sum()


def shared_priors(log_likelihoods: np.ndarray) -> np.ndarray:
    """For each tag of one source, the prior that the other tags give. Both arrays are [tags, shares].

    Alone a tag's fit is noisy, and may take a poor head for missing labels. Without other tags the prior leans to 1.
    """
    means, spreads = _HABITS.T[..., None]
    by_habit = (1 - _UNUSUAL_TAGS) * np.diff(
        scipy.special.ndtr((_EDGES - means) / spreads)
    ) + _UNUSUAL_TAGS * _ANY_SHARE
    evidence = np.log(scipy.special.softmax(log_likelihoods, 1) @ by_habit.T)
    of_others = evidence.sum(0) - evidence - _HABITS[:, 0] / _TYPICAL_DEFICIT
    return scipy.special.softmax(of_others, 1) @ by_habit


@cache
def own_prior(follows_a_source: bool) -> np.ndarray:
    """Without other tags. If a tag's examples come from outside the library, any number may lie there unlabelled."""
    return shared_priors(np.zeros((1, len(SHARES))))[0] if follows_a_source else _ANY_SHARE
