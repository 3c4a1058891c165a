import shutil

import pytest
from PIL import Image

from jtp_dist.storage import spreadsheet
from tests.support import TAGS, Job


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("evaluate"))
    for path in job.pictures.glob("*.png"):  # Large enough for the limit on patches to matter.
        with Image.open(path) as picture:
            picture.resize((224, 224)).save(path, compress_level=1)
    job.run()
    return job


def test_the_releases_resolution_gives_its_figures_and_another_gives_others(trained):
    cached = sorted((trained.workspace / "cache").rglob("*"))
    found = trained.cli("evaluate", "--seqlen", 196, 64, "--json").json
    assert (found["seqlens"], found["max_seqlen"], list(found["tags"])) == ([64, 196], 64, list(TAGS))
    for name, published in trained.report()["tags"].items():
        own, other = found["tags"][name]["64"], found["tags"][name]["196"]
        assert own["loss"] == pytest.approx(published["loss"], abs=1e-3)
        assert own["validation"] == other["validation"] == published["validation"]
        assert own["threshold"] == other["threshold"] == published["threshold"]
        assert abs(other["loss"] - own["loss"]) > 1e-3
        assert other["best_cti"] >= other["cti"]
    assert sorted((trained.workspace / "cache").rglob("*")) == cached


def test_the_table_has_the_chosen_tags_and_their_mean(trained):
    text = trained.cli("evaluate", "--seqlen", 64, "--tags", "stripes,red_circle").stdout
    assert [line.split()[:2] for line in text.splitlines()[1:3]] == [["red_circle", "64"], ["stripes", "64"]]
    assert "Mean of 2 tags" in text


def test_gone_images_are_listed_and_a_tag_without_a_class_has_no_figures(trained, tmp_path):
    _, *scores = spreadsheet.loads((trained.current / "scores.csv").read_bytes(), for_people=True)
    positives = sorted(path for tag, path, label, _ in scores if (tag, label) == ("stripes", "1"))
    shutil.copytree(trained.pictures, tmp_path / "kept")
    try:
        for path in positives:
            shutil.move(path, tmp_path)
        found = trained.cli("evaluate", "--seqlen", 64, "--json").json
        assert [image["path"] for image in found["gone"]] == positives
        assert found["tags"]["stripes"]["64"]["cti"] is None
        assert found["tags"]["red_circle"]["64"]["cti"] is not None
        shutil.rmtree(trained.pictures)
        assert trained.cli("evaluate", "--seqlen", 64).status == 2
    finally:
        shutil.copytree(tmp_path / "kept", trained.pictures, dirs_exist_ok=True)


@pytest.mark.parametrize("seqlen", [63, 2049])
def test_a_resolution_that_no_client_allows_is_refused(trained, seqlen):
    result = trained.cli("evaluate", "--seqlen", 256, seqlen)
    assert result.status == 2
    assert f"--seqlen {seqlen}: the clients allow 64 to 2048" in result.stderr
