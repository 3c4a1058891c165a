import csv
import random
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jtp_dist.inference.predict import predict
from jtp_dist.inference.scan.findings import LabelState, LabelTable, TopFindings, disagreements
from jtp_dist.inference.scan.job import Scanner
from jtp_dist.runtime import stop
from jtp_dist.storage import files
from tests.support import DEFAULTS, FIXTURES, TAGS, Job, command, process


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It has more images than one chunk holds, and its tags have used only some of them."""
    job = Job(tmp_path_factory.mktemp("scan"), pictures=140, defaults=DEFAULTS | {"max_positives": 30, "solve": True})
    job.run()
    return job


@pytest.fixture
def job(trained, tmp_path):
    return trained.copy(tmp_path)


def scan(job, *words):
    result = job.cli("scan", "--json", *words)
    assert result.status == 0, result.stderr
    return result.json


def rows(found, *kinds):
    texts = (Path(found[kind]).read_text().splitlines() for kind in kinds or ("missing", "suspect"))
    return [row for text in texts for row in csv.DictReader(text)]


def doubt(row):
    return abs(int(row["label"]) - float(row["probability"]))


def probabilities(found):
    return {(row["tag"], row["path"]): float(row["probability"]) for row in rows(found)}


def untag_stripes(job):
    """Add images of stripes whose captions do not say so."""
    for number in range(600, 620):
        job.add(number, ["stripes"]).with_suffix(".txt").write_text("drawing")


def test_flipped_labels_rank_on_top(tmp_path):
    job, chance = Job(tmp_path, pictures=400, defaults={"max_epochs": 3}), random.Random(0)
    flipped = {tag: chance.sample(sorted(job.pictures.glob("*.png")), 20) for tag in TAGS}
    for tag, paths in flipped.items():
        for caption in (path.with_suffix(".txt") for path in paths):
            caption.write_text(", ".join(sorted(set(caption.read_text().split(", ")) ^ {tag})))
    job.run()

    def caught(*words):
        ranked = sorted(rows(scan(job, *words)), key=doubt, reverse=True)
        by_tag = {tag: [Path(row["path"]) for row in ranked if row["tag"] == tag] for tag in TAGS}
        return sum(len(set(by_tag[tag][:20]) & set(flipped[tag])) for tag in TAGS)

    refitted, plain = caught(), caught("--no-refit")
    assert refitted >= 45
    assert plain >= 30


def test_it_lists_exactly_where_predict_and_todays_labels_disagree_most_confident_first(job):
    job.add(500, ["red_circle"]).with_suffix(".txt").unlink()
    before, found = sorted(job.pictures.iterdir()), scan(job, "--no-refit")
    assert found["scored"] == 141 > found["extracted"] > 0
    wanted = {"missing": {}, "suspect": {}}
    for p in predict(job.manifest, job.pictures):
        caption = p.path.with_suffix(".txt")
        if p.positive != (caption.exists() and p.tag in caption.read_text()):
            wanted["missing" if p.positive else "suspect"][p.tag, str(p.path)] = p.probability
    for kind in wanted:
        listed = rows(found, kind)
        assert listed == sorted(listed, key=doubt, reverse=True) != []
        listed = {(row["tag"], row["path"]): float(row["probability"]) for row in listed}
        # The trunk's batches differ, so a probability right at a threshold may round either way.
        assert len(listed.keys() ^ wanted[kind].keys()) <= 1
        assert all(abs(listed[key] - wanted[kind][key]) < 0.01 for key in listed.keys() & wanted[kind].keys())
        assert Path(found[kind]).parent == job.workspace / "scans" / "000001"
    assert sorted(job.pictures.iterdir()) == before
    assert scan(job, "--no-refit")["extracted"] == 0


def test_top_cuts_the_lists_and_not_the_counts_and_tags_keeps_the_full_scan(job):
    untag_stripes(job)
    full = scan(job, "--no-refit")
    every, cut = rows(full, "missing"), scan(job, "--no-refit", "--top", 2, "--tags", "stripes")
    assert cut["tags"] == {"stripes": full["tags"]["stripes"]}
    stripes = [row["path"] for row in every if row["tag"] == "stripes"]
    assert [row["path"] for row in rows(cut, "missing")] == stripes[:2] != stripes
    assert rows(full, "missing") == every


def test_ignored_images_are_left_out_and_a_negative_folder_is_a_label(job):
    untag_stripes(job)
    first, second, *_ = (Path(row["path"]) for row in rows(scan(job, "--no-refit", "--tags", "stripes"), "missing"))
    first.with_suffix(".txt").write_text("sketch")
    for side, path in (("negative", second), ("positive", job.add(501, ["stripes"]))):
        (job.root / "sorted/stripes" / side).mkdir(parents=True)
        shutil.copy(path, job.root / "sorted/stripes" / side)
    sources = [*job.settings["sources"], {"kind": "folders", "path": "sorted"}]
    job.change(sources=sources, tags=[{"name": "stripes", "ignore": "sketch"}])
    found = scan(job, "--no-refit")
    assert list(found["tags"]) == ["stripes"]
    assert not {str(first), str(second)} & {row["path"] for row in rows(found, "missing")}
    assert [row["path"] for row in rows(found, "suspect") if row["label"] == "0"] == [str(second)]


def test_many_heads_take_the_unfolded_pool_to_the_same_result(job, monkeypatch):
    untag_stripes(job)
    folded = probabilities(scan(job, "--no-refit"))
    monkeypatch.setattr("jtp_dist.features.loader._MOST_FOLDED", 0)
    unfolded = probabilities(scan(job, "--no-refit"))
    assert len(folded.keys() ^ unfolded.keys()) <= 1 < len(folded)
    assert all(abs(folded[key] - unfolded[key]) < 0.005 for key in folded.keys() & unfolded.keys())


def test_two_ranks_share_the_extraction_and_write_what_one_process_writes(job):
    result = process(command("scan", job.manifest, "--json", ranks=2))
    assert result.status == 0, result.stderr
    together = rows(result.json)
    assert {row["judged_by"] for row in together} == {"head", "refit"}
    alone = scan(job)
    assert (result.json["extracted"] > 0, alone["extracted"]) == (True, 0)
    assert (rows(alone), alone["tags"], alone["scored"]) == (together, result.json["tags"], result.json["scored"])


def test_the_table_gives_back_every_label_of_any_chunk(tmp_path):
    states = np.random.default_rng(0).integers(0, 4, (5, 301), np.uint8)
    table = LabelTable(tmp_path / "labels", 301, states)
    for images in (range(128), range(128, 256), range(256, 301)):
        assert np.array_equal(table.states(images), states[:, images].T)


@pytest.mark.parametrize("words", [(), ("--no-refit",)])
def test_a_corrected_label_is_never_doubted(job, words):
    untag_stripes(job)
    doubted = rows(scan(job, *words))
    with (job.root / "tags.corrections.csv").open("w") as file:
        csv.writer(file).writerows([("tag", "path", "label"), *((r["tag"], r["path"], r["label"]) for r in doubted)])
    assert doubted and not {(row["tag"], row["path"]) for row in doubted} & probabilities(scan(job, *words)).keys()


def test_scan_verify_and_evaluate_take_images_in_tars_and_tags_by_rule_at_8_bits(tmp_path):
    job = Job(tmp_path, pictures=50, tags=[{"match": "str*", "min_images": 10}], cache={"max_seqlen": 64, "bits": 8})
    (tmp_path / "shards").mkdir()
    untag_stripes(job)
    with tarfile.open(tmp_path / "shards/0.tar", "w") as tar:
        for path in sorted(job.pictures.iterdir()):
            tar.add(path, path.name)
            path.unlink()
    job.change(sources=[{"kind": "webdataset", "path": "shards"}])
    job.run()
    found = scan(job)
    assert (list(found["tags"]), found["scored"]) == (["stripes"], 70)
    assert {Path(row["path"]).parent for row in rows(found)} == {tmp_path / "shards/0.tar"}
    verified, held_out = (job.cli(name, "--json").json for name in ("verify", "evaluate"))
    assert (verified["ok"], verified["gone"], held_out["gone"]) == (True, [], [])
    assert list(held_out["releases"][0]["tags"]) == ["stripes"]
    for number in range(900, 910):
        job.add(number, ["stripes"] * (number % 2) + ["red_circle"] * (number == 901))
    job.change(tags=[{"match": "str*", "min_images": 10, "ignore": "red_circle"}])
    (release,) = job.cli("evaluate", "--json", "--on", job.pictures).json["releases"]
    assert release["tags"]["stripes"]["64"]["measured"] == {"positive": 4, "negative": 5}


def test_damage_is_mended_and_a_bad_file_is_listed(job):
    shard = next((job.workspace / "cache").glob("*/*/shard.tar"))
    shutil.copy(FIXTURES / "reference/images/bad/truncated.png", job.pictures)
    assert scan(job, "--no-refit")["scored"] == 140
    with shard.open("r+b") as file:
        file.seek(shard.stat().st_size // 2)
        file.write(b"\xff" * 8192)
    found = scan(job, "--no-refit")
    assert (found["scored"], 1 <= found["extracted"] <= 2) == (140, True)
    assert [Path(image["path"]).name for image in found["unreadable"]] == ["truncated.png"]
    assert "truncated.png" in Path(found["missing"]).with_name("unreadable.csv").read_text()


def test_a_stopped_or_locked_out_scan_writes_no_list(job, monkeypatch):
    with files.locked(job.workspace / "locks/run.lock", "the workspace"):
        assert job.cli("scan").status == 3
    monkeypatch.setattr(stop, "_reason", None)
    findings = Scanner._findings
    monkeypatch.setattr(Scanner, "_findings", lambda *args: stop.request("SIGTERM") or findings(*args))
    result = job.cli("scan")
    assert (result.status, "stopped by SIGTERM" in result.stderr) == (3, True)
    assert [path.name for path in (job.workspace / "scans").rglob("*")] == ["images.json"]  # For prune.


def test_a_scan_without_a_release_creates_nothing(tmp_path):
    job = Job(tmp_path, pictures=1)
    result = job.cli("scan")
    assert (result.status, "has no release yet" in result.stderr, job.workspace.exists()) == (2, True, False)


def test_findings_keep_the_true_leaders_in_bounded_memory():
    tags, images, findings = np.arange(100), np.arange(20_000), TopFindings(100, top=5)
    logits = np.random.default_rng(0).uniform(1, 9, (len(images), len(tags))).astype(np.float32)
    tracemalloc.start()
    for chunk in np.split(images, 200):
        findings.add(disagreements(tags, chunk[:, None], np.full((100, 100), LabelState.UNTAGGED), logits[chunk], 0.5))
    ranked, (_, peak) = findings.ranked(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < logits.size * ranked.itemsize / 2
    assert findings.counts.tolist() == [len(images)] * len(tags)
    assert ranked["logit"].tolist() == sorted(np.sort(logits, 0)[-5:].flatten().tolist(), reverse=True)
