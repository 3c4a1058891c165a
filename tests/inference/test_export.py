import csv
import hashlib
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors import safe_open

from jtp_dist import metrics
from jtp_dist.inference.published import ServedHeads
from jtp_dist.manifest.load import load_manifest
from jtp_dist.model.base import Base
from jtp_dist.model.built_in import BuiltInTags
from jtp_dist.model.extension import Extension
from jtp_dist.model.pool import Pool
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights
from jtp_dist.storage import files
from tests.inference.bases import BUILT_IN, ODD_TAG, OURS, THRESHOLDS, trained_job


@pytest.fixture(scope="module", params=["jtp3", "hydra35"])
def trained(request, tmp_path_factory):
    return trained_job(request.param, tmp_path_factory.getbasetemp(), True)


@pytest.fixture(scope="module")
def jtp3(tmp_path_factory):
    return trained_job("jtp3", tmp_path_factory.getbasetemp(), True)


def exported(job, out, *words):
    result = job.cli("export", out, *words)
    assert result.status == 0, result.stderr
    return result


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def logits(base, features, heads=None):
    weights = Weights(base, torch.device("cpu"))
    heads = weights.built_in_heads if heads is None else torch.from_numpy(np.stack(heads))
    return UnfoldedPool(Pool(weights, torch.float32)).logits(heads, features).tolist()


def test_the_merged_base_gives_the_releases_logits_for_our_tags_and_the_bases_for_the_rest(trained, tmp_path):
    exported(trained, tmp_path, "--merged")
    published = ServedHeads.open(load_manifest(trained.manifest))
    base = published.base
    merged = Base.open(tmp_path / "tags.safetensors")
    features = torch.randn(40, base.sizes.width, generator=torch.Generator().manual_seed(0))
    heads = [Extension.load(trained.current / trained.report()["tags"][t]["extension"], 2, base).head for t in OURS]
    own = dict(zip(base.labels, logits(base, features), strict=True))
    expected = own | dict(zip(OURS, logits(base, features, heads), strict=True))
    assert abs(expected["circle"] - own["circle"]) > 1e-3
    assert merged.labels == (*BUILT_IN, "stripes", ODD_TAG)
    assert dict(zip(merged.labels, logits(merged, features), strict=True)) == pytest.approx(expected, abs=1e-4)
    assert (merged.title, merged.hash_weights()[0]) == (base.title, base.hash_weights()[0])
    with safe_open(base.path, "pt") as old, safe_open(merged.path, "pt") as new:
        assert {k: old.get_tensor(k).dtype for k in old.keys()} == {k: new.get_tensor(k).dtype for k in new.keys()}  # noqa: SIM118
        assert not new.metadata()["classifier.labels"].endswith("\n")


def test_a_client_of_the_merged_base_takes_our_thresholds_and_keeps_the_bases_facts(trained, tmp_path):
    exported(trained, tmp_path, "--merged", "--name", "mine")
    tags = BuiltInTags.read(Base.open(tmp_path / "mine.safetensors")).tags
    ours = {name: tag["client_threshold"] for name, tag in trained.report()["tags"].items()}
    assert ours["circle"] != THRESHOLDS["circle"]
    chosen = {name: facts.calibrated() and facts.calibrated()[0] for name, facts in tags.items()}
    assert chosen == pytest.approx(THRESHOLDS | ours)
    assert (tags["fox"].category, tags["fox"].implies) == ("species", ("canid",))
    assert (tags["stripes"].category, tags["stripes"].implies) == ("meta", ("fox",))


def test_an_export_names_its_maker_and_base_and_holds_no_local_path(trained, tmp_path):
    exported(trained, tmp_path, "--merged")
    sha256 = hashlib.sha256((trained.root / "client/models/base.safetensors").read_bytes()).hexdigest()
    for path in tmp_path.glob("extensions*/*"):
        with safe_open(path, "pt") as file:
            keys = ("modelspec.author", "modelspec.license", "classifier.max_seqlen", "classifier.base.sha256")
            assert [file.metadata()[key] for key in keys] == ["<b>me</b>", "CC-BY-4.0", "128", sha256]
    assert len(list(tmp_path.glob("extensions/*"))) == len(OURS)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert not any(private.encode() in path.read_bytes() for private in (trained.root.name, ".png", "data:image"))
    _, metadata, text = (tmp_path / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata)["license"] == "cc-by-4.0"
    assert sha256 in text and "At most 128 patches" in text and r"\<b\>me" in text
    assert r"| `` >_<\|` `` | general |" in text
    assert f"| `stripes` | meta | {trained.report()['tags']['stripes']['threshold']:.2f} |" in text


def test_the_older_clients_calibration_has_its_own_tags_and_ours(jtp3, tmp_path):
    exported(jtp3, tmp_path / "a", "--merged")
    ours = {row["tag"]: row for row in table(jtp3.current / "calibration.csv")}
    rows, merged = ({row["tag"]: row for row in table(tmp_path / f"a/{name}calibration.csv")} for name in ("", "tags-"))
    assert list(rows) == ["circle", "square", "fox", "canid", "stripes", ODD_TAG]
    assert (rows["stripes"], merged["circle"]) == (ours["stripes"], ours["circle"])
    assert rows["circle"]["threshold"] == "0.0299"  # The older client gets no extension for it.
    (tmp_path / "own.csv").write_text("tag,threshold,cti\r\nfox,0.1234,0.5\r\n")
    (tmp_path / "empty.csv").write_text("tag,threshold,cti\n")
    assert "lists no tag" in jtp3.cli("export", tmp_path / "b", "--calibration", tmp_path / "empty.csv").stderr
    exported(jtp3, tmp_path / "b", "--calibration", tmp_path / "own.csv")
    assert table(tmp_path / "b/calibration.csv") == [
        {"tag": "fox", "threshold": "0.1234", "cti": "0.5"},
        *(ours[tag] for tag in ("stripes", ODD_TAG)),
    ]


def test_without_the_bases_csv_files_none_is_made_up(jtp3, tmp_path):
    alone = shutil.copy(jtp3.root / "client/models/base.safetensors", tmp_path)
    result = exported(jtp3, tmp_path / "a", "--merged", "--set", f"model={alone}")
    assert "base-val.csv was not found, so tags-val.csv is not written" in result.stderr
    assert not {"tags-tags.csv", "tags-val.csv"} & {path.name for path in (tmp_path / "a").iterdir()}
    result = exported(jtp3, tmp_path / "a", "--merged", "--set", f"model={alone}", "--base-data", jtp3.root / "client")
    assert result.stderr == ""
    assert len(table(tmp_path / "a/tags-val.csv")) == 7 * len(metrics.thresholds(99))


def test_a_cycle_with_the_bases_implications_is_refused(jtp3, tmp_path):
    data = shutil.copytree(jtp3.root / "client/data", tmp_path / "data")
    (data / "base-tags.csv").write_text((data / "base-tags.csv").read_text().replace("canid,5,", "canid,5,stripes"))
    result = jtp3.cli("export", tmp_path / "out", "--merged", "--base-data", data)
    assert (result.status, "stripes implies fox" in result.stderr, (tmp_path / "out").exists()) == (2, True, False)


def test_a_later_export_drops_its_own_old_files_and_keeps_the_users(jtp3, tmp_path):
    exported(jtp3, tmp_path, "--merged")
    for name in ("README.md", "extensions/theirs.safetensors"):
        (tmp_path / name).write_text("mine")
    exported(jtp3, tmp_path, "--tags", "stripes")
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()} == {
        *("README.md", "MODEL_CARD.md", "calibration.csv", "export.json", "extensions/theirs.safetensors"),
        *(f"{folder}/stripes.safetensors" for folder in ("extensions", "extensions-v1")),
    }
    (tmp_path / "calibration.csv").write_text("mine")
    assert jtp3.cli("export", tmp_path).status == 2
    assert (tmp_path / "README.md").read_text() == (tmp_path / "calibration.csv").read_text() == "mine"


def test_an_export_that_was_cut_short_is_finished_by_the_next(jtp3, tmp_path, monkeypatch):
    exported(jtp3, tmp_path)
    publish = files.publish

    def fail_late(draft, path):
        if path.parent.name == "extensions":
            raise OSError(28, "No space left on device")
        publish(draft, path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "publish", fail_late)
        assert jtp3.cli("export", tmp_path, "--set", "about.author=another").status == 3
    exported(jtp3, tmp_path, "--set", "about.author=a third")
    assert "a third" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("out", "words", "message"),
    [
        ("pictures/out", [], "inside the source"),
        ("tags.workspace/current", [], "inside the workspace"),
        ("tags.yaml", [], "is a file"),
        ("out", ["--release", "9"], "release 9 does not exist"),
        ("out", ["--name", "../x"], "cannot name a file"),
        ("out", ["--base-data", "nowhere"], "has no base-tags.csv"),
    ],
)
def test_bad_input_gets_one_message_and_no_folder(jtp3, out, words, message):
    result = jtp3.cli("export", jtp3.root / out, *words)
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (jtp3.root / "out").exists()
