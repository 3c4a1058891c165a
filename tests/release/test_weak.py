"""A head that would give more wrong tags than right ones is kept, and not served."""

import random

import pytest

from tests.stages.nights import TableJob, first_night  # noqa: F401
from tests.support import TAGS, statuses


@pytest.fixture(scope="module")
def with_random_tag(first_night, tmp_path_factory):  # noqa: F811
    job = first_night.copy(tmp_path_factory.mktemp("weak"))
    chance = random.Random(0)
    job.write([(path, [*tags, "random"] if chance.random() < 0.2 else tags) for path, tags in job.rows()])
    job.change(tags=[*TAGS, "random"])
    job.run()
    return job


@pytest.fixture
def job(with_random_tag, tmp_path) -> TableJob:
    return with_random_tag.copy(tmp_path)


def predicted(job, *words):
    result = job.cli("predict", job.pictures / "0001.png", *words)
    assert result.status == 0, result.stderr
    return {line.split(",")[1] for line in result.stdout.splitlines()[1:]}


def test_a_weak_head_has_figures_and_a_checkpoint_and_nothing_that_a_client_reads(job):
    tag = job.report()["tags"]["random"]
    assert (tag["status"], tag["extension"]) == ("weak", None)
    assert tag["precision"] < 0.5 and "review" in tag["reason"]
    assert (job.current / "checkpoints/random.safetensors").exists()
    assert {path.stem for path in job.current.glob("extensions*/*")} == set(TAGS)
    for table in ("calibration.csv", "validation.csv"):
        assert "random" not in (job.current / table).read_text()
    assert job.cli("verify").status == 0


def test_it_is_not_predicted_or_exported_and_can_be_measured(job, tmp_path):
    assert predicted(job) == set(TAGS)
    assert job.cli("export", tmp_path / "out").status == 0
    assert not list((tmp_path / "out").rglob("random*"))
    for words in (("predict", job.pictures), ("export", tmp_path / "other")):
        refused = job.cli(*words, "--tags", "random")
        assert refused.status == 2 and '"random" is weak' in refused.stderr
    assert list(job.cli("evaluate", "--tags", "random", "--json").json["releases"][0]["tags"]) == ["random"]
    assert job.cli("scan", "--tags", "random").status == 0


def test_it_stays_weak_on_quiet_nights_without_being_trained(job):
    assert job.why() == {}
    shown = job.cli("run")
    assert shown.status == 0 and "Weak, and not served:\n  random: its precision is under 0.5" in shown.stdout
    assert b"No changes since release 2" in (job.current / "report.html").read_bytes()
    events = [release["events"]["weak"] for release in job.cli("history", "--json").json["releases"]]
    assert events == [[], ["random"], []]


@pytest.mark.parametrize("setting", ["threshold=0.3", "min_precision=0.1"])
def test_a_tags_own_setting_serves_it_without_training(job, setting):
    assert statuses(job.run("--set", f"tags.random.{setting}"))["random"] == "unchanged"
    assert "random" in job.extensions() and "random" in predicted(job)
    report = job.run()
    assert statuses(report)["random"] == "weak" and report["removed"] == ["random"]
    assert "random" not in job.extensions()


def test_a_pin_serves_what_its_release_served(job):
    job.run("--set", "tags.random.threshold=0.3")
    for release, served in ((3, True), (3, True), (2, False)):
        job.run("--set", f"tags.random.pin={release}")
        assert ("random" in job.extensions()) == served


def test_a_rollback_serves_what_its_release_served(job):
    job.run("--set", "tags.random.threshold=0.3")
    assert job.cli("rollback").status == 0 and "random" not in job.extensions()
    assert job.cli("rollback").status == 0 and "random" in job.extensions()


def test_tags_that_it_wrote_stay_and_it_writes_no_more(job, tmp_path):
    out = tmp_path / "captions"

    def write(*words):
        return job.cli("predict", job.pictures, "--write", "captions", "--out", out, "--json", *words).json

    assert write("--tags", "random", "--set", "tags.random.threshold=0.2")["tags_added"]
    written = {path for path in out.rglob("*.txt") if "random" in path.read_text()}
    assert write("--threshold", 0.01)["tags_withdrawn"] == 0
    assert written == {path for path in out.rglob("*.txt") if "random" in path.read_text()}


def test_a_random_label_on_most_images_is_weak_too(job):
    chance = random.Random(1)
    job.write([(path, [*tags, "common"] if chance.random() < 0.6 else tags) for path, tags in job.rows()])
    job.change(tags=["common"], sources=[job.settings["sources"][0] | {"complete": True}])
    tag = job.run()["tags"]["common"]
    assert tag["precision"] > 0.5 and tag["status"] == "weak" and "chance" in tag["reason"]
