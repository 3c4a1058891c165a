import os
import shutil
import subprocess

import pytest

from tests.faults.driver import Fault
from tests.faults.harness import errors


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], capture_output=True)
    if mounted.returncode:
        pytest.skip("a real full disk needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def leave_free(disk, size):
    ballast = disk / "ballast"
    ballast.unlink(missing_ok=True)
    with ballast.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - size)


def move_workspace(night, disk):
    shutil.move(night.job.workspace, disk / "workspace")
    night.job.workspace.symlink_to(disk / "workspace")


def assert_stopped_by_a_full_disk(result, folder):
    (message,) = errors(result.stderr)
    assert result.status == 3 and f"the disk is full at {folder}" in message
    assert "Traceback" not in result.stderr


def folders_that_filled(night, disk, *words):
    """Run again and again, from a full disk to one with just enough room. Returns where the runs were stopped."""
    free, folders = 0, set()
    while True:
        leave_free(disk, free)
        used = shutil.disk_usage(disk).used
        if (result := night.run(*words)).status == 0:
            return folders
        assert_stopped_by_a_full_disk(result, night.job.workspace)
        assert not list(disk.rglob(".draft-*"))
        folders.add(errors(result.stderr)[0].split(f"{night.job.workspace}/")[-1].split("/")[0].split()[0])
        # Whenever a run gets further, the next write finds the disk nearly full again.
        free = 2**14 if shutil.disk_usage(disk).used > used + 2**15 else 2 * free + 2**14


def test_a_disk_that_fills_at_any_stage_loses_nothing(night, small_disk):
    move_workspace(night, small_disk)
    # Extraction goes first, or the room that is left beside its large shard might hold all the checkpoints.
    assert "cache" in folders_that_filled(night, small_disk, "--no-train")
    assert folders_that_filled(night, small_disk) >= {"runs", "releases"}
    assert night.job.report()["images"]["rejected"] == []
    night.assert_undisturbed(exactly=False)


def test_plan_warns_when_the_cache_will_not_fit(night, small_disk):
    move_workspace(night, small_disk)
    roomy = night.job.plan()
    leave_free(small_disk, roomy["disk_bytes"] // 2)
    warned = [any("will not fit" in text for text in plan["warnings"]) for plan in (roomy, night.job.plan())]
    assert warned == [False, True]


def test_plan_warns_by_what_the_system_calls_free(night, monkeypatch):
    """Where no tmpfs can be mounted, this stands in for the test above."""
    usage = shutil.disk_usage(night.job.root)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert any("will not fit" in text for text in night.job.plan()["warnings"])


def test_a_limit_on_file_size_is_a_full_disk_and_no_bad_image(night):
    result = night.run(fault=Fault(largest_file=2**17))
    assert_stopped_by_a_full_disk(result, night.job.workspace / "cache")
    assert night.recover()["images"]["rejected"] == []


def test_a_full_disk_on_one_rank_gets_one_message(night):
    results = night.run_ranks(2, fault=Fault(largest_file=2**16, rank=1))
    assert_stopped_by_a_full_disk(results[0], night.job.workspace)
    assert "rank 1" in results[0].stderr
    assert (results[1].status, results[1].stderr) == (3, "")
    night.recover(exactly=False)


def test_every_read_that_fails_once_is_tried_again(night):
    fault = Fault(
        flaky_reads_under=str(night.job.root), constants={"jtp_dist.storage.files.RETRY_SECONDS": [0.001, 0.002]}
    )
    result = night.run(fault=fault)
    assert result.status == 0, errors(result.stderr)
    for name in ("0100.png", "0100.txt", "shard.tar", "index.safetensors", "state.json"):
        assert f"{name} failed (Input/output error); trying again" in result.stderr
    night.assert_undisturbed()


def test_a_read_that_keeps_failing_stops_the_run_and_rejects_nothing(night):
    plan = night.job.plan()["plan"]
    fault = Fault(
        flaky_reads_under=str(night.job.pictures / "01"), constants={"jtp_dist.storage.files.RETRY_SECONDS": []}
    )
    result = night.run("--plan", plan, "--part", 0, command="extract", fault=fault)
    (message,) = errors(result.stderr)
    assert result.status == 3 and f"{night.job.pictures}/01" in message
    assert night.recover()["images"]["rejected"] == []
