import re

import numpy as np
import pytest

from jtp_dist import metrics
from jtp_dist.release import head_metrics
from jtp_dist.release.calibration import Sample, calibrate
from jtp_dist.workspace.checkpoints import CandidateHistory, Checkpoint, CheckpointRecord, Counts, Epoch, LabelledImages
from jtp_dist.workspace.plans import ExportSettings
from tests.support import DEFAULTS, Job


def side(positives, negatives):
    labels = np.repeat(np.uint8([1, 0]), [len(positives), len(negatives)])
    return LabelledImages([f"{n:032x}" for n in range(len(labels))], labels, np.float32([*positives, *negatives]))


def measure(scored):
    return head_metrics.measure(Sample(scored, Counts.at(0.01, 100), smooth=False), 0.5)


def warnings_of(history, scored):
    record = CheckpointRecord.model_construct(
        candidates=[CandidateHistory(recipe={}, start="", history=history)], chosen=0
    )
    checkpoint = Checkpoint(record, scored.arrays("train") | scored.arrays("validation") | side([], []).arrays("test"))
    calibration = calibrate(checkpoint, ExportSettings(category="general", implies=(), validation_thresholds=99))
    found = head_metrics.measure(calibration.sample, calibration.threshold)
    return head_metrics.warnings_of(checkpoint, calibration, calibration.sample, found, {})


def test_no_false_positive_among_20_still_allows_14_percent():
    found = measure(side([3] * 20, [-3] * 20))
    assert found.false_positive_rate_interval == pytest.approx((0, 0.139), abs=1e-3)
    assert found.precision_interval == pytest.approx((0.0588, 1), abs=1e-3)
    assert (found.precision, found.conclusive) == (1, False)


def test_precision_falls_with_prevalence():
    found = measure(side([3] * 18 + [-3] * 2, [3] * 2 + [-3] * 18))
    assert found.recall == 0.9
    assert found.precision == pytest.approx(0.009 / (0.009 + 0.099), abs=1e-5)
    assert found.recall_interval == pytest.approx((0.6830, 0.9877), abs=1e-4)  # Clopper and Pearson, 18 of 20.


def test_the_clients_take_the_first_best_f1_with_a_precision_of_a_tenth():
    assert metrics.best_f1_row(np.array([[10, 30, 0, 0], [8, 2, 28, 2], [8, 2, 28, 2], [1, 0, 30, 9]])) == 1
    assert metrics.best_f1_row(np.array([[100, 901, 0, 0], [1, 9, 892, 99]])) == 1
    assert metrics.best_f1_row(np.array([[100, 901, 0, 0], [0, 0, 901, 100]])) is None


def test_soft_counts_give_a_steadier_threshold_than_hard_ones():
    generator, at = np.random.default_rng(0), metrics.thresholds(99)
    samples = [side(generator.normal(0.5, 2, 60), generator.normal(-7, 2, 2000)) for _ in range(60)]
    soft, hard = (
        np.std([metrics.best_f1_row(Sample(own, own.counts, smooth).table_at(at)) for own in samples])
        for smooth in (True, False)
    )
    assert soft < 0.8 * hard


def test_of_equal_thresholds_the_middle_one_is_taken():
    logit = lambda p: np.log(p / (1 - p))  # noqa: E731
    scored = side([logit(0.805)], [logit(0.195)])
    assert metrics.best_cti(scored.logits, scored.labels, 99) == (0.5, 1.0)


def test_average_precision_counts_ties_against_the_head():
    scored = side([3, 1], [2, 1])
    assert metrics.average_precision(scored.logits, scored.labels) == (1 + 2 / 4) / 2


@pytest.mark.parametrize(
    ("losses", "images", "words"),
    [
        ([(0.3, 0.3), (0.2, 0.2), (0.2, 0.2)], 60, None),
        ([(0.3, 0.3), (0.2, 0.2)], 60, "still improving"),
        ([(0.3, 0.3), (0.1, 0.4), (0.01, 0.5)], 60, "overfitting"),
        ([(0.3, 0.3)], 30, "too few images"),
    ],
)
def test_warnings_name_what_the_curves_show(losses, images, words):
    history = [Epoch(epoch=n, train_loss=a, loss=b, cti=1, threshold=0.5) for n, (a, b) in enumerate(losses, 1)]
    warnings = warnings_of(history, side([1] * images, [-1] * images))
    assert [words in warning for warning in warnings] == ([True] if words else [])


@pytest.mark.parametrize(("lead", "warned"), [(0, True), (5, True), (7, False)])
def test_a_head_no_better_than_chance_is_said_to_be(lead, warned):
    history = [Epoch(epoch=1, train_loss=0.6, loss=0.6, cti=0.5, threshold=0.5)]
    scored = side(range(lead, lead + 60), range(60))  # Areas under the curve of 0.5, 0.58 and 0.61. The limit is 0.587.
    assert ("no better than chance" in str(warnings_of(history, scored))) == warned


def test_near_duplicates_across_the_split_are_noticed(tmp_path):
    job = Job(tmp_path, tags=["stripes"], defaults=DEFAULTS | {"gate": False})
    assert "near-duplicates" not in str(job.run()["tags"]["stripes"]["warnings"])
    for path in list(job.pictures.iterdir()):  # The same pixels in other bytes.
        path.with_stem(f"{path.stem}-copy").write_bytes(path.read_bytes() + b"\n")
    (warning,) = (warning for warning in job.run()["tags"]["stripes"]["warnings"] if "near-duplicates" in warning)
    one, other = re.search(r"such as (\S+) and (\S+?);", warning).groups()
    assert one != other and one.replace("-copy", "") == other.replace("-copy", "")
