"""A command that reads a release applies a setting of today's manifest, or says that it does not."""

import pytest

from tests.stages.nights import first_night  # noqa: F401


@pytest.fixture
def job(first_night):  # noqa: F811
    return first_night


def given(job, *words):
    result = job.cli("predict", job.pictures, "--positive", *words)
    assert result.status == 0, result.stderr
    return [line.split(",")[:2] for line in result.stdout.splitlines()[1:]], result.stderr


@pytest.mark.parametrize("setting", ["defaults.min_precision=1", "tags.stripes.threshold=0.999"])
def test_a_threshold_applies_at_once_as_a_run_would_publish_it(job, setting, tmp_path):
    usual, said = given(job)
    assert "manifest" not in said
    at_once, said = given(job, "--set", setting)
    assert "using the manifest's threshold" in said and "warning" not in said
    measured = job.cli("evaluate", "--set", setting, "--json").json["releases"][0]["tags"]
    later = job.copy(tmp_path)
    report = later.run("--set", setting)
    published = later.cli("predict", job.pictures, "--positive").stdout
    assert at_once == [line.split(",")[:2] for line in published.splitlines()[1:]] != usual
    assert all(measured[name]["64"]["threshold"] == tag["threshold"] for name, tag in report["tags"].items())


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("cache.max_seqlen=96", "cache.max_seqlen (64 in the release)"),
        ("about.author=Someone", "about"),
        ("tags=[stripes]", "tags (blue_square, red_circle)"),
        ("tags.stripes.implies=pattern", "implies (stripes)"),
        ("tags.stripes.prevalence=0.01", "prevalence (stripes)"),
        ("tags.stripes.pin=1", "pin (stripes)"),
    ],
)
def test_a_setting_that_needs_a_run_is_named(job, setting, named):
    assert f"differ in: {named}\n" in job.cli("predict", job.pictures / "0001.png", "--set", setting).stderr


def test_an_export_has_the_releases_thresholds_and_says_so(job, tmp_path):
    result = job.cli("export", tmp_path / "out", "--set", "tags.stripes.min_precision=0.9")
    assert result.status == 0 and "differ in: min_precision (stripes)" in result.stderr


def test_what_only_the_run_was_given_is_kept_without_a_warning(job, tmp_path):
    later = job.copy(tmp_path)
    later.run("--set", "tags.stripes.threshold=0.999", "--set", "tags.stripes.category=meta")
    assert "warning" not in given(later)[1]
    assert "differ in: threshold (stripes)" in given(later, "--set", "tags.stripes.threshold=null")[1]
