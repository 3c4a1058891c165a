from dataclasses import replace

import numpy as np
import pytest
import scipy

from jtp_dist.release import gate
from jtp_dist.training import solved_head
from jtp_dist.workspace.checkpoints import CandidateHistory, Checkpoint, CheckpointRecord, Counts, LabelledImages
from tests.stages.nights import SETTINGS, first_night, later_night  # noqa: F401
from tests.support import DEFAULTS, statuses

GOOD = DEFAULTS | {"solve": True, "validation_samples": 12}
BAD = GOOD | {"solve": False, "lr": 1e-7}
IMAGES, LABELS = [f"{n:032x}" for n in range(40)], np.arange(40, dtype=np.uint8) % 2
ONES = np.ones(40, np.int32)


RECORD = CheckpointRecord.model_construct(seed=1, chosen=0, candidates=[CandidateHistory(recipe={}, start="")])


def verdict(ours, theirs, trained_on=(), weights=ONES):
    new = Checkpoint(RECORD, LabelledImages(IMAGES, LABELS, ours, weights).arrays("validation"))
    trained = LabelledImages(list(trained_on), LABELS[:0], ours[:0]).arrays("train")
    published = Checkpoint(RECORD, trained | LabelledImages([], LABELS[:0]).arrays("validation"))
    return gate.judge(new, published, gate.BaselineScores(match="", logits=theirs[weights > 0].tolist()))


def logits(generator, margin):
    return margin * (2.0 * LABELS - 1) + generator.standard_normal(40)


def test_equally_good_heads_are_rarely_held_and_worse_ones_nearly_always():
    generator = np.random.default_rng(0)

    def held(margin):
        return np.mean(
            [bool(verdict(logits(generator, margin), logits(generator, 2)).held_because) for _ in range(200)]
        )

    assert held(2) <= 0.1
    assert held(0.5) >= 0.95


def test_images_that_the_published_head_trained_on_do_not_count():
    generator = np.random.default_rng(0)
    ours = logits(generator, 1)
    theirs = np.where(np.arange(40) < 20, 9 * (2.0 * LABELS - 1), ours)
    assert verdict(ours, theirs).held_because
    assert verdict(ours, theirs, IMAGES[:20]) == gate.Verdict()
    assert "only 4 images" in verdict(ours, theirs, IMAGES[:32]).warning


def test_the_gate_compares_drawn_images_by_their_weights():
    theirs = 2 * (2.0 * LABELS - 1)
    worse = (LABELS == 0) & (np.arange(40) < 20)
    ours = np.where(worse, -1.7, 3 * theirs)
    assert not verdict(ours, theirs).held_because
    assert verdict(ours, theirs, weights=np.where(worse, 30, 1)).held_because
    assert verdict(np.where(worse, 9, theirs), theirs, weights=np.where(worse, 0, 1)) == gate.Verdict()


def test_a_worse_head_is_held_once_and_the_published_one_stays(job):
    job.change(tags=["red_circle"], defaults=GOOD)
    first, heads = job.run()["tags"]["red_circle"], job.extensions()
    job.change(defaults=BAD)
    held = job.run()["tags"]["red_circle"]
    assert (held["status"], held["cti"]) == ("held", first["cti"])
    assert "loss" in held["reason"]
    assert statuses(job.run()) == {"red_circle": "unchanged"}
    assert job.extensions() == heads
    assert statuses(job.run("--set", "defaults.gate=false")) == {"red_circle": "promoted"}
    assert job.extensions() != heads


def test_gather_scores_a_head_that_was_published_after_the_training(job):
    job.change(tags=["red_circle"], defaults=GOOD)
    good = job.plan()["plan"]
    job.change(defaults=BAD)
    bad = job.plan()["plan"]
    for plan in (good, bad):
        assert job.cli("train", "--plan", plan, "--part", 0).status == 0
    found = [statuses(job.cli("gather", "--plan", plan, "--json").json)["red_circle"] for plan in (good, bad)]
    assert found == ["promoted", "held"]


def test_a_tag_too_small_to_validate_is_gated_on_left_out_scores(later_night, monkeypatch):  # noqa: F811
    job = later_night
    few = {"force": True, "validation_samples": 100}
    job.change(tags=["red_circle"], defaults=few)
    tag = job.run()["tags"]["red_circle"]
    assert (tag["status"], tag["validation"]["positive"]) == ("promoted", 0)
    assert not any("without the gate" in warning for warning in tag["warnings"])
    monkeypatch.setattr(solved_head, "platt_scaling", lambda *_: (0.0, 0.0))  # The next head knows nothing.
    job.change(defaults=few | {"seed": 1})
    assert statuses(job.run()) == {"red_circle": "held"}


@pytest.mark.parametrize("way_through", [["--accept-labels"], ["--set", "defaults.positive=[red_circle, blue_square]"]])
def test_a_bad_import_is_held_until_its_meaning_is_accepted(later_night, way_through):  # noqa: F811
    job = later_night
    job.change(tags=["red_circle"])
    job.run()
    served = job.extensions()
    imported = [(job.add(number, ["blue_square"]).name, ["red_circle"]) for number in range(1000, 1150)]
    job.write(job.rows() + imported)
    tag = job.run()["tags"]["red_circle"]
    assert tag["status"] == "held" and "last accepted" in tag["reason"] and "--accept-labels" in tag["reason"]
    job.grow(range(2000, 2020))
    assert statuses(job.run()) == {"red_circle": "held"}
    assert job.extensions() == served
    assert statuses(job.run(*way_through)) == {"red_circle": "promoted"}


def test_labels_that_were_missing_pass_the_gate_when_they_come(later_night):  # noqa: F811
    job = later_night
    rows = job.rows()
    job.write([(path, tags if number % 3 == 0 else ["drawing"]) for number, (path, tags) in enumerate(rows)])
    job.run("--accept-labels", "--set", "defaults.gate=false")
    job.write(rows)
    assert set(statuses(job.run()).values()) == {"promoted"}


def test_another_prevalence_is_no_change_of_meaning():
    def head(scored, prevalence):
        record = RECORD.model_copy(update={"library": prevalence and Counts.at(prevalence, 1000)})
        shifted = replace(scored, logits=scored.logits + scipy.special.logit(prevalence or 0.5))
        return Checkpoint(record, shifted.arrays("calibration"))

    labels = np.arange(2000, dtype=np.uint8) % 2
    for seed in range(5):
        logits = 2.5 * np.random.default_rng(seed).normal(2.5 * labels - 1.25)
        scored = LabelledImages([f"{n:032x}" for n in range(2000)], labels, logits)
        for published in (head(scored, 0.3), head(scored, 0.001), head(scored, None)):  # Format 1 recorded no library.
            assert gate.judge_on_accepted_labels(head(scored, 0.01), published) == gate.Verdict()


def test_no_head_is_kept_in_silence_across_a_change_of_max_seqlen(job):
    job.change(defaults=GOOD)
    job.run()
    job.change(cache={"max_seqlen": 80}, defaults=BAD)
    refused = job.cli("run", "--tags", "stripes")
    assert refused.status == 2 and "blue_square is for 64" in refused.stderr
    report = job.run("--set", "tags.stripes.pin=1")
    assert statuses(report) == {"red_circle": "promoted", "blue_square": "promoted", "stripes": "unchanged"}
    assert any(warning.startswith("stripes keeps its head") for warning in report["warnings"])
