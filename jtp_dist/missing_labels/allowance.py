"""The chance that an image without the label shows the tag: by the ceilings, their prior, and any audit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from jtp_dist.missing_labels.ceiling import SHARES, Ceilings

# An unlabelled image's odds of showing the tag are those of any image with its score, times one of these factors.
# Where labels are missing at random, the factor is 1 less the labelled share.
_LOG_FACTORS = np.arange(-6, 6.1, 0.25)
_LEAST_FACTOR = 0.003
_SPREAD_AT_RANDOM = 0.4
# People forget small and doubtful things first, which no ceiling shows. So the intervals give much weight to a wide
# prior for the factor. The estimate gives it only enough for an audit to prevail.
_SELECTIVE_FOR_INTERVALS = 0.4
_SELECTIVE_FOR_ESTIMATE = 0.05
_SPREAD_SELECTIVE = 2.0
_NEGLIGIBLE = 2e-5
_QUANTILES = (np.arange(200) + 0.5) / 200
_CENTRAL_QUANTILES = np.linspace(0.4, 0.6, 21)


@dataclass(frozen=True)
class Answers:
    """People's answers on images that lack the label, with the head's held-out logits."""

    logits: np.ndarray
    labels: np.ndarray
    chances: np.ndarray  # That the audit drew the image, or 0 for an answer outside the audit.

    @property
    def audited(self) -> int:
        return int(np.count_nonzero(self.chances))


def _normal(mean: np.ndarray | float, spread: float) -> np.ndarray:
    return scipy.special.softmax(-(((_LOG_FACTORS - mean) / spread) ** 2) / 2, -1)


def log_evidence(ceilings: Ceilings, answers: Answers, selective: float = _SELECTIVE_FOR_ESTIMATE) -> np.ndarray:
    """[shares, factors]: the likelihood of the labels and of the audit, times the factor's prior."""
    at_random = _normal(np.log(1 - SHARES + _LEAST_FACTOR)[:, None], _SPREAD_AT_RANDOM)
    prior = (1 - selective) * at_random + selective * _normal(0, _SPREAD_SELECTIVE)
    audited = answers.chances > 0
    # An answer stands for as many images as it was drawn from. Kish's effective count says what all are worth.
    weights = 1 / answers.chances[audited]
    weights *= weights.sum() / max(weights @ weights, 1)
    log_odds = ceilings.log_odds(answers.logits[audited])[:, None] + _LOG_FACTORS[:, None]
    losses = np.logaddexp(0, log_odds * np.where(answers.labels[audited], -1, 1))
    return ceilings.log_likelihoods[:, None] + np.log(prior) - losses @ weights


@dataclass(frozen=True)
class Accounts:
    """Equally likely accounts of the missing labels."""

    lines: np.ndarray  # [accounts, 2]: the slope and bias from a logit to an unlabelled image's log-odds.
    remaining: np.ndarray  # [accounts]: the share of the expected positives that answers have not already found.

    def chances(self, logits: np.ndarray) -> np.ndarray:
        """[accounts, images]: that an unanswered image without the label shows the tag."""
        return self.remaining[:, None] * _chances(self.lines, logits)


@dataclass(frozen=True)
class Allowance:
    ceilings: Ceilings
    prior: np.ndarray  # Of each of SHARES.
    answers: Answers
    unanswered: np.ndarray  # The logits of a sample of the images without the label,
    weights: np.ndarray  # and how many of the library's images each stands for.

    @cached_property
    def likeliest(self) -> Accounts:
        """The accounts around the median, whose mean gives the soft labels."""
        return self._accounts(_SELECTIVE_FOR_ESTIMATE, _CENTRAL_QUANTILES)

    @cached_property
    def plausible(self) -> Accounts:
        return self._accounts(_SELECTIVE_FOR_INTERVALS, _QUANTILES)

    def _accounts(self, selective: float, quantiles: np.ndarray) -> Accounts:
        """The posterior's quantiles, in the order of how many positives the accounts leave unlabelled."""
        answers = self.answers
        log_posterior = log_evidence(self.ceilings, answers, selective) + np.log(self.prior)[:, None]
        posterior = scipy.special.softmax(log_posterior)
        shares, factors = np.nonzero(posterior > _NEGLIGIBLE)
        lines = self.ceilings.lines[shares] + np.outer(_LOG_FACTORS[factors], [0, 1])
        hidden = _chances(lines, self.unanswered) @ self.weights
        order = np.argsort(hidden, kind="stable")
        below = posterior[shares, factors][order].cumsum()
        chosen = order[below.searchsorted(quantiles * below[-1])]
        # Whoever answers outside an audit may pick the yeses, which are then no longer among the unanswered.
        picked = answers.chances == 0
        surplus = answers.labels[picked].sum() - _chances(lines[chosen], answers.logits[picked]).sum(1)
        return Accounts(lines[chosen], (1 - surplus / hidden[chosen].clip(1e-9)).clip(0, 1))


def _chances(lines: np.ndarray, logits: np.ndarray) -> np.ndarray:
    return scipy.special.expit(lines[:, :1] * logits + lines[:, 1:])
