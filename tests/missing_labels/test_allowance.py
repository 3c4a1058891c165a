"""Simulated libraries, in which the truth is known."""

import numpy as np
import pytest
from scipy.special import expit

from jtp_dist import metrics
from jtp_dist.missing_labels.ceiling import SHARES, fit_ceilings
from jtp_dist.missing_labels.priors import shared_priors
from jtp_dist.missing_labels.stored import with_ceilings
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import Sample, calibrate
from jtp_dist.workspace.checkpoints import (
    ANSWERS,
    CandidateHistory,
    Checkpoint,
    CheckpointRecord,
    Counts,
    IncompleteLabels,
    LabelledImages,
)
from jtp_dist.workspace.plans import ExportSettings

AT_A_FIFTH = ExportSettings(category="general", implies=(), validation_thresholds=99, threshold=0.2)


class Library:
    """One tag on 5% of the images, with scores that are the true log-odds less one."""

    def __init__(self, seed, kept=0.6, size=4000, sampled=1.0, doubtful_first=False):
        self.generator = generator = np.random.default_rng(seed)
        self.truth = generator.random(size) < 0.05
        self.logits = (3 * generator.normal(3 * self.truth) - 4.5 + np.log(0.05 / 0.95) - 1).astype(np.float32)
        order = self.logits + generator.normal(0, 3, size) if doubtful_first else generator.random(size)
        self.labels = self.truth & (order >= np.quantile(order[self.truth], 1 - kept))
        self.in_sample = self.labels | (generator.random(size) < sampled)
        self.tagged = expit(self.logits) >= AT_A_FIFTH.threshold
        self.unlabelled_but_tagged = np.flatnonzero(self.tagged & ~self.labels)
        # As complete labels would give them, with the same soft counting near the threshold.
        everything = LabelledImages([""] * size, self.truth.astype(np.uint8), self.logits)
        true = head_metrics.measure(Sample(everything, everything.counts, smooth=True), AT_A_FIFTH.threshold)
        self.precision, self.recall = true.precision, true.recall

    def measured(self, audited=0, picked=(), prevalence=None):
        population = self.unlabelled_but_tagged
        audit = self.generator.choice(population, audited, replace=False)
        answered = np.isin(np.arange(len(self.truth)), [*audit, *picked])
        labels = self.labels | (answered & self.truth)
        images = LabelledImages([f"{n:032x}" for n in range(len(labels))], labels.astype(np.uint8), self.logits)
        fair = self.in_sample & (labels == self.labels)
        record = CheckpointRecord.model_construct(
            candidates=[CandidateHistory(recipe={}, start="")],
            chosen=0,
            library=Counts.at(prevalence, 10**4) if prevalence else images.counts,
            incomplete=IncompleteLabels(
                sources=(0,), library=images.counts, audit={images.images[n]: 1 / len(population) for n in audit}
            ),
        )
        arrays = images.where(fair).arrays("calibration") | images.where(answered).arrays(ANSWERS)
        arrays |= images.where(answered & False).arrays("test") | {"calibration.unsure": (~labels & ~answered)[fair]}
        calibration = calibrate(with_ceilings(Checkpoint(record, arrays)), AT_A_FIFTH)
        assert (calibration.table >= 0).all() and (np.diff(calibration.table[:, :2], axis=0) <= 0).all()
        return head_metrics.measure(calibration.sample, calibration.threshold)


def holds(interval, value):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize("shape", [{"kept": 1}, {}, {"kept": 0.35}, {"size": 40_000, "sampled": 0.1}])
def test_the_figures_are_near_the_truth_and_their_intervals_hold_it(shape):
    pairs = [(library, library.measured()) for library in (Library(seed, **shape) for seed in range(20))]
    assert np.mean([abs(found.precision - library.precision) for library, found in pairs]) < 0.08
    assert np.mean([found.labelled_share for _, found in pairs]) == pytest.approx(shape.get("kept", 0.6), abs=0.07)
    assert np.mean([holds(found.precision_interval, library.precision) for library, found in pairs]) >= 0.9
    assert np.mean([holds(found.recall_interval, library.recall) for library, found in pairs]) >= 0.9
    assert {(found.basis, found.audited) for _, found in pairs} == {("estimate", 0)}


def test_an_audit_finds_the_labels_that_no_ceiling_shows():
    libraries = [Library(seed, kept=0.5, doubtful_first=True) for seed in range(20)]
    before, after = ([library.measured(count) for library in libraries] for count in (0, 20))
    errors = [
        np.mean([abs(a.precision - b.precision) for a, b in zip(own, libraries, strict=True)])
        for own in (before, after)
    ]
    assert errors[1] < min(0.07, errors[0] / 2)
    assert np.mean([holds(a.precision_interval, b.precision) for a, b in zip(after, libraries, strict=True)]) >= 0.9
    assert {(found.basis, found.audited) for found in after} == {("audit", 20)}


def test_yeses_that_somebody_picked_are_not_counted_twice():
    errors = []
    for library in map(Library, range(10)):
        yeses = [image for image in library.unlabelled_but_tagged if library.truth[image]]
        errors.append(library.measured(picked=yeses).precision - library.precision)
    assert abs(np.mean(errors)) < 0.03


def test_a_given_prevalence_counts_the_unlabelled_positives_too():
    library = Library(0, size=20_000)
    found = library.measured(prevalence=0.01)
    false_alarms = library.recall * library.truth.mean() * (1 / library.precision - 1) / 0.95 * 0.99
    assert found.prevalence == pytest.approx(0.01)
    assert holds(found.precision_interval, library.recall / (library.recall + 100 * false_alarms))
    assert found.precision_interval[0] < found.precision < library.precision - 0.2


def test_a_source_s_other_tags_tell_a_tag_what_to_expect():
    def expected_share(kept, others):
        libraries = [Library(seed, kept) for seed in range(others)]
        fits = [fit_ceilings(own.logits, own.labels, np.ones(4000), 1).log_likelihoods for own in libraries]
        return SHARES[shared_priors(np.stack([np.zeros(len(SHARES)), *fits]))[0].argmax()]

    assert expected_share(0.5, 0) == expected_share(1, 8) == 1
    assert expected_share(0.5, 8) == pytest.approx(0.5, abs=0.07)


def test_soft_labels_of_0_and_1_give_the_usual_average_precision():
    library = Library(0)
    usual = metrics.precisions_at_positives(library.logits, library.truth, 3).mean()
    weights = np.where(library.truth, 1, 3)
    assert metrics.average_precision(library.logits, library.truth, weights) == pytest.approx(usual)
