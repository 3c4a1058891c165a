import csv
import io
import json
import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist import metrics
from jtp_dist.cli import output
from jtp_dist.errors import InputError
from jtp_dist.inference.predict import Prediction, predict
from jtp_dist.inference.tagging.formats import Formatter
from jtp_dist.model.trunk import Trunk
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.storage import spreadsheet
from tests.inference.bases import OURS, THRESHOLDS, trained_job
from tests.support import FIXTURES, TAGS, Job, cli, command, process


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("predict"), tags=[*TAGS, {"name": "@_@", "positive": "stripes"}, "unseen"])
    job.run("--set", "defaults.solve=true", status=1)
    return job


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_predictions_are_the_published_scores_under_each_tags_own_threshold(trained):
    found = {(str(p.path), p.tag): p for p in predict(trained.manifest, trained.pictures)}
    assert len(found) == 72 * 4
    thresholds = {name: tag["threshold"] for name, tag in trained.report()["tags"].items()}
    assert all(p.positive == (p.probability >= thresholds[p.tag]) for p in found.values())
    assert any(p.positive != (p.probability >= 0.5) for p in found.values())
    _, *scores = spreadsheet.loads((trained.current / "scores.csv").read_bytes(), for_people=True)
    assert scores
    for tag, path, _, logit in scores:
        recorded = metrics.probabilities(np.array(float(logit)))
        assert found[path, tag].probability == pytest.approx(recorded, abs=0.02)


@pytest.fixture
def seen(monkeypatch):
    """The images that pass through the trunk."""
    seen = []
    forward = Trunk.__call__
    monkeypatch.setattr(Trunk, "__call__", lambda self, images: seen.extend(images) or forward(self, images))
    return seen


def test_all_tags_share_one_pass_of_the_trunk(trained, seen):
    paths = sorted(trained.pictures.glob("*.png"))[:5]
    assert len(list(predict(trained.manifest, paths + paths, use_cache=False, built_in=True))) == 5 * (4 + 4)
    assert len(seen) == 5


def test_cached_pictures_skip_the_trunk_and_keep_their_place_among_the_others(trained, seen, tmp_path):
    _, (_, cached, *_), *_ = spreadsheet.loads((trained.current / "scores.csv").read_bytes(), for_people=True)
    new = [Job(tmp_path, 0).add(number) for number in (100, 101)]
    paths = [new[0], cached, FIXTURES / "reference/images/bad/empty.png", shutil.copy(cached, tmp_path), new[1]]
    found = list(predict(trained.manifest, paths, unreadable=str))
    assert len(seen) == 2
    fresh = list(predict(trained.manifest, paths, unreadable=str, use_cache=False))
    assert [str(p.path) for p in found[::4]] == [str(path) for path in paths if "empty" not in str(path)]
    assert [p.probability for p in found] == pytest.approx([p.probability for p in fresh], abs=0.02)


def test_a_few_heads_on_cached_pictures_compute_no_keys_or_values(trained, monkeypatch):
    _, *scores = spreadsheet.loads((trained.current / "scores.csv").read_bytes(), for_people=True)
    monkeypatch.delattr(UnfoldedPool, "_attention_over")
    found = {(p.tag, str(p.path)): p.probability for p in predict(trained.manifest, [row[1] for row in scores])}
    recorded = metrics.probabilities(np.array([float(row[3]) for row in scores]))
    assert [found[tag, path] for tag, path, *_ in scores] == pytest.approx(recorded, abs=1e-3)


def test_damaged_features_are_passed_over(trained, seen, tmp_path):
    cache = shutil.copytree(trained.workspace / "cache", tmp_path / "cache")
    for tar in cache.rglob("*.tar"):
        tar.write_bytes(bytes(tar.stat().st_size))
    result = trained.cli("predict", *sorted(trained.pictures.glob("*.png"))[:5], "--set", f"cache.path={cache}")
    assert (result.status, len(rows(result.stdout)), len(seen)) == (0, 5 * 4, 5)
    assert "is damaged" in result.stderr


def test_every_format_gives_the_same_tags(trained):
    def printed(*words):
        return trained.cli("predict", trained.pictures, "--threshold", 0.3, "--tags", ",".join(TAGS), *words)

    every = printed()
    assert "images scored: 72 of 72" in every.stderr
    applying = {row["path"]: set() for row in rows(every.stdout)}
    for row in rows(every.stdout):
        assert row["positive"] == str(int(float(row["probability"]) >= 0.3))
        applying[row["path"]] |= {row["tag"]} if row["positive"] == "1" else set()
    assert {row["path"]: set(row["tags"].split()) for row in rows(printed("--format", "table").stdout)} == applying
    lines = [json.loads(line) for line in printed("--format", "jsonl").stdout.splitlines()]
    assert {line["path"]: set(line["tags"]) for line in lines} == applying
    assert all(line["probabilities"] == sorted(line["probabilities"], reverse=True) for line in lines)


@pytest.mark.parametrize("kind", ["jtp3", "hydra35"])
def test_built_in_tags_get_the_clients_logits_thresholds_and_implications(kind, tmp_path_factory):
    job = trained_job(kind, tmp_path_factory.getbasetemp(), True)
    picture = FIXTURES / "reference/images/good/no-resize.png"
    found = {p.tag: p for p in predict(job.manifest, picture, built_in=True)}
    assert list(found) == [*OURS, "square", "red_(colour)", "fox", "canid"]
    assert found["circle"].probability == pytest.approx(next(predict(job.manifest, picture, tags="circle")).probability)
    (reference,) = (
        row for row in rows((FIXTURES / "reference" / kind / "logits.csv").read_text()) if picture.name in row.values()
    )
    for tag in ("square", "red_(colour)", "fox", "canid"):
        expected = metrics.probabilities(np.array(float(reference[tag])))
        assert found[tag].probability == pytest.approx(expected, abs=0.02)
    assert found["square"].positive == (found["square"].probability >= 0.5)
    assert (found["red_(colour)"].positive, found["fox"].positive) == (False, True)
    assert found["canid"].positive and found["canid"].probability < THRESHOLDS["canid"]


@pytest.mark.slow
def test_two_ranks_print_what_one_does(trained):
    words = ["predict", trained.manifest, FIXTURES / "reference/images/bad", trained.pictures, "--built-in"]
    result = process(command(*words, ranks=2))
    assert result.stdout == cli(*words).stdout != ""
    assert result.stderr.count("unreadable: ") == 4 and "images scored: 76 of 76" in result.stderr
    assert not list(trained.workspace.glob(".draft-*"))


def test_a_reader_that_leaves_ends_the_command_quietly(trained, monkeypatch):
    def leave(*_):
        raise BrokenPipeError

    monkeypatch.setattr(Formatter, "rows", leave)
    monkeypatch.setattr(output, "discard", str)
    result = trained.cli("predict", trained.pictures)
    assert (result.status, "error" in result.stderr) == (3, False)


def test_the_csv_guards_formulas_and_json_keeps_names_exact(trained, tmp_path):
    odd = tmp_path / os.fsdecode(b'a,"b"\n\xff.png')
    shutil.copy(trained.pictures / "0000.png", odd)
    result = trained.cli("predict", tmp_path, "--tags", "stripes,@_@")
    assert result.status == 0
    assert result.stdout.startswith("path,tag,probability,positive\n")
    assert [(row["path"], row["tag"]) for row in rows(result.stdout)] == [(str(odd), "stripes"), (str(odd), "'@_@")]
    (only,) = trained.cli("predict", odd, "--tags", "@_@", "--json").json["predictions"]
    assert Prediction(**only | {"path": odd}) == next(predict(trained.manifest, odd, tags=["@_@"]))


@given(st.lists(st.lists(st.text("'=+-@ \t\r\n,\"a\udcff"), min_size=2, max_size=4)), st.booleans())
def test_any_sheet_reads_back_as_it_was_written(cells, for_people):
    assert spreadsheet.loads(spreadsheet.dumps(cells, for_people), for_people) == cells


def test_positive_keeps_only_the_tags_that_apply(trained):
    every, some = (rows(trained.cli("predict", trained.pictures, *flag).stdout) for flag in ([], ["--positive"]))
    assert some == [row for row in every if row["positive"] == "1"]
    assert 0 < len(some) < len(every)


def test_unreadable_files_are_named_and_the_rest_are_scored(trained):
    paths = [FIXTURES / "reference/images/bad/truncated.jpg", trained.pictures / "0001.png"]
    result = trained.cli("predict", *paths)
    assert result.status == 1
    assert "truncated.jpg: truncated" in result.stderr
    assert {row["path"] for row in rows(result.stdout)} == {str(paths[1])}
    found = []
    with pytest.raises(InputError, match=r"1 of 2 files.*truncated\.jpg"):
        found.extend(predict(trained.manifest, paths))
    assert len(found) == 4


def test_the_releases_resolution_counts_and_not_the_manifests(trained):
    large = FIXTURES / "reference/images/good/large-progressive.jpg"
    plain, changed = (trained.cli("predict", large, *words) for words in ([], ["--set", "cache.max_seqlen=256"]))
    assert changed.stdout == plain.stdout != ""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere.png"], "nowhere.png does not exist"),
        (["--tags", "stripe"], 'did you mean "stripes"'),
        (["--tags", "unseen"], '"unseen" has no head in release 1'),
        (["--threshold", "50"], "above 0 and below 1"),
        (["--out", "tagged"], "--out needs --write captions"),
        (["--write", "captions", "--format", "table"], "exclude each other"),
        (["--device", "abacus"], "unknown device"),
        (["--workspace", "nowhere"], "has no release yet"),
        (["--set", f"model={FIXTURES}/reference/jtp3/base.safetensors"], "is not the base that release 1"),
    ],
)
def test_bad_input_gets_one_message_and_no_output(trained, words, message):
    result = trained.cli("predict", trained.pictures / "0000.png", *words)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_neither_help_nor_the_python_interface_nor_the_page_imports_torch():
    code = """
import sys
import jtp_dist.release.html.page, jtp_dist.inference.predict
from jtp_dist.cli.main import parser_of
for name in ("predict", "verify", "evaluate", "scan", "export"):
    parser_of(name).format_help()
sys.exit("torch" in sys.modules)
"""
    result = process([sys.executable, "-c", code])
    assert result.status == 0, result.stderr
