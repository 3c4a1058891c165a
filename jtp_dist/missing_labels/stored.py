"""The allowance for missing labels in a checkpoint. Training adds the ceilings, and gather adds their prior.

After that the checkpoint alone decides its head's figures, so they do not move when other tags do.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy

from jtp_dist.missing_labels.allowance import Allowance, Answers, log_evidence
from jtp_dist.missing_labels.ceiling import Ceilings, fit_ceilings
from jtp_dist.missing_labels.priors import own_prior, shared_priors
from jtp_dist.runtime import stop
from jtp_dist.workspace.checkpoints import Checkpoint, Counts

_LINES, _LOG_LIKELIHOODS, _PRIOR = "ceilings.lines", "ceilings.log_likelihoods", "ceilings.prior"


@dataclass(frozen=True)
class MissingLabels:
    """What one scored split of a head needs, to count its library with soft labels."""

    allowance: Allowance
    unsure: np.ndarray  # Which of the split's images lack the label, and are not known to lack the tag.
    found: np.ndarray  # The logits of the positives that only an answer has found. Each stands for itself alone.
    labelled: Counts  # The library by its labels, whatever the tag's `prevalence`.


def with_ceilings(checkpoint: Checkpoint) -> Checkpoint:
    """Answers change nothing in what the sources' labels say of their own gaps, so a found positive has no label."""
    if (incomplete := checkpoint.record.incomplete) is None:
        return checkpoint
    scored = checkpoint.calibration.drawn
    found = _found(checkpoint)
    for_positive = (incomplete.library.positive - len(found)) / scored.counts.positive
    for_negative = incomplete.library.negative / scored.counts.negative
    ceilings = fit_ceilings(
        np.concatenate([scored.logits, found]),
        np.concatenate([scored.labels, np.zeros(len(found))]),
        np.concatenate([scored.weights, np.full(len(found), 1 / for_negative)]),
        for_negative / for_positive,
    )
    arrays = {_LINES: ceilings.lines, _LOG_LIKELIHOODS: ceilings.log_likelihoods}
    return Checkpoint(
        checkpoint.record, checkpoint.arrays | {name: own.astype(np.float32) for name, own in arrays.items()}
    )


def add_priors(results: Collection[Path], kept: Iterable[Path]) -> None:
    """Give each of these new checkpoints the prior that its source's other tags give, new and `kept` ones alike."""
    by_sources = defaultdict[tuple[int, ...], dict[Path, np.ndarray]](dict)
    waiting = set[Path]()
    for paths, are_new in ((results, True), (kept, False)):
        for path in paths if are_new or waiting else ():
            stop.check()
            checkpoint = Checkpoint.read_if_intact(path)
            if checkpoint and (incomplete := checkpoint.record.incomplete) and incomplete.sources:
                evidence = log_evidence(_ceilings(checkpoint), _answers(checkpoint))
                by_sources[incomplete.sources][path] = scipy.special.logsumexp(evidence, 1)
                if are_new and _PRIOR not in checkpoint.arrays:
                    waiting.add(path)
    for tied in by_sources.values():
        for path, prior in zip(tied, shared_priors(np.stack(list(tied.values()))), strict=True):
            if path in waiting:
                checkpoint = Checkpoint.read(path)
                Checkpoint(checkpoint.record, checkpoint.arrays | {_PRIOR: prior.astype(np.float32)}).write(path)


def missing_labels(checkpoint: Checkpoint, split: str) -> MissingLabels | None:
    """For "calibration" or "test". None if the head's negatives are all sure, or an earlier version trained it."""
    if (incomplete := checkpoint.record.incomplete) is None:
        return None
    prior = checkpoint.arrays.get(_PRIOR)
    if prior is None:
        prior = own_prior(bool(incomplete.sources))
    scored = checkpoint.calibration
    unanswered = scored.where(checkpoint.arrays["calibration.unsure"]).drawn
    weights = unanswered.weights * incomplete.library.negative / scored.counts.negative
    return MissingLabels(
        Allowance(_ceilings(checkpoint), prior, _answers(checkpoint), unanswered.logits, weights),
        checkpoint.arrays[f"{split}.unsure"].astype(bool),
        _found(checkpoint) if split == "calibration" else np.zeros(0),
        incomplete.library,
    )


def _ceilings(checkpoint: Checkpoint) -> Ceilings:
    return Ceilings(*(checkpoint.arrays[name].astype(np.float64) for name in (_LINES, _LOG_LIKELIHOODS)))


def _is_found(checkpoint: Checkpoint) -> np.ndarray:
    """Which answered images are positives that the fair samples leave out, since no source labels them."""
    answers = checkpoint.answers
    if not answers.images:
        return np.zeros(0, bool)
    fair = {*checkpoint.calibration.images, *checkpoint.fair("test").images}
    return (answers.labels == 1) & np.array([image not in fair for image in answers.images])


def _found(checkpoint: Checkpoint) -> np.ndarray:
    return checkpoint.answers.logits[_is_found(checkpoint)]


def _answers(checkpoint: Checkpoint) -> Answers:
    assert checkpoint.record.incomplete
    answers = checkpoint.answers
    chances = np.array([checkpoint.record.incomplete.audit.get(image, 0.0) for image in answers.images])
    lack_label = _is_found(checkpoint) | (answers.labels == 0) | (chances > 0)
    return Answers(answers.logits[lack_label], answers.labels[lack_label], chances[lack_label])
