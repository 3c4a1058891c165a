"""What formats 1, 3 and 4 stored still opens.

Each fixture is a job with one release, and an unfinished plan. In the first, that plan's tag has saved one epoch. In
the others, its two parts have not begun to train. They were made in other folders, so these tests also show that a
workspace and its images can move. Never make them again.
"""

import json
import re
import tarfile

import pytest
from safetensors.torch import load_file

from jtp_dist.model.trunk import Trunk
from jtp_dist.storage import documents, tensorfile
from jtp_dist.training.steps.run import TagRun
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.support import FIXTURES, Job, cli, statuses


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(FIXTURES / "workspace-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "tags.yaml", tmp_path / "tags.workspace"


def never(*_, **__):
    pytest.fail("stored work was done again")


def snapshot(folder):
    """Every tensor and every key of the metadata. Later releases add keys."""
    found = {}
    for path in folder.iterdir():
        arrays, metadata = tensorfile.views(path.read_bytes())
        entries = metadata | {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}
        found |= {(path.name, name): value for name, value in entries.items()}
    return found


def test_its_release_opens_whole(stored):
    manifest, workspace = stored
    assert cli("status", manifest).status == 0
    predicted = cli("predict", manifest, manifest.parent / "pictures" / "0000.png")
    assert [line.split(",")[1] for line in predicted.stdout.splitlines()[1:]] == ["red_circle", "blue_square"]
    for path in workspace.glob("runs/*/*/*.safetensors"):
        assert Checkpoint.read(path).head.tolist() == load_file(path)["head"].tolist()


def unfinished_plan(workspace):
    (plan,) = (path.name for path in (workspace / "plans").iterdir() if not (path / "gathered.json").exists())
    return plan


def test_its_unfinished_plan_resumes_and_extracts_nothing(stored, monkeypatch):
    manifest, workspace = stored
    before, plan = snapshot(workspace / "current" / "extensions"), unfinished_plan(workspace)
    monkeypatch.setattr(Trunk, "load", never)
    monkeypatch.setattr(TagRun, "begin", never)
    for stage in ("extract", "train"):
        assert cli(stage, manifest, "--plan", plan, "--part", 0).status == 0
    result = cli("gather", manifest, "--plan", plan, "--json")
    # Two of the fixture's barely trained heads are weak, and the old version served one of those.
    assert statuses(result.json) == {"red_circle": "unchanged", "blue_square": "weak", "stripes": "weak"}
    assert result.json["removed"] == ["blue_square"] and result.json["tags"]["stripes"]["head_release"] == 2
    served = {key: value for key, value in before.items() if key[0] == "red_circle.safetensors"}
    assert served and served.items() <= snapshot(workspace / "current" / "extensions").items()
    assert cli("verify", manifest).status == 0


def test_a_workspace_of_format_3_keeps_its_8_bit_cache_its_tars_its_rule_and_its_written_tags(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "workspace-3.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    manifest, plan = tmp_path / "tags.yaml", unfinished_plan(tmp_path / "tags.workspace")
    with monkeypatch.context() as patched:
        patched.setattr(Trunk, "load", never)
        for part in (0, 1):
            assert cli("train", manifest, "--plan", plan, "--part", part).status == 0
        result = cli("gather", manifest, "--plan", plan, "--json")
    assert statuses(result.json) == {"red_circle": "unchanged", "blue_square": "unchanged", "stripes": "promoted"}
    today = cli("plan", manifest, "--json").json
    assert (today["images"]["cached"], today["images"]["to_extract"]) == (42, 0)
    assert (today["written"], today["corrections"], today["joined"]) == (4, 1, [])
    assert cli("verify", manifest).status == 0


def test_a_write_moves_format_3s_written_tags_into_the_library_and_unwrite_takes_them_out(tmp_path):
    with tarfile.open(FIXTURES / "workspace-3.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    manifest, images = tmp_path / "tags.yaml", tmp_path / "pictures"
    owned = {path.name: path.read_bytes() for path in images.glob("00[0-3]*.txt")} | {"0043.txt": b"snow"}
    (images / "0043.txt").write_text("red_circle, snow")
    assert cli("plan", manifest, "--json").json["written"] == 3
    assert not (images / ".jtp-dist").exists()
    done = cli("predict", manifest, images / "0043.png", "--write", "captions", "--threshold", 1e-30, "--json").json
    assert (done["tags_added"], done["removed_before"]) == (0, 1)
    fresh = "--workspace", tmp_path / "fresh"
    assert cli("plan", manifest, *fresh, "--json").json["written"] == 3
    assert cli("unwrite", manifest, images, *fresh, "--json").json["withdrawn"] == {
        "blue_square": {"1": 1},
        "red_circle": {"1": 2},
    }
    assert {path.name: path.read_bytes() for path in images.glob("*.txt")} == owned
    (images / "0043.txt").write_text("red_circle, snow")  # Now it is the owner's label, whatever format 3 says.
    assert cli("plan", manifest, "--json").json["written"] == 0


def test_a_workspace_of_format_4_keeps_its_audit_its_weak_head_and_its_written_tags(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "workspace-4.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    manifest, workspace = tmp_path / "tags.yaml", tmp_path / "tags.workspace"
    plan, before = unfinished_plan(workspace), snapshot(workspace / "current" / "extensions")
    stripes = json.loads((workspace / "current" / "report.json").read_text())["tags"]["stripes"]
    for summaries in workspace.glob("releases/*/summaries.json"):  # So the figures come from the checkpoints again.
        summaries.unlink()
    with monkeypatch.context() as patched:
        patched.setattr(Trunk, "load", never)
        for part in (0, 1):
            assert cli("train", manifest, "--plan", plan, "--part", part).status == 0
        report = cli("gather", manifest, "--plan", plan, "--json").json
    kept = {"red_circle": "unchanged", "stripes": "unchanged", "random": "weak"}
    assert statuses(report) == kept | {"blue_square": "promoted"}
    assert before.items() <= snapshot(workspace / "current" / "extensions").items()
    assert (report["tags"]["stripes"]["audited"], report["tags"]["stripes"]["precision"]) == (3, stripes["precision"])
    today = cli("plan", manifest, "--json").json
    assert (today["images"]["to_extract"], today["written"], today["corrections"]) == (0, 2, 3)
    assert cli("verify", manifest).status == 0
    assert cli("unwrite", manifest, tmp_path / "pictures").status == 0
    assert (tmp_path / "pictures" / "0100.txt").read_text() == "drawing, snow"


def test_a_newer_trainer_extracts_nothing_and_the_old_heads_can_be_had_back(stored, monkeypatch):
    manifest, workspace = stored
    before = snapshot(workspace / "current" / "extensions")
    with monkeypatch.context() as patched:
        patched.setattr(Trunk, "load", never)
        report = cli(manifest, "--json").json
    assert set(statuses(report).values()) == {"promoted"}
    assert report["tags"]["red_circle"]["why"].startswith("the trainer is a new version")
    assert cli("rollback", manifest, "--to", 1).status == 0
    assert before.items() < snapshot(workspace / "current" / "extensions").items()
    assert cli("verify", manifest).status == 0


@pytest.mark.parametrize(
    "pattern",
    [
        "workspace.json",
        "hashes/base-*.json",
        "cache/*/*/index.safetensors",
        "runs/stripes/*/last.safetensors",
        "releases/*/state.json",
        "releases/*/checkpoints/red_circle.safetensors",
    ],
)
def test_a_file_of_a_newer_format_is_refused_and_left_alone(stored, pattern):
    manifest, workspace = stored
    resume = "train", manifest, "--plan", unfinished_plan(workspace), "--part", 0
    assert cli("plan", manifest).status == 0
    newer = {}
    for path in workspace.glob(pattern):
        content = path.read_bytes()
        newer[path] = re.sub(rb'("format":"?)[12]', rb"\g<1>9", content)
        assert newer[path] != content
        path.write_bytes(newer[path])
    result = cli(*resume) if pattern.startswith("runs") else cli(manifest)
    assert result.status == (1 if pattern.startswith("runs") else 2)  # A tag's own file fails only that tag.
    assert "has format 9" in result.stdout + result.stderr
    assert {path: path.read_bytes() for path in newer} == newer


def test_every_stored_file_carries_a_format_number(tmp_path):
    job = Job(tmp_path)
    job.run()
    documents = list(job.workspace.rglob("*.json"))
    assert len(documents) > 10 and all(json.loads(path.read_bytes())["format"] in (1, 2, 3, 4) for path in documents)


def resealed(content, change):
    """A stored document after `change`, with the checksum that its writer would have given it."""
    document = json.loads(content)
    del document["checksum"]
    change(document)
    body = json.dumps(document, separators=(",", ":")).encode()[:-1]
    return body + documents._checksum_field(body)


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan.update(later_field=1),
        lambda plan: plan["tags"]["stripes"]["tag"].update(later_setting=1),
        lambda plan: plan["tags"]["stripes"]["recipes"][0].update(optimizer="a later one"),
    ],
)
def test_a_plan_with_a_field_of_a_later_release_asks_for_an_upgrade(stored, change):
    manifest, workspace = stored
    (path,) = (path for path in workspace.glob("plans/*/plan.json") if not path.with_name("gathered.json").exists())
    path.write_bytes(resealed(path.read_bytes(), change))
    result = cli("train", manifest, "--plan", path.parent.name, "--part", 0)
    assert result.status == 2
    assert "upgrade jtp_dist" in result.stderr and "damaged" not in result.stderr


def test_a_checkpoint_with_a_setting_of_a_later_release_asks_for_an_upgrade(stored):
    manifest, workspace = stored
    path = workspace / "current" / "checkpoints" / "red_circle.safetensors"
    arrays, metadata = tensorfile.loads(path.read_bytes())
    record = resealed(metadata["jtp_dist.checkpoint"], lambda record: record["courses"][0]["recipe"].update(later=1))
    path.write_bytes(content := tensorfile.dumps(arrays, metadata | {"jtp_dist.checkpoint": record.decode()}))
    result = cli(manifest)
    assert (result.status, "upgrade jtp_dist" in result.stderr, path.read_bytes()) == (2, True, content)
