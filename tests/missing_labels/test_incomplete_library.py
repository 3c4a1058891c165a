"""Whole runs on a library that lacks two fifths of its labels."""

import random

import pytest

from jtp_dist import metrics
from jtp_dist.library import audit, corrections
from jtp_dist.library.corrections import Correction
from jtp_dist.library.hashes import hash_file
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.stages.nights import UNCHANGED, first_night  # noqa: F401
from tests.support import TAGS, statuses


@pytest.fixture(scope="module")
def incomplete(first_night, tmp_path_factory):  # noqa: F811
    job = first_night.copy(tmp_path_factory.mktemp("incomplete"))
    chance = random.Random(0)
    job.write([(path, [tag for tag in tags if tag not in TAGS or chance.random() < 0.6]) for path, tags in job.rows()])
    job.change(workspace="incomplete.workspace", cache={"max_seqlen": 64, "path": "tags.workspace/cache"})
    job.run()
    return job


@pytest.fixture
def job(incomplete, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "random", random.Random(0))
    return incomplete.copy(tmp_path)


def test_a_good_head_looks_good_unless_its_source_is_called_complete(job, first_night):  # noqa: F811
    allowed = job.run()["tags"]
    true = {}
    for name in TAGS:
        shown = {hash_file(job.pictures / path) for path, tags in first_night.rows() if name in tags}
        scored = Checkpoint.read(job.root / f"incomplete.workspace/current/checkpoints/{name}.safetensors").calibration
        true[name] = scored.among(shown)[metrics.probabilities(scored.logits) >= allowed[name]["threshold"]].mean()
    assert job.why("--set", "sources.0.complete=true").keys() == set(TAGS)
    literal = job.run("--set", "sources.0.complete=true")["tags"]
    for name in TAGS:
        assert allowed[name]["precision"] == pytest.approx(true[name], abs=0.12)
        assert allowed[name]["precision"] > literal[name]["precision"] + 0.2
        assert allowed[name]["labelled_share"] == pytest.approx(0.6, abs=0.15)
        assert literal[name]["precision"] < 0.75
        assert (allowed[name]["basis"], literal[name]["basis"], literal[name]["labelled_share"]) == (
            "estimate",
            "labels",
            None,
        )


def test_a_table_s_explicit_no_needs_no_allowance(job):
    rows = [f"{path},{int('stripes' in tags)},{'1' * ('red_circle' in tags)}\n" for path, tags in job.rows()]
    (job.root / "flags.csv").write_text("path,stripes,red_circle\n" + "".join(rows))
    job.change(tags=["stripes", "red_circle"], sources=[{"kind": "table", "path": "flags.csv", "images": "pictures"}])
    assert {name: tag["basis"] for name, tag in job.run()["tags"].items()} == {
        "stripes": "labels",
        "red_circle": "estimate",
    }


def test_an_audit_counts_for_this_head_and_later_ones_and_moves_no_other_tag(job, first_night):  # noqa: F811
    before = job.run()["tags"]
    table = job.root / "tags.corrections.csv"
    shown = {path for path, tags in first_night.rows() if "stripes" in tags}
    unlabelled = [path for path, tags in job.rows() if "stripes" not in tags]
    tagged = [path for path in unlabelled if path in shown] + [path for path in unlabelled if path not in shown][:3]
    paths = {hash_file(job.pictures / path): path for path in tagged}
    asked = [question.image for question in audit.draw(table, "stripes", paths, 12).tags["stripes"]]
    assert statuses(job.run()) == UNCHANGED

    del asked[10]  # The answer after an open question is an ordinary correction.
    corrections.append(table, [Correction("stripes", "", "1" if paths[x] in shown else "0", x) for x in asked])
    after = job.run()["tags"]
    assert (after["stripes"]["status"], after["stripes"]["basis"], after["stripes"]["audited"]) == (
        "promoted",
        "audit",
        10,
    )
    assert after["stripes"]["labelled_share"] > before["stripes"]["labelled_share"]
    assert after["red_circle"]["precision_interval"] == before["red_circle"]["precision_interval"]
    job.grow(range(1000, 1030))
    assert job.run()["tags"]["stripes"]["audited"] == 10


def test_examples_from_outside_the_library_get_an_interval_that_holds_the_truth(job, first_night):  # noqa: F811
    (job.root / "examples/stripes/positive").mkdir(parents=True)
    for number in range(1000, 1012):
        job.add(number, ["stripes"]).rename(job.root / f"examples/stripes/positive/{number}.png")
    job.write([(path, ["drawing"]) for path, _ in job.rows()])
    sources = [*job.settings["sources"], {"kind": "folders", "path": "examples"}]
    job.change(tags=["stripes"], sources=sources, workspace="examples.workspace", defaults={"force": True})
    tag = job.run()["tags"]["stripes"]
    shown = sum("stripes" in tags for _, tags in first_night.rows())
    assert tag["status"] == "promoted" and tag["precision_interval"][1] > 0.95
    assert tag["labelled_share_interval"][0] < 12 / (12 + shown) < tag["labelled_share_interval"][1]


@pytest.mark.parametrize(
    "tag",
    [
        {"name": "lines", "positive": ["stripes"]},
        {"name": "stripes", "ignore": ["blurred"]},
        {"name": "stripes", "solve": False, "max_epochs": 1},
    ],
)
def test_an_audit_outlasts_a_new_name_an_ignored_question_and_a_head_without_a_solve(job, tag):
    table = job.root / "tags.corrections.csv"
    paths = {hash_file(job.pictures / path): path for path, tags in job.rows() if "stripes" not in tags}
    first, *others = (question.image for question in audit.draw(table, "stripes", paths, 11).tags["stripes"])
    job.write([(path, [*tags, "blurred"] if path == paths[first] else tags) for path, tags in job.rows()])
    answers = [Correction("stripes", "", "0", image) for image in others]
    corrections.append(table, answers if "ignore" in tag else [*answers, Correction("stripes", "", "skip", first)])
    job.change(tags=[tag | {"gate": False}])  # Some of these answers are wrong.
    assert job.run()["tags"][tag["name"]]["audited"] == 10
