"""A release takes over the parts of unchanged heads, and is the same as if it had made them again."""

import json

import pytest

from jtp_dist.release import heads
from tests.stages.nights import first_night, later_night  # noqa: F401
from tests.support import TAGS


@pytest.fixture
def job(later_night):  # noqa: F811
    later_night.run()  # The copy has its images in another folder.
    return later_night


@pytest.fixture
def calibrated(job, monkeypatch):
    """The tags that are calibrated from now on."""
    tags = []
    calibrate = heads.calibrate
    monkeypatch.setattr(heads, "calibrate", lambda head, to: tags.append(head.record.tag) or calibrate(head, to))
    return tags


def served(job):
    files = {str(path.relative_to(job.current)): path.read_bytes() for path in job.current.rglob("*.*")}
    del files["state.json"], files["report.html"]
    return files | {"report.json": json.loads(files["report.json"])["tags"]}


def test_only_a_changed_tag_is_calibrated_again(job, calibrated):
    job.run()
    assert calibrated == []
    job.run("--set", "tags.blue_square.threshold=0.9")
    assert calibrated == ["blue_square"]
    job.run("--set", "tags.blue_square.threshold=0.9")  # On the first night, the report also says what has moved.
    carried = served(job)
    (job.current / "summaries.json").unlink()
    job.run("--set", "tags.blue_square.threshold=0.9")
    assert calibrated[1:] == list(TAGS) and served(job) == carried


def test_damage_is_not_passed_on(job, calibrated):
    intact = served(job)
    for name in ("extensions/red_circle.safetensors", "scores.csv"):
        (job.current / name).write_bytes(intact[name][:-2] + b"!!")
    job.run()
    assert calibrated == ["red_circle", "stripes"] and served(job) == intact


def test_a_moved_image_and_new_metadata_reach_the_release(job):
    name = (job.current / "scores.csv").read_text().splitlines()[1].split(",")[1].rpartition("/")[2]
    (job.pictures / name).rename(job.pictures / "moved.png")
    job.write([("moved.png" if path == name else path, tags) for path, tags in job.rows()])
    job.run()
    for file in ("scores.csv", "images.json"):
        assert "moved.png" in (text := (job.current / file).read_text()) and name not in text
    job.run("--set", "about.author=Someone")
    assert all(b"Someone" in content for content in job.extensions().values())
