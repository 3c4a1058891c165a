"""Disks that lack a call, readers that exit early, and srun."""

import fcntl
import os
import subprocess

import pytest

from tests.support import ENVIRONMENT, TAGS, cli, command


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("name", ["run", "plan", "submit", "single"])
@pytest.mark.parametrize(
    ("module", "call", "number", "named"),
    [
        *((os, "symlink", number, "no symbolic links") for number in (1, 95, 524)),
        *((fcntl, "flock", number, "no file locks") for number in (38, 95, 524)),
    ],
)
def test_a_disk_that_cannot_hold_a_workspace_fails_before_any_work(job, monkeypatch, name, module, call, number, named):
    monkeypatch.setattr(module, call, failing(number))
    if name == "single":
        result = cli(name, "fox", "-D", job.pictures, "-M", "builtin:demo", "--workspace", job.workspace)
    else:
        result = job.cli(name, *["--dry-run"] * (name == "submit"))
    assert (result.status, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert f"{job.workspace} has {named}" in result.stderr
    assert [path.name for path in job.workspace.rglob("*")] == ["cache"]


@pytest.mark.parametrize("number", [95, 524])
def test_a_disk_without_hard_links_gets_copies_and_a_warning(job, monkeypatch, number):
    monkeypatch.setattr(os, "link", failing(number))
    job.run()
    result = job.cli("run")
    assert (result.status, result.stderr.count("has no hard links")) == (0, 1)
    assert job.extensions().keys() == set(TAGS)


@pytest.mark.slow
@pytest.mark.parametrize(("more_tags", "status", "unbuffered"), [([], 0, ""), (["absent"], 1, "1")])
def test_a_run_whose_reader_has_exited_publishes_and_exits_with_its_own_status(job, more_tags, status, unbuffered):
    job.run()
    job.change(tags=[*TAGS, *more_tags])
    read_end, write_end = os.pipe()
    os.close(read_end)
    environment = os.environ | ENVIRONMENT | {"PYTHONUNBUFFERED": unbuffered}
    with open(write_end, "wb") as pipe:
        done = subprocess.run(command(job.manifest), stdout=pipe, stderr=pipe, env=environment)
    assert (done.returncode, job.report()["release"]) == (status, 2)


@pytest.mark.parametrize("name", ["run", "scan"])
def test_several_srun_tasks_are_sent_to_torchrun(job, monkeypatch, name):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    result = job.cli(name)
    assert (result.status, "torchrun --standalone --nproc-per-node 2" in result.stderr) == (2, True)
    assert not job.workspace.exists()


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"SLURM_NTASKS": "2"}, "run"),  # A batch script.
        ({"SLURM_STEP_NUM_TASKS": "1"}, "run"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PTY_PORT": "1"}, "run"),
        ({"SLURM_STEP_NUM_TASKS": "2", "RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}, "run"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_ARRAY_TASK_ID": "0"}, "extract"),
    ],
)
def test_other_ways_to_start_under_slurm_still_work(job, monkeypatch, variables, name):
    words = ["--no-train"] if name == "run" else ["--plan", job.plan()["plan"]]
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert job.cli(name, *words).status == 0
