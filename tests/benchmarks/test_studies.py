"""The studies run and check their answers. No timing is asserted."""

import random

import pytest

from benchmarks import clipart, record
from benchmarks.__main__ import main
from jtp_dist.sources.demo import draw
from tests.support import Job


@pytest.fixture
def study(capsys):
    def run(*words):
        main([*map(str, words), "--quick", "--json"])
        return record.parse(capsys.readouterr().out)

    return run


def test_the_studies_of_scale_run(study):
    assert {result.name for result in study("scale", "rules", "store", "ranking")} >= {
        "scale",
        "rules",
        "store",
        "ranking",
    }


def test_memory_is_measured_in_a_process_of_its_own(study):
    (result,) = study("memory", "--base", "jtp3")
    assert result.extra["peak_MiB"] == [result.peak_memory >> 20] and result.peak_memory > result.sizes["budget"]


def test_quality_compares_the_three_methods_on_a_job_of_ones_own(study, tmp_path):
    job = Job(tmp_path, 200, tags=["stripes"], defaults={"max_epochs": 3, "validation_samples": 10})
    (result,) = study("quality", "--job", job.manifest)
    assert min(result.extra["default_F1"], result.extra["regression_F1"]) > 0.9
    assert result.ratio == result.extra["default_mAP"] / result.extra["recipe_mAP"] > 1


def test_export_judges_a_merged_base_at_the_apps_thresholds(study, tmp_path):
    job = Job(tmp_path, 200, tags=["stripes"], defaults={"validation_samples": 10})
    (result,) = study("export", "--job", job.manifest)
    assert min(result.extra["F1_merged_at_0.62"], result.extra["F1_merged_at_0.75"]) > 0.9


def test_the_clipart_libraries_keep_their_unseen_pictures_apart(tmp_path, monkeypatch):
    for number in range(24):
        (folder := tmp_path / "png" / f"kind{number % 2}" / f"own{number}").mkdir(parents=True)
        (folder / "picture.png").write_bytes(draw(("stripes",), random.Random(number)))
    monkeypatch.setattr(clipart, "_SCENES", {"seen": 6, "unseen": 4})
    clipart.build(tmp_path / "out", tmp_path / "png")

    def pictures(library, third):
        captions = [path.read_text().split(", ") for path in (tmp_path / "out" / library / third).glob("*.txt")]
        return {label for caption in captions for label in caption if label.startswith("own")}

    assert (len(pictures("whole", "seen")), len(pictures("whole", "unseen"))) == (16, 8)
    for third in ("seen", "unseen"):
        assert set() < pictures("scenes", third) <= pictures("whole", third)
