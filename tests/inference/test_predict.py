import csv
import io
import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.inference.predict import Prediction, predict
from jtp_dist.model.trunk import Trunk
from jtp_dist.storage import spreadsheet
from tests.support import FIXTURES, TAGS, Job, process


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


def test_all_tags_share_one_pass_of_the_trunk(trained, monkeypatch):
    seen, forward = [], Trunk.__call__
    monkeypatch.setattr(Trunk, "__call__", lambda self, images: seen.extend(images) or forward(self, images))
    paths = sorted(trained.pictures.glob("*.png"))[:5]
    assert len(list(predict(trained.manifest, paths + paths))) == 5 * 4
    assert len(seen) == 5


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
for name in ("predict", "verify", "evaluate", "scan"):
    parser_of(name).format_help()
sys.exit("torch" in sys.modules)
"""
    result = process([sys.executable, "-c", code])
    assert result.status == 0, result.stderr
