"""Heads for a library in which the tag is rare, and the one threshold that every output agrees on."""

import csv
import io
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from jtp_dist.model.base import Base
from jtp_dist.model.trunk import Trunk
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.support import FIXTURES, Job, cli, statuses

BASES = {name: FIXTURES / "reference" / name / "base.safetensors" for name in ("jtp3", "hydra35")}


def client_threshold(path):
    """The current client's rule, written out a row at a time."""
    best, threshold = 0, None
    for row, (tp, fp, _, fn) in enumerate(load_file(path)["validation"].tolist()):
        if tp and tp / (tp + fp) >= 0.1 and (f1 := 2 * tp / (2 * tp + fp + fn)) > best:
            best, threshold = f1, (row + 1) / 100
    return threshold


def add(job, numbers, every):
    for number in numbers:
        job.add(number, ["blue_square"] * (number % 3 == 0) + ["stripes"] * (number % every == 0))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """600 images, one in ten with the tag, of which the sample holds half."""
    job = Job(tmp_path_factory.mktemp("library"), 0, tags=["stripes"], defaults={"library_negatives": 300})
    add(job, range(600), every=10)
    job.run()
    return job


@pytest.fixture
def library(trained, tmp_path):
    shutil.copytree(trained.root, tmp_path / "job", symlinks=True)
    return Job(tmp_path / "job", 0, **trained.settings)


def test_the_report_predict_the_csv_files_and_the_clients_use_one_threshold(trained):
    tag = trained.report()["tags"]["stripes"]
    for folder in ("extensions", "extensions-v1"):
        assert client_threshold(trained.current / folder / "stripes.safetensors") == tag["threshold"]
    assert tag["client_threshold"] == tag["threshold"]
    assert (
        (trained.current / "calibration.csv")
        .read_text()
        .split()[1]
        .startswith(f"stripes,{tag['threshold'] - 1e-4:.4f},")
    )
    rows = list(csv.DictReader(io.StringIO(trained.cli("predict", *sorted(trained.pictures.glob("00*.png"))).stdout)))
    assert [row["positive"] == "1" for row in rows] == [float(row["probability"]) >= tag["threshold"] for row in rows]


def test_the_table_holds_whole_counts_of_the_library_and_the_report_repeats_its_row(trained):
    tag = trained.report()["tags"]["stripes"]
    table = load_file(trained.current / tag["extension"])["validation"].numpy()
    assert tag["measured"]["positive"] == 60 and 250 < tag["measured"]["negative"] <= 300
    assert (table == table.round()).all() and (np.diff(table[:, :2], axis=0) <= 0).all()
    assert {(tp + fn, fp + tn) for tp, fp, tn, fn in table} == {(60, 540)}
    tp, fp, _, _ = table[round(100 * tag["threshold"]) - 1]
    assert (tag["precision"], tag["recall"], tag["prevalence"]) == pytest.approx(
        (tp / (tp + fp), tp / 60, 0.1), abs=1e-5
    )


def test_the_reported_precision_holds_on_new_images_and_a_healthy_run_has_no_warning(trained, tmp_path):
    tag, new = trained.report()["tags"]["stripes"], Job(tmp_path, 0)
    add(new, range(1000, 1400), every=10)
    found = trained.cli("predict", new.pictures, "--positive", "--json").json["predictions"]
    right = sum(int(prediction["path"][-8:-4]) % 10 == 0 for prediction in found)
    assert right / len(found) == pytest.approx(tag["precision"], abs=0.1)
    assert right >= 32 and tag["precision"] >= 0.85
    assert (tag["warnings"], tag["conclusive"]) == ([], True)


def test_another_threshold_trains_nothing_and_leaves_the_clients_table_alone(library):
    before, extensions = library.report()["tags"]["stripes"], library.extensions()
    tag = library.run("--set", "tags.stripes.threshold=0.987")["tags"]["stripes"]
    assert (tag["status"], tag["threshold"], tag["client_threshold"]) == ("unchanged", 0.987, before["threshold"])
    assert tag["recall"] < before["recall"] and library.extensions() == extensions
    assert "stripes,0.9869," in (library.current / "calibration.csv").read_text()
    assert f"stripes: {before['threshold']:.2f}" in library.cli("run", "--set", "defaults.threshold=0.987").stdout
    assert "exclude each other" in library.cli("run", "--set", "defaults={threshold: 0.5, min_precision: 0.9}").stderr


def test_prevalence_shifts_the_head_and_min_precision_raises_its_threshold(library):
    def logits():
        return Checkpoint.read(library.current / "checkpoints" / "stripes.safetensors").split("validation").logits

    before = logits()
    library.change(tags=[{"name": "stripes", "prevalence": 0.001, "gate": False}])
    tag = library.run()["tags"]["stripes"]
    assert tag["prevalence"] == pytest.approx(0.001) and not tag["conclusive"]
    assert "raise library_negatives" in tag["warnings"][0]
    assert np.median(before - logits()) == pytest.approx(np.log(999 / 9), abs=0.3)
    stricter = library.run("--set", "defaults.min_precision=1")["tags"]["stripes"]
    assert stricter["precision"] == 1 and stricter["threshold"] >= tag["threshold"] == stricter["client_threshold"]


def test_a_recipe_of_the_users_does_not_win_by_ignoring_the_prevalence(library):
    library.change(tags=[{"name": "stripes", "prevalence": 0.001, "lr": 0.01, "gate": False}])
    assert library.run()["tags"]["stripes"]["start"].endswith("solved")


def test_a_head_that_gives_more_wrong_tags_than_right_ones_is_warned_of_within_100_columns(library):
    for number in range(0, 600, 3):  # A third of the images with a blue square get a tag that nothing else shows.
        if number % 4 == 0:
            path = library.pictures / f"{number:04d}.txt"
            path.write_text(path.read_text() + ", some")
    library.change(tags=[{"name": "some_" * 20, "positive": "some", "force": True}])
    lines = library.cli("run").stdout.splitlines()
    assert any("more wrong tags than right ones" in line for line in lines)
    assert lines[0].split()[:3] == ["tag", "status", "precision"] and max(map(len, lines[: lines.index("")])) <= 100


@pytest.mark.parametrize("base", BASES)
def test_a_dozen_examples_beside_the_library_are_refused_before_extraction_and_train_with_force(tmp_path, base):
    job = Job(tmp_path, 0, model=str(BASES[base]), tags=["night"], defaults={})
    add(job, range(200), every=4)
    examples = tmp_path / "examples" / "night" / "positive"
    examples.mkdir(parents=True)
    for number in range(300, 312):
        job.add(number, ["night"]).rename(examples / f"{number}.png")
    job.change(sources=[{"kind": "folders", "path": "examples"}, *job.settings["sources"]])
    refused = job.run(status=1)
    assert "--force" in refused["tags"]["night"]["reason"] and refused["images"]["extracted"] == 0
    tag = job.run("--force")["tags"]["night"]
    assert (tag["train"]["positive"], tag["measured"]["positive"], tag["conclusive"]) == (12, 12, False)
    new = [job.add(number, ["night"] * (number % 2)) for number in range(400, 420)]
    assert [p["positive"] for p in job.cli("predict", *new, "--json").json["predictions"]] == [False, True] * 10
    assert job.cli("verify").status == 0


def test_single_refuses_before_it_extracts(job, monkeypatch):
    for number in range(30):
        folder = job.root / "train" / "stripes" / ("positive" if number % 2 else "negative")
        folder.mkdir(parents=True, exist_ok=True)
        (job.pictures / f"{number:04d}.png").rename(folder / f"{number}.png")
    monkeypatch.setattr(Trunk, "load", lambda *_: pytest.fail("it extracted"))
    result = cli("single", "stripes", "--dir", job.root / "train", "--model", "builtin:demo")
    assert result.status == 1 and "validation_samples" in result.stdout


def test_a_tag_that_the_base_has_is_warned_of_and_kept_from_the_older_client(job):
    job.change(
        tags=[{"name": "random_1", "positive": "stripes"}, "stripes"],
        defaults={"force": True, "validation_samples": 10},
    )
    assert [warning.split(":")[:2] for warning in job.plan()["warnings"]] == [["random_1", " the base has this tag"]]
    assert statuses(job.run()) == {"random_1": "promoted", "stripes": "promoted"}
    assert [path.stem for path in (job.current / "extensions-v1").iterdir()] == ["stripes"]
    assert set(job.extensions()) == {"random_1", "stripes"} and job.cli("verify").status == 0


def test_a_head_that_is_worse_than_the_built_in_one_is_held(job):
    job.change(tags=["stripes"], defaults={"force": True, "validation_samples": 10})
    job.run()
    path, extension = (
        job.workspace / "demo-base.safetensors",
        load_file(job.current / "extensions-v1/stripes.safetensors"),
    )
    weights = load_file(path)
    weights["attn_pool.q"][:, :1] = extension["q"]
    weights["attn_pool.out_proj.weight"][:1] = extension["out_proj.weight"]
    save_file(weights, job.root / "base.safetensors", safe_open(path, "pt").metadata())
    untrained = {"name": "random_0", "positive": "stripes", "candidates": [], "lr": 1e-7, "max_epochs": 1}
    job.change(model="base.safetensors", tags=[untrained])
    tag = job.run()["tags"]["random_0"]
    assert (tag["status"], tag["extension"], job.extensions()) == ("held", None, {})
    assert "the built-in one's" in tag["reason"]
    assert job.plan()["tags"]["random_0"]["action"] == "keep"
    assert statuses(job.run("--set", "defaults.gate=false")) == {"random_0": "promoted"}


def test_a_cycle_of_implications_is_refused_also_through_the_base(job):
    name, implied = next((name, own[0]) for name, own in Base.open(BASES["hydra35"]).implications.items() if own)
    cycles = {
        "stripes implies stripes": [{"name": "stripes", "implies": "stripes"}],
        "b implies a": [{"name": "a", "implies": "b"}, {"name": "b", "implies": ["c", "a"]}],
        f"{name} implies {implied} in the base": [{"name": implied, "implies": name}],
    }
    for words, tags in cycles.items():
        job.change(model=str(BASES["hydra35"]), tags=tags)
        result = job.cli("plan")
        assert result.status == 2 and words in result.stderr
