import csv
import hashlib
import json
import random
import shutil
import tarfile

import numpy as np
import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file
from scipy.special import logit

from jtp_dist import metrics
from jtp_dist.images.decoder import decode
from jtp_dist.inference.published import ServedHeads
from jtp_dist.manifest.load import load_manifest
from jtp_dist.model.base import Base
from jtp_dist.model.built_in import BuiltInTags
from jtp_dist.model.pool import Pool
from jtp_dist.model.trunk import Trunk
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights
from jtp_dist.sources.demo import draw
from jtp_dist.storage import files
from tests.inference.bases import BUILT_IN, ODD_TAG, OURS, THRESHOLDS, trained_job
from tests.support import FIXTURES, TAGS, cli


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


def logits(base, images, heads=None):
    weights = Weights(base, torch.device("cpu"))
    heads = weights.built_in_heads if heads is None else torch.from_numpy(np.stack(heads))
    return UnfoldedPool(Pool(weights, torch.float32)).logits_of_each(heads, images).numpy()


def test_the_merged_base_gives_moved_logits_for_our_tags_and_the_bases_for_the_rest(trained, tmp_path):
    exported(trained, tmp_path, "--merged")
    published = ServedHeads.open(load_manifest(trained.manifest))
    base = published.base
    merged = Base.open(tmp_path / "tags.safetensors")
    assert merged.labels == (*BUILT_IN, "stripes", ODD_TAG)
    unseen = [draw(TAGS[number % 4 :: 2], random.Random(f"unseen {number}")) for number in range(12)]
    trunk = Trunk.load(base, torch.device("cpu"), torch.float32)
    images = [trunk([decode(content, published.base_id.preprocessing(128))]) for content in unseen]
    found = dict(zip(merged.labels, logits(merged, images).T, strict=True))
    for tag, own in zip(base.labels, logits(base, images).T, strict=True):
        assert (found[tag] == pytest.approx(own, abs=1e-4)) == (tag not in OURS)
    heads, thresholds = published.heads(OURS)
    with safe_open(merged.path, "pt") as file:
        moves = json.loads(file.metadata()["jtp_dist.heads.moves"])
    for tag, own, threshold in zip(OURS, logits(base, images, heads).T, thresholds, strict=True):
        _, scale = moves[tag]
        assert np.median(abs((found[tag] - logit(0.7)) / scale - (own - logit(threshold)))) < 0.25
    assert (merged.title, merged.hash_weights()[0]) == (base.title, base.hash_weights()[0])
    with safe_open(base.path, "pt") as old, safe_open(merged.path, "pt") as new:
        assert {k: old.get_tensor(k).dtype for k in old.keys()} == {k: new.get_tensor(k).dtype for k in new.keys()}  # noqa: SIM118
        assert not new.metadata()["classifier.labels"].endswith("\n")


def test_a_client_of_the_merged_base_takes_our_thresholds_and_keeps_the_bases_facts(trained, tmp_path):
    exported(trained, tmp_path, "--merged", "--name", "mine")
    tags = BuiltInTags.read(Base.open(tmp_path / "mine.safetensors")).tags
    chosen = {name: facts.calibrated() and facts.calibrated()[0] for name, facts in tags.items()}
    assert chosen == pytest.approx(THRESHOLDS | {"stripes": 0.7} | {tag: chosen[tag] for tag in ("circle", ODD_TAG)})
    for tag in OURS:
        before = load_file(trained.current / trained.report()["tags"][tag]["extension"])["validation"].numpy()
        after = tags[tag].table[:, 1:]
        assert (after[metrics.best_f1_row(after)] == before[metrics.best_f1_row(before)]).all()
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
    assert (rows["stripes"], merged["circle"]) == (ours["stripes"], ours["circle"] | {"threshold": "0.6999"})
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
    assert "not found" not in result.stderr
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


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} - {"export.json"}


@pytest.mark.parametrize(
    ("app", "folder", "wanted"),
    [
        ("redrocket", "", "models/tags.safetensors data/tags-tags.csv data/tags-val.csv"),
        ("redrocket-old", "", "models/J.safetensors data/J-tags.csv data/J-val.csv calibration.csv"),
        ("comfyui", "models/RedRocket", "J.safetensors tags/J-tags.csv tags/J-val.csv"),
        ("taggui-murf", "jtp-3-hydra", "models/J.safetensors data/J-tags.csv"),
        ("tail-tagger", "classifiers/JTP-3", "J.safetensors"),
        ("e6autotagger", "JTP-3", "models/J.safetensors data/J-tags.csv data/J-val.csv calibration.csv"),
    ],
)
def test_an_app_gets_the_files_that_it_looks_for_with_a_row_for_every_tag(jtp3, tmp_path, app, folder, wanted):
    assert "Next: The folder" not in (printed := exported(jtp3, tmp_path, "--for", app).stdout) and "Next: " in printed
    assert files_in(tmp_path / folder) == set(wanted.replace("J", "jtp-3-hydra").split())
    (model,) = tmp_path.rglob("*.safetensors")
    for path in tmp_path.rglob("*-*.csv"):
        assert tuple(dict.fromkeys(row["tag"] for row in table(path))) == Base.open(model).labels


def test_an_app_that_cannot_load_the_base_is_refused_with_the_ways_that_work(tmp_path, tmp_path_factory):
    hydra = trained_job("hydra35", tmp_path_factory.getbasetemp(), True)
    result = hydra.cli("export", tmp_path / "out", "--for", "comfyui")
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert "--for redrocket, taggui, hydrus" in result.stderr and "jtp-3-hydra.safetensors" in result.stderr
    exported(hydra, tmp_path, "--for", "redrocket")
    assert files_in(tmp_path) == {"models/tags.safetensors"}
    apps = cli("export", "--for", "list", "--json").json["apps"]
    assert [name for name, app in apps.items() if "Hydra 3.5" in app["bases"]] == ["redrocket", "taggui", "hydrus"]
    assert "only JTP-3: redrocket-old, comfyui" in cli("init", hydra.pictures, "--model", "builtin:demo").stdout


def test_an_apps_own_files_are_kept_and_stay_the_source_of_the_bases_facts(jtp3, tmp_path):
    app = shutil.copytree(jtp3.root / "client", tmp_path / "app")
    for path in list(app.rglob("base*")):
        path.rename(path.with_name(path.name.replace("base", "jtp-3-hydra")))
    (app / "calibration.csv").write_text("tag,threshold,cti\ncircle,0.1234,0.5\n")
    before = {name: (app / name).read_bytes() for name in files_in(app)}
    model = app / "models/jtp-3-hydra.safetensors"
    refused = jtp3.cli("export", app, "--for", "redrocket-old", "--set", f"model={model}")
    assert (refused.status, "it is the manifest's base" in refused.stderr) == (2, True)
    words = "--for", "redrocket-old", "--set", f"model={shutil.copy(model, tmp_path)}"
    assert "--base-data" in jtp3.cli("export", app, *words).stderr
    assert len(exported(jtp3, app, *words, "--base-data", app, "--json").json["kept"]) == len(before)
    exported(jtp3, app, *words, "--base-data", app, "--tags", "stripes")
    assert {name: (app / f"{name}.original").read_bytes() for name in before} == before
    assert (app / "data/jtp-3-hydra-val.csv").read_bytes().startswith(before["data/jtp-3-hydra-val.csv"])
    assert [row["threshold"] for row in table(app / "calibration.csv")] == ["0.1234", "0.6999"]
    model.write_text("the app's update")
    exported(jtp3, app, *words, "--base-data", app)
    assert model.with_suffix(".safetensors.original.1").read_bytes() == before["models/jtp-3-hydra.safetensors"]
    exported(jtp3, app, "--for", "redrocket")
    assert model.read_text() == "the app's update"


def test_a_renamed_base_takes_the_clients_csv_files_and_a_new_folder_is_not_called_the_apps(jtp3, tmp_path):
    for kind in ("tags", "val"):
        shutil.copy(jtp3.root / f"client/data/base-{kind}.csv", tmp_path / f"jtp-3-hydra-{kind}.csv")
    result = exported(jtp3, tmp_path / "new", "--for", "comfyui", "--base-data", tmp_path)
    assert "first copy what it holds into ComfyUI's folder" in result.stdout
    rows = table(tmp_path / "new/models/RedRocket/tags/jtp-3-hydra-tags.csv")
    assert {"tag": "fox", "category": "5", "implications": "canid"} in rows


def test_the_card_says_which_figures_rest_on_an_estimate(jtp3, tmp_path):
    job = jtp3.copy(tmp_path / "job")
    exported(job, tmp_path / "complete")
    job.manifest.write_text(job.manifest.read_text().replace("complete: true", "complete: false"))
    assert job.run()["tags"]["stripes"]["basis"] == "estimate"
    exported(job, tmp_path / "gaps")
    cards = [(tmp_path / name / "README.md").read_text() for name in ("complete", "gaps")]
    assert ["Missing labels are estimated" in card for card in cards] == [False, True]


def test_merging_extracts_what_the_cache_has_lost_or_says_why_it_cannot(jtp3, tmp_path):
    job = jtp3.copy(tmp_path / "job")
    job.run()  # The release then has the copy's paths.
    shutil.rmtree(job.workspace / "cache")
    job.pictures.rename(tmp_path / "away")
    assert "Mount their disk" in job.cli("export", tmp_path / "out", "--merged").stderr
    (tmp_path / "away").rename(job.pictures)
    exported(job, tmp_path / "out", "--merged")
    assert job.cli("verify", "--export", tmp_path / "out").status == 0


@pytest.mark.parametrize("version", [1, 3])
def test_the_heads_of_a_released_format_are_moved_without_an_extraction(tmp_path, monkeypatch, version):
    with tarfile.open(FIXTURES / f"workspace-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with monkeypatch.context() as patch:
        patch.setattr(Trunk, "load", None)
        result = cli("export", tmp_path / "tags.yaml", tmp_path / "out", "--merged", "--json")
    assert result.status == 0, result.stderr
    rows = table(tmp_path / "out/tags-calibration.csv")
    assert {row["threshold"] for row in rows if row["tag"] in result.json["tags"]} == {"0.6999"}


def test_verify_passes_a_sound_export_and_names_each_file_that_is_not(trained, tmp_path, monkeypatch):
    def faults():
        found = trained.cli("verify", "--export", tmp_path, "--json").json["files"]
        return {name: file["faults"][0] for name, file in found.items() if file["faults"]}

    assert "has no intact export.json" in trained.cli("verify", "--export", tmp_path).stderr
    exported(trained, tmp_path, "--merged")
    (tmp_path / "README.md").write_text("mine")
    assert "files are sound" in trained.cli("verify", "--export", tmp_path).stdout
    monkeypatch.setattr("jtp_dist.inference.export.refit.refit", lambda _, outputs, x, move: (-8 * outputs, 0))
    exported(trained, tmp_path, "--merged")
    (tmp_path / "calibration.csv").unlink()
    (tmp_path / "extensions/stripes.safetensors").write_text("cut")
    found = faults()
    assert "are off by" in found.pop("tags.safetensors")
    assert list(found.values()) == ["it is missing", "it has changed since it was exported"]


@pytest.mark.parametrize(
    ("out", "words", "message"),
    [
        ("pictures/out", [], "inside the source"),
        ("tags.workspace/current", [], "inside the workspace"),
        ("tags.yaml", [], "is a file"),
        ("out", ["--for", "comfy"], 'did you mean "comfyui"'),
        ("out", ["--for", "taggui", "--merged"], "Leave out --merged"),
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
