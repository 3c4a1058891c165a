import shutil
import tarfile

import pytest
from PIL import Image

from jtp_dist.library.hashes import hash_bytes
from jtp_dist.storage import spreadsheet
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.support import DEFAULTS, FIXTURES, TAGS, Job, cli


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("evaluate"), defaults=DEFAULTS | {"max_epochs": 4})
    for path in job.pictures.glob("*.png"):  # Large enough for the limit on patches to matter.
        with Image.open(path) as image:
            image.resize((224, 224)).save(path, compress_level=1)
    job.run()
    return job


def newest(found):
    return found["releases"][-1]


def test_the_releases_resolution_gives_its_figures_and_another_gives_others(trained):
    cached = sorted((trained.workspace / "cache").rglob("*"))
    found = trained.cli("evaluate", "--seqlen", 196, 64, "--json").json
    (release,) = found["releases"]
    assert (release["seqlens"], release["max_seqlen"], list(release["tags"])) == ([64, 196], 64, list(TAGS))
    for name, published in trained.report()["tags"].items():
        own, other = newest(found)["tags"][name]["64"], newest(found)["tags"][name]["196"]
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
        assert newest(found)["tags"]["stripes"]["64"]["cti"] is None
        assert newest(found)["tags"]["red_circle"]["64"]["cti"] is not None
        shutil.rmtree(trained.pictures)
        assert trained.cli("evaluate", "--seqlen", 64).status == 2
    finally:
        shutil.copytree(tmp_path / "kept", trained.pictures, dirs_exist_ok=True)


@pytest.mark.parametrize("seqlen", [63, 2049])
def test_a_resolution_that_no_client_allows_is_refused(trained, seqlen):
    result = trained.cli("evaluate", "--seqlen", 256, seqlen)
    assert result.status == 2
    assert f"--seqlen {seqlen}: the clients allow 64 to 2048" in result.stderr


@pytest.fixture(scope="module")
def twice(trained, tmp_path_factory):
    """Release 2 has other splits, another resolution and threshold, and `lines` in place of `blue_square`."""
    root = tmp_path_factory.mktemp("twice") / "job"
    shutil.copytree(trained.root, root, symlinks=True)
    job = Job(root, 0, **trained.settings)
    tags = ["red_circle", {"name": "stripes", "threshold": 0.375}, {"name": "lines", "positive": "stripes"}]
    job.change(tags=tags, cache={"max_seqlen": 100}, defaults=job.settings["defaults"] | {"seed": 1, "gate": False})
    job.run()
    return job


@pytest.fixture
def folder(tmp_path):
    """30 new images, of which 6 have stripes and none a red circle."""
    new = Job(tmp_path / "new", 0)
    for number in range(1000, 1030):
        new.add(number, ["stripes"] * (number % 5 == 0))
    return new.pictures


def checkpoint(job, release, tag):
    return Checkpoint.read(job.workspace / f"releases/{release:06d}/checkpoints/{tag}.safetensors")


def test_without_flags_the_current_release_is_measured_at_its_own_resolution(twice):
    found = twice.cli("evaluate", "--json").json
    assert (newest(found)["release"], newest(found)["seqlens"]) == (2, [100])
    assert (found["trained_on"], found["not_measured"]) == (0, [])
    assert newest(found)["tags"]["stripes"]["100"]["loss"] == pytest.approx(
        twice.report()["tags"]["stripes"]["loss"], abs=1e-3
    )


def test_releases_meet_the_same_images_and_none_that_a_head_was_trained_on(twice):
    found = twice.cli("evaluate", "--release", 2, 1, "--json").json
    first, second = found["releases"]
    assert [(own["release"], own["seqlens"]) for own in found["releases"]] == [(1, [64]), (2, [100])]
    held_out = checkpoint(twice, 2, "stripes").split("validation")
    seen = checkpoint(twice, 1, "stripes").split("train").images
    unseen = held_out.where([image not in seen for image in held_out.images])
    assert found["left_out"]["stripes"] == len(held_out.images) - len(unseen.images) > 0
    old, new = first["tags"]["stripes"]["64"], second["tags"]["stripes"]["100"]
    assert old["measured"] == new["measured"] == unseen.counts.model_dump()
    assert old["prevalence"] == new["prevalence"] == twice.report()["tags"]["stripes"]["prevalence"]
    assert new["threshold"] == 0.375 != old["threshold"]
    assert found["not_measured"] == [
        "blue_square: the current release, 2, has no held-out images for this tag",
        "lines: release 1 has no head for this tag",
    ]


def test_the_comparison_fits_100_columns_and_its_mean_is_over_the_tags_that_all_releases_have(twice):
    text = twice.cli("evaluate", "--release", 1, 2).stdout
    assert [line.split()[:3] for line in text.splitlines()[1:3]] == [
        ["red_circle", "1", "64"],
        ["red_circle", "2", "100"],
    ]
    assert "Mean of 2 tags" in text and "since a head was trained on them" in text
    assert max(map(len, text.splitlines())) <= 100


def test_a_folder_is_measured_at_its_own_prevalence_as_predict_tags_it_and_nothing_is_written(twice, folder):
    _, *rows = spreadsheet.loads(twice.cli("predict", folder, "--tags", "stripes").stdout.encode(), for_people=True)
    tagged = [int(path[-8:-4]) % 5 == 0 for path, _, _, positive in rows if positive == "1"]
    for image in twice.pictures.glob("*.png"):
        if hash_bytes(image.read_bytes()) in checkpoint(twice, 2, "stripes").split("train").images[:3]:
            shutil.copy(image, folder)
            (folder / f"{image.stem}.txt").write_text("drawing, stripes")
    before = sorted([*twice.root.rglob("*"), *folder.parent.rglob("*")])
    found = twice.cli("evaluate", "--on", folder, "--json").json
    stripes = newest(found)["tags"]["stripes"]["100"]
    assert (stripes["measured"], stripes["prevalence"]) == ({"positive": 6, "negative": 24}, 0.2)
    assert (stripes["precision"], stripes["recall"]) == pytest.approx(
        (sum(tagged) / len(tagged), sum(tagged) / 6), 1e-4
    )
    assert found["trained_on"] == found["left_out"]["stripes"] == 3
    assert list(newest(found)["tags"]) == ["stripes", "lines"]  # The folder's `stripes` are what `lines` means.
    assert found["not_measured"] == [f"red_circle: no image in {folder} has this tag"]
    assert sorted([*twice.root.rglob("*"), *folder.parent.rglob("*")]) == before


def test_a_folder_of_positives_and_negatives_is_recognised_and_a_broken_file_is_named(twice, folder, tmp_path):
    for image in folder.glob("*.png"):
        side = tmp_path / "sorted" / "stripes" / ("negative" if int(image.stem) % 5 else "positive")
        side.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, side)
    broken = shutil.copy(FIXTURES / "reference/images/bad/truncated.png", side)
    found = twice.cli("evaluate", "--on", tmp_path / "sorted", "--tags", "stripes", "--release", 1, "--json").json
    assert newest(found)["tags"]["stripes"]["64"]["measured"] == {"positive": 6, "negative": 24}
    assert [image["path"] for image in found["gone"]] == [broken]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--release", 3], "release 3 does not exist"),
        (["--release", 1, "--tags", "lines"], '"lines" has no head in release 1'),
        (["--release", 1, "--tags", "blue_square"], 'has no held-out images for the tag "blue_square". Give a'),
        (["--on", "FOLDER", "--tags", "red_circle"], 'has the tag "red_circle"'),
        (["--on", "FOLDER/absent"], "absent"),
    ],
)
def test_what_cannot_be_measured_is_refused_by_name(twice, folder, words, message):
    result = twice.cli("evaluate", *(str(word).replace("FOLDER", str(folder)) for word in words))
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_release_of_another_base_a_damaged_one_and_a_pruned_one_are_each_named(twice, tmp_path):
    shutil.copytree(twice.root, tmp_path / "job", symlinks=True)
    job = Job(tmp_path / "job", 0, **twice.settings)
    job.change(model=str(FIXTURES / "reference/jtp3/base.safetensors"), tags=["stripes"], cache={"max_seqlen": 64})
    job.run()

    def refusal(*releases):
        result = job.cli("evaluate", "--release", *releases)
        assert result.status == 2
        return result.stderr

    assert "release 2 is for another base" in refusal(2, 3)
    assert "is not the base that release 2 was trained on" in refusal(2)
    assert job.cli("evaluate", "--release", 2, "--set", "model=builtin:demo").status == 0
    shutil.rmtree(job.workspace / "releases/000001")
    (job.workspace / "releases/000002/state.json").write_text("{")
    assert "release 1 was pruned" in refusal(1, 3)
    assert "release 2 is damaged" in refusal(2, 3)


def test_a_release_of_format_1_is_measured(tmp_path):
    with tarfile.open(FIXTURES / "workspace-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    found = cli("evaluate", tmp_path / "tags.yaml", "--on", tmp_path / "pictures", "--json").json
    assert found["left_out"]["red_circle"] == 18
    assert newest(found)["tags"]["red_circle"]["64"]["measured"] == {"positive": 3, "negative": 3}
