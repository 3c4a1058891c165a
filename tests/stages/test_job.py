import csv
import json
import os
import shutil
import sys

import numpy as np
import pytest
import webdataset
from safetensors import safe_open
from safetensors.torch import load as load_tensors

from jtp_dist.model.base import Base
from jtp_dist.model.extension import Extension
from jtp_dist.training.steps.optim import SERVED
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.support import DEFAULTS, FIXTURES, TAGS, Job, cli, command, process, statuses


def rows(path):
    with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def test_a_second_run_extracts_and_trains_nothing_and_never_imports_torch(job):
    first = job.run()
    assert statuses(first) == dict.fromkeys(TAGS, "promoted")
    assert first["images"]["extracted"] == first["images"]["total"] > 0
    heads = job.extensions()
    script = (
        "import sys; from jtp_dist.cli.main import main\n"
        "for name in ('run', 'plan', 'status', 'prune'): assert main([name, sys.argv[1]]) == 0\n"
        "assert main(['--help']) == 0 and 'torch' not in sys.modules"
    )
    result = process([sys.executable, "-c", script, job.manifest])
    assert result.status == 0, result.stderr
    second = job.report()
    assert statuses(second) == dict.fromkeys(TAGS, "unchanged")
    assert (second["images"]["extracted"], second["release"]) == (0, 2)
    assert job.extensions() == heads


def test_a_quiet_night_adds_only_its_two_small_records_to_the_disk(job):
    for _ in range(3):
        job.run()
    new = {path.name for path in job.current.rglob("*") if path.is_file() and path.stat().st_nlink == 1}
    assert new == {"report.json", "state.json"}
    assert len(list((job.workspace / "plans").iterdir())) == 2


def test_one_added_image_extracts_one_image_and_says_why_tags_train(job):
    job.change(defaults=DEFAULTS | {"retrain_after": 0, "gate": False})
    job.run()
    job.add(1000, ["stripes"])
    report = job.run()
    assert report["images"]["extracted"] == 1
    assert report["tags"]["stripes"]["why"] == "+1 positive"
    assert report["tags"]["stripes"]["change"] is not None


def test_renaming_images_and_editing_metadata_trains_nothing(job):
    job.run()
    job.pictures.rename(job.root / "moved")
    job.change(
        sources=[{"kind": "captions", "path": "moved", "complete": True}],
        tags=[{"name": "stripes", "category": "meta", "implies": ["pattern", "lines"]}, "red_circle"],
    )
    report = job.run()
    assert statuses(report) == {"stripes": "unchanged", "red_circle": "unchanged"}
    assert report["removed"] == ["blue_square"]
    assert set(job.extensions()) == {"stripes", "red_circle"}
    assert all(os.path.exists(row["path"]) for row in rows(job.current / "scores.csv"))
    metadata = safe_open(job.current / "extensions" / "stripes.safetensors", "pt").metadata()
    assert (metadata["classifier.label.category"], metadata["classifier.label.implies"]) == ("meta", "lines pattern")


def test_a_copy_of_an_image_is_not_extracted_again(job):
    job.run()
    for suffix in (".png", ".txt"):
        shutil.copy(job.pictures / f"0001{suffix}", job.pictures / f"copy{suffix}")
    report = job.run()
    assert report["images"]["extracted"] == 0
    assert set(statuses(report).values()) == {"unchanged"}


def test_webdataset_itself_reads_the_shards(job):
    total = job.run("--no-train")["images"]["total"]
    assert not job.current.exists()
    samples = list(
        webdataset.WebDataset([str(p) for p in job.workspace.glob("cache/*/*/shard.tar")], shardshuffle=False)
    )
    assert len({sample["__key__"] for sample in samples}) == total
    for sample in samples:  # No padding is stored.
        tensors = load_tensors(sample["safetensors"])
        assert len(tensors["features"]) == len(tensors["key_scale"]) == json.loads(sample["json"])["patches"]
        assert str(tensors["features"].dtype) == "torch.uint8"
    assert len({json.loads(sample["json"])["patches"] for sample in samples}) > 1


@pytest.mark.parametrize(("name", "candidates"), [("jtp3", []), ("jtp3", None), ("hydra35", None)])
def test_the_served_head_is_the_validated_one(tmp_path, name, candidates):
    base_path = FIXTURES / "reference" / name / "base.safetensors"
    job = Job(tmp_path, model=str(base_path), tags=["stripes"], defaults=DEFAULTS | {"candidates": candidates})
    tag = job.run()["tags"]["stripes"]
    base = Base.open(base_path)
    served = Extension.load(job.current / tag["extension"], 2, base)
    assert (job.current / "extensions-v1").exists() == (name == "jtp3")
    assert (job.current / tag["extension"]).stat().st_size < 4096  # The head alone.
    checkpoint = Checkpoint.read(job.current / "checkpoints" / "stripes.safetensors")
    assert np.array_equal(served.head, checkpoint.head)
    assert job.cli("verify").status == 0

    scores = rows(job.current / "scores.csv")
    validation = checkpoint.split("validation")
    assert [float(row["logit"]) for row in scores] == pytest.approx(validation.logits, abs=1e-6)
    if checkpoint.candidate.solved_loss is None:
        assert np.array_equal(checkpoint.calibration.logits, validation.logits)
    # Each count lies between the hard counts of the checkpoint's scores, moved down and up by the kernel's reach.
    scored, library = checkpoint.calibration, checkpoint.record.library
    for column, label, size in ((0, 1, library.positive), (1, 0, library.negative)):
        own, edges = scored.logits[scored.labels == label, None], np.log(np.arange(1, 100) / np.arange(99, 0, -1))
        low, high = (size * (own + by * own.std() >= edges).mean(0) for by in (-1, 1))
        assert (low - 1 <= served.validation[:, column]).all() and (served.validation[:, column] <= high + 1).all()
    tp, fp, _, fn = served.validation[round(tag["threshold"] * 100) - 1]
    assert tag["cti"] == pytest.approx(tp / (tp + fp + fn), abs=1e-5)
    assert rows(job.current / "calibration.csv") == [
        {"tag": "stripes", "threshold": f"{tag['threshold'] - 0.0001:.4f}", "cti": f"{tag['cti']:.4f}"}
    ]
    assert [int(row["tp"]) for row in rows(job.current / "validation.csv")] == served.validation[:, 0].tolist()
    if checkpoint.candidate.solved_loss is not None:  # No optimizer's state describes a solved head.
        assert "state.weights" not in checkpoint.arrays
        return
    trained = checkpoint.arrays["state.weights"][0, SERVED].copy()
    # Steps pass each attention head's query through RMS norm, and a client does not.
    if name == "jtp3":
        queries = trained[0].reshape(base.sizes.attention_heads, -1)
        queries /= np.sqrt(np.square(queries).mean(1, keepdims=True) + 1e-5)
    assert served.head == pytest.approx(trained, rel=2**-8)  # The rounding to bf16.
    if candidates == []:  # A random start is far above the norm's epsilon, so its query is served at length 1.
        assert np.square(served.head[0]).mean() == pytest.approx(1, abs=0.02)


def test_a_refused_or_failed_tag_costs_only_itself(job):
    job.run()
    (job.root / "start.safetensors").write_bytes(b"not a head")
    broken = {"name": "blue_square", "init_from_file": "start.safetensors"}
    job.change(tags=[{"name": "red_circle", "seed": 1, "gate": False}, broken, "stripez"])
    before, report = job.extensions(), job.run(status=1)
    assert statuses(report) == {"red_circle": "promoted", "blue_square": "failed", "stripez": "failed"}
    assert "start.safetensors" in report["tags"]["blue_square"]["reason"]
    assert 'did you mean "stripes"' in report["tags"]["stripez"]["reason"]
    assert job.extensions()["blue_square"] == before["blue_square"]
    assert job.plan()["tags"]["blue_square"]["action"] == "train"


def test_unreadable_images_are_listed_every_night_and_change_nothing(job):
    for bad in (FIXTURES / "reference" / "images" / "bad").iterdir():
        shutil.copy(bad, job.pictures)
        (job.pictures / f"{bad.name}.txt").write_text("stripes")
    first, second = job.run(), job.run()
    assert len(first["images"]["rejected"]) == 4
    assert all(image["reason"] for image in first["images"]["rejected"])
    assert second["images"]["rejected"] == first["images"]["rejected"]
    assert set(statuses(second).values()) == {"unchanged"}


def test_tags_limits_the_work_and_keeps_the_other_heads(job):
    job.run()
    report = job.run("--tags", "stripes", "--set", "defaults.seed=5", "--set", "defaults.gate=false")
    assert statuses(report) == {"red_circle": "unchanged", "blue_square": "unchanged", "stripes": "promoted"}
    assert "stripes" in job.cli("run", "--tags", "stripe").stderr


def test_rebuild_cache_extracts_everything_again(job):
    job.run()
    report = job.run("--rebuild-cache")
    assert report["images"]["extracted"] == report["images"]["total"]
    assert job.run()["images"]["extracted"] == 0


def test_checkpoint_interval_keeps_every_nth_epoch(job):
    job.change(tags=["stripes"], defaults=DEFAULTS | {"max_epochs": 5, "checkpoint_interval": 2, "patience": 0})
    tag = job.run()["tags"]["stripes"]
    assert sorted(p.stem for p in job.workspace.glob("runs/*/*/epoch-*")) == ["epoch-0002", "epoch-0004"]
    assert tag["steps"] == 5 * (sum(tag["train"].values()) // 8)


def test_with_test_fraction_the_metrics_come_from_unseen_images(tmp_path):
    job = Job(tmp_path, 140, tags=["stripes"], defaults=DEFAULTS | {"test_fraction": 0.3})
    tag = job.run()["tags"]["stripes"]
    head = Checkpoint.read(job.current / "checkpoints" / "stripes.safetensors")
    test = head.split("test")
    assert tag["measured_on"] == "test"
    assert not set(test.images) & {*head.split("train").images, *head.split("validation").images}
    found = 1 / (1 + np.exp(-test.logits[test.labels == 1])) >= tag["threshold"]
    assert tag["recall"] == pytest.approx(found.mean(), abs=1e-5)


@pytest.mark.slow
def test_any_tag_and_file_name_works_in_any_locale(tmp_path):
    names = ["a.b", "a/b", "A/B", "16:9", "=1+1", "狐", "x" * 300]
    job = Job(tmp_path, 0, tags=[{"name": name, "positive": "stripes"} for name in names])
    for number in range(60):
        path = job.add(number)
        for file in (path, path.with_suffix(".txt")):
            os.rename(file, os.fsencode(job.pictures) + b"/\xff=\n" + file.name.encode())
    result = process(command(job.manifest), env={"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"})
    assert result.status == 0, result.stderr
    assert "狐" in result.stdout
    files = list((job.current / "extensions").iterdir())
    assert len({file.name.lower() for file in files}) == len(names)
    assert {safe_open(file, "pt").metadata()["classifier.label"] for file in files} == set(names)
    assert [row["tag"] for row in rows(job.current / "calibration.csv")] == names
    scores = rows(job.current / "scores.csv")
    assert "'=1+1" in {row["tag"] for row in scores}
    assert all(os.path.exists(row["path"]) for row in scores)
    assert set(statuses(job.run()).values()) == {"unchanged"}


@pytest.mark.slow
def test_several_ranks_give_the_heads_of_one_process(job, tmp_path):
    job.change(defaults=DEFAULTS | {"candidates": None})
    alone = job.run("--workspace", tmp_path / "alone")
    result = process(command(job.manifest, "--json", ranks=4))
    assert result.status == 0, result.stderr
    assert len(result.json["parts"]) == 4
    assert all(part["extracted"] for part in result.json["parts"])
    assert len({tag["part"] for tag in result.json["tags"].values()}) == 3
    assert len(list((job.workspace / "logs").glob("rank-*.log"))) == 4
    assert [tag["epoch"] for tag in result.json["tags"].values()] == [tag["epoch"] for tag in alone["tags"].values()]
    ours, wanted = (
        np.array([float(row["logit"]) for row in rows(workspace / "current" / "scores.csv")])
        for workspace in (job.workspace, tmp_path / "alone")
    )
    assert (abs(ours - wanted) <= 0.03 * (1 + abs(wanted))).all()


def test_the_stages_as_separate_commands_give_the_same_heads(job, tmp_path, monkeypatch):
    job.change(train={"pack": 1}, cache={"max_seqlen": 64, "batch": 1})
    job.run("--workspace", tmp_path / "together")
    plan = job.plan("--parts", 4)["plan"]
    for stage in ("extract", "train"):
        for part in range(4):
            monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(part))
            assert job.cli(stage, "--plan", plan).status == 0
    assert job.cli("gather", "--plan", plan).status == 0
    assert job.extensions() == {p.stem: p.read_bytes() for p in (tmp_path / "together/current/extensions").iterdir()}
    assert job.cli("train", "--plan", plan, "--part", 4).status == 2
    assert job.cli("train", "--plan", "../x").status == 2


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model=absent.safetensors", "absent.safetensors"),
        ("model=builtin:other", "builtin:demo"),
        ("model=hf://owner/repository", "names no file"),
        (f"model={FIXTURES}/reference/jtp3/extension-v2.safetensors", "an extension, not a base"),
        ("defaults.max_epoch=3", 'did you mean "max_epochs"'),
    ],
)
def test_bad_input_gets_one_message_and_status_2(job, setting, words):
    result = job.cli("run", "--set", setting)
    assert result.status == 2
    assert words in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not job.current.exists()


def test_nothing_is_written_into_a_source(job):
    before = sorted(job.pictures.rglob("*"))
    result = job.cli("run", "--workspace", job.pictures / "workspace")
    assert (result.status, "inside the source" in result.stderr) == (2, True)
    job.run()
    assert sorted(job.pictures.rglob("*")) == before


@pytest.mark.slow
def test_the_demo_learns_its_eight_tags(tmp_path):
    manifest = tmp_path / "tags.yaml"
    manifest.write_text(cli("init").stdout)
    assert manifest.read_text() == (FIXTURES.parents[1] / "manifests" / "tags.yaml").read_text()
    tags = cli(manifest, "--json").json["tags"]
    assert len(tags) == 8
    assert min(tag["cti"] for tag in tags.values()) >= 0.8
