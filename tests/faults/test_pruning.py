"""prune beside running jobs, and prune cut short."""

import itertools
import shutil
import signal

import pytest

from jtp_dist.maintenance import live_set
from tests.faults.driver import Fault
from tests.support import TAGS, Job, statuses

HOLD = Fault("step", 3, "hold")


def test_prune_takes_nothing_that_a_running_part_or_its_gate_needs(night):
    words = "--plan", night.job.plan()["plan"]
    part = night.start(*words, "--part", 0, command="train", fault=HOLD)
    night.wait_until_struck()
    pruned = night.job.cli("prune", "--keep", 1, "--yes")
    assert pruned.status == 0 and "the cache is left alone" in pruned.stderr
    night.let_go()
    assert part.wait().status == 0
    assert night.job.cli("prune", "--keep", 1, "--yes").status == 0
    night.job.pictures.rename(night.job.root / "away")  # Whatever prune took cannot be made again.
    report = night.job.cli("gather", *words, "--json").json
    assert not any("without the gate" in warning for tag in report["tags"].values() for warning in tag["warnings"])
    night.assert_undisturbed()


def test_prune_leaves_a_shared_cache_alone_while_another_workspace_runs(night, tmp_path):
    other = Job(tmp_path / "other", cache={"max_seqlen": 80, "path": str(night.job.workspace / "cache")})
    other.run()
    other.change(cache=other.settings["cache"] | {"max_seqlen": 96}, defaults=other.settings["defaults"] | {"gate": 0})
    other.run()
    running = night.start(fault=HOLD)
    night.wait_until_struck()
    shards = set(night.job.workspace.glob("cache/*/*/shard.tar"))
    assert f"{night.job.workspace} is using it now" in other.cli("prune", "--keep", 1, "--yes").stderr
    assert set(night.job.workspace.glob("cache/*/*/shard.tar")) == shards
    night.let_go()
    assert running.wait().status == 0
    other.cli("prune", "--keep", 1, "--yes")
    assert set(night.job.workspace.glob("cache/*/*/shard.tar")) < shards
    assert night.recover()["images"]["extracted"] == 0


def test_an_overtaken_plan_is_kept_until_it_counts_as_abandoned(night, monkeypatch):
    plan = night.job.workspace / "plans" / night.job.plan("--set", "defaults.lr=0.004")["plan"]
    night.job.run()
    night.job.cli("prune", "--yes")
    assert plan.exists()
    monkeypatch.setattr(live_set, "ABANDONED_SECONDS", 0)
    night.job.cli("prune", "--yes")
    assert not plan.exists()


@pytest.mark.parametrize("point", ["before-rename", "after-rename"])
def test_a_prune_that_is_killed_while_it_rewrites_a_shard_loses_no_image(first_night, tmp_path, point):
    job, unpruned = first_night.job, tmp_path / "unpruned"
    job.run()
    fewer = {"gate": False, "max_positives": 8, "validation_samples": 4, "library_negatives": 0}
    job.change(tags=[TAGS[0]], defaults=job.settings["defaults"] | fewer)
    job.run()
    shutil.copytree(job.workspace, unpruned, symlinks=True)
    for count in itertools.count(1):
        result = first_night.run("--keep", 1, "--yes", command="prune", fault=Fault(point, count))
        report = job.run()
        assert (report["images"]["extracted"], statuses(report)) == (0, {TAGS[0]: "unchanged"})
        if not first_night.struck:
            break
        assert result.status == -signal.SIGKILL
        (first_night.events / "struck").unlink()
        shutil.rmtree(job.workspace)
        shutil.copytree(unpruned, job.workspace, symlinks=True)
    assert result.status == 0 and count > 1
