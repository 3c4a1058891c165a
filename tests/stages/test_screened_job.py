"""A job that is large enough to be screened. An image that was not drawn has no logit of its own."""

import csv
import json
import random
import re
from pathlib import Path

import pytest

from jtp_dist import metrics
from jtp_dist.library.hashes import hash_file
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.support import Job

IMAGES = 360
STRIPED = range(0, IMAGES, 8)
UNLABELLED = STRIPED[::4]  # Their captions lack the tag.


@pytest.fixture(scope="module", autouse=True)
def small_draw():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jtp_dist.training.task._DRAWN", 60)
        patch.setattr("jtp_dist.training.screen._FEWEST_VALIDATING", 10)
        yield


@pytest.fixture(scope="module")
def screened(tmp_path_factory, small_draw):
    # So low a threshold makes mistakes of easy negatives too, which stand for several images.
    defaults = {"force": True, "validation_fraction": 0.4, "validation_samples": 12, "threshold": 0.02}
    job = Job(tmp_path_factory.mktemp("screened"), 0, tags=["stripes"], defaults=defaults)
    for number in range(IMAGES):
        job.add(number, ["blue_square"] * (number % 3 == 0) + ["stripes"] * (number in STRIPED))
    label(job, UNLABELLED, "drawing")
    job.run()
    return job


def label(job, numbers, caption):
    for number in numbers:
        (job.pictures / f"{number:04d}.txt").write_text(caption)


def checkpoint(job):
    return Checkpoint.read(job.current / "checkpoints/stripes.safetensors")


def rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_scores_and_verify_have_the_drawn_images_and_evaluate_scores_all(screened):
    validation = checkpoint(screened).split("validation")
    assert len(validation.drawn.images) < len(validation.images) / 2
    assert [hash_file(Path(row["path"])) for row in rows(screened.current / "scores.csv")] == validation.drawn.images
    verified = screened.cli("verify", "--json").json
    assert (verified["ok"], verified["images"]) == (True, len(validation.drawn.images))
    (release,) = screened.cli("evaluate", "--json").json["releases"]
    assert release["tags"]["stripes"]["64"]["measured"] == dict(validation.counts)


def test_the_report_shows_drawn_mistakes_and_counts_them_by_their_weights(screened):
    measured = checkpoint(screened).calibration
    wrong = measured.where((measured.labels == 0) & (metrics.probabilities(measured.logits) >= 0.02))
    assert len(wrong.drawn.images) < len(wrong.images)
    page = (screened.current / "report.html").read_text()
    details = json.loads(re.search(r'id="details-0">(.*?)</script>', page)[1])
    false_positives, _ = details["mistakes"]
    assert (false_positives["count"], false_positives["of"]) == (len(wrong.images), measured.counts.negative)
    assert {mistake["image"] for mistake in false_positives["worst"]} <= set(wrong.drawn.images)


def test_scan_takes_left_out_scores_only_for_drawn_images(screened):
    found = rows(screened.cli("scan", "--json").json["missing"])
    head = checkpoint(screened)
    left_out = set(head.calibration.drawn.images) & set(head.split("train").images)
    assert {row["judged_by"] for row in found} == {"refit", "head"}
    assert all((row["judged_by"] == "refit") == (hash_file(Path(row["path"])) in left_out) for row in found)


def test_repaired_labels_pass_and_wrong_ones_on_images_that_were_not_drawn_do_not(screened, tmp_path):
    job = screened.copy(tmp_path)
    label(job, UNLABELLED, "drawing, stripes")
    assert job.plan()["tags"]["stripes"]["action"] == "train"
    drawn = set(checkpoint(job).calibration.drawn.images)
    others = [number for number in range(IMAGES) if hash_file(job.pictures / f"{number:04d}.png") not in drawn]
    label(job, random.Random(0).sample(others, 100), "drawing, stripes")
    assert "its labels look broken" in job.plan()["tags"]["stripes"]["why"]
