import os
import shutil
import signal

import pytest

from jtp_dist.features.shards import INDEX, SlotTable
from jtp_dist.workspace.checkpoints import LAST, RESULT
from tests.faults.driver import Fault
from tests.faults.harness import flip_byte
from tests.support import TAGS, statuses


def flip_a_sample(shard):
    for offset, size, *_ in map(SlotTable.read(shard).slot, range(5)):
        flip_byte(shard / "shard.tar", offset + size // 2)


def truncate(shard):
    os.truncate(shard / "shard.tar", (shard / "shard.tar").stat().st_size // 2)


def truncate_and_lose_the_index(shard):
    truncate(shard)
    (shard / INDEX).unlink()


def flip_a_note_and_lose_the_index(shard):
    """The note's count of patches stays a number, and is another one."""
    content = (shard / "shard.tar").read_bytes()
    (shard / "shard.tar").write_bytes(
        content.replace(b'"patches":6', b'"patches":4').replace(b'"patches":5', b'"patches":1')
    )
    (shard / INDEX).unlink()


DAMAGE = {
    "flipped byte": (flip_a_sample, True),
    "truncated": (truncate, True),
    "truncated, without index": (truncate_and_lose_the_index, True),
    "flipped note, without index": (flip_a_note_and_lose_the_index, True),
    "lost tar": (lambda shard: (shard / "shard.tar").unlink(), True),
    "lost index": (lambda shard: (shard / INDEX).unlink(), False),
    "flipped index": (lambda shard: flip_byte(shard / INDEX, 100), False),
}


@pytest.mark.parametrize(
    ("first_night", "kind"),
    [*(("first", kind) for kind in DAMAGE), ("defaults", "flipped byte")],
    indirect=["first_night"],
)
def test_a_damaged_shard_is_named_and_made_again(first_night, kind):
    job, (damage, costs_images) = first_night.job, DAMAGE[kind]
    job.run("--no-train")
    (shard,) = (path.parent for path in job.workspace.glob("cache/*/*/shard.tar"))
    damage(shard)
    report = first_night.recover(exactly=not costs_images)
    assert any(str(shard) in warning for warning in report["warnings"])
    assert (report["images"]["extracted"] > 0) == costs_images
    again = job.run("--set", "defaults.lr=0.002")
    assert (again["images"]["extracted"], again["warnings"]) == (0, [])


def test_ranks_that_meet_the_same_damage_both_repair_it(first_night):
    first_night.job.run("--no-train")
    (shard,) = (path.parent for path in first_night.job.workspace.glob("cache/*/*/shard.tar"))
    flip_a_sample(shard)
    assert [result.status for result in first_night.run_ranks(3)] == [0, 0, 0]
    assert 0 < first_night.job.report()["images"]["extracted"] <= 5
    first_night.assert_undisturbed(exactly=False)


def test_a_cache_that_is_deleted_during_a_run_is_made_again(night):
    process = night.start("--set", "train.pack=1", fault=Fault("step", 3, "hold"))
    night.wait_until_struck()
    shutil.rmtree(night.job.workspace / "cache")
    night.let_go()
    assert process.wait().status == 0, process.said()
    night.assert_undisturbed(exactly=False)


@pytest.mark.parametrize("damage", [lambda path: flip_byte(path, -100), lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("first_night", ["first", "defaults"], indirect=True)
def test_a_damaged_checkpoint_is_named_and_trained_again(first_night, damage):
    process = first_night.start(fault=Fault("step", 1, "hold"))
    first_night.wait_until_struck()
    process.send(signal.SIGTERM)
    process.wait()
    (checkpoint,) = first_night.job.workspace.glob(f"runs/{TAGS[0]}/*/{LAST}")
    damage(checkpoint)
    assert any(str(checkpoint) in warning for warning in first_night.recover(exactly=False)["warnings"])


def test_a_result_that_is_damaged_before_gather_fails_only_its_tag(first_night):
    job, plan = first_night.job, first_night.job.plan()["plan"]
    assert job.cli("train", "--plan", plan, "--part", 0).status == 0
    (result,) = job.workspace.glob(f"runs/{TAGS[0]}/*/{RESULT}")
    flip_byte(result, -100)
    gathered = job.cli("gather", "--plan", plan, "--json")
    assert gathered.status == 1 and str(result) in gathered.stderr
    assert statuses(gathered.json) == dict.fromkeys(TAGS, "promoted") | {TAGS[0]: "failed"}
    first_night.recover(exactly=False)


def test_no_damaged_file_in_a_workspace_needs_a_person(first_night, tmp_path):
    job, pristine = first_night.job, tmp_path / "pristine"
    job.run()
    shutil.copytree(job.workspace, pristine, symlinks=True)
    stored = [path for path in sorted(pristine.rglob("*")) if path.is_file() and path.stat().st_size]
    assert len(stored) > 20
    for path in stored:
        if any(name in str(path.relative_to(pristine)) for name in (*TAGS[1:], "thumbnails")):
            continue  # One tag's files stand for all, and a thumbnail is no part of a head.
        shutil.rmtree(job.workspace)
        shutil.copytree(pristine, job.workspace, symlinks=True)
        flip_byte(job.workspace / path.relative_to(pristine), path.stat().st_size // 2)
        first_night.recover()


def test_a_lost_current_link_comes_back(night):
    night.job.current.unlink()
    night.recover()
