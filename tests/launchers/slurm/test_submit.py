"""What `submit` writes, which needs no SLURM."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jtp_dist.launchers.slurm import ranges
from tests.faults.harness import LAUNCH, wait_until
from tests.support import Job

RECORDED = Path(__file__).parent / "recorded" / "dry-run.txt"
AWKWARD = "a b 'c' \"d\" $(touch ran) `touch ran` ; * {{ e }} %j \\ 狐\n#SBATCH --hold\ntouch ran"


def dry_run(job, *words) -> dict[str, dict]:
    result = job.cli("submit", "--dry-run", "--json", *words)
    assert result.status == 0, result.stderr
    return {queued["stage"]: queued for queued in result.json["jobs"]}


def program(path: Path, body: str) -> str:
    path.write_text(f"#!{sys.executable}\nimport json, os, signal, sys\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_the_scripts_are_as_recorded(job, monkeypatch):
    monkeypatch.chdir(job.root)
    words = "--parts", 4, "--at-once", 2, "--set", "defaults.lr=3e-4", "--gather-sbatch=-p cpu"
    result = job.cli("submit", "--dry-run", *words, "--", "--partition=gpu", "--gpus=1")
    (plan,) = (job.workspace / "plans").iterdir()
    scripts = result.stdout[result.stdout.index("# sbatch") :]
    for text, name in ((str(job.root), "/JOB"), (shlex.quote(sys.executable), "PYTHON"), (plan.name, "PLAN")):
        scripts = scripts.replace(text, name)
    if os.environ.get("JTP_DIST_TEST_RECORD"):
        RECORDED.write_text(scripts)
    assert scripts == RECORDED.read_text(), "if the change is meant, record it with JTP_DIST_TEST_RECORD=1"
    assert not (plan / "slurm").exists()


def test_the_cores_that_a_gpu_needs_are_named_unless_the_cpu_extracts(job):
    assert "An H100 needs about 21 cores" in job.cli("submit", "--dry-run").stdout
    assert "H100" not in job.cli("submit", "--dry-run", "--device", "cpu").stdout


def test_users_text_stays_text(tmp_path, monkeypatch):
    job = Job(tmp_path / AWKWARD)
    monkeypatch.chdir(job.root)
    monkeypatch.setattr(sys, "executable", program(tmp_path / "py thon", "print(json.dumps([os.getcwd(), sys.argv]))"))
    flags = [f"--workspace={AWKWARD}", f"--set=cache.tag={json.dumps(AWKWARD)}"]
    for stage, queued in dry_run(job, *flags, "--", f"--comment={AWKWARD}").items():
        folder, words = json.loads(subprocess.check_output(["bash", "-c", queued["script"]], cwd=tmp_path))
        assert (folder, words[3:5], words[-2:]) == (str(job.root), [stage, str(job.manifest)], flags)
        assert f"--comment={AWKWARD}" in queued["command"]
        assert "--hold" not in queued["script"].split("set -u")[0]  # sbatch reads options up to the first command.
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck_finds_nothing(job, tmp_path):
    scripts = [*LAUNCH.glob("*.sh"), *LAUNCH.glob("*.sbatch")]
    for stage, queued in dry_run(job, "--parts", 2).items():
        scripts.append(tmp_path / f"{stage}.sbatch")
        scripts[-1].write_text(queued["script"])
    checked = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("name", "status", "restarts", "requeued"),
    [
        ("SIGUSR1", 3, 1, True),
        ("SIGUSR1", 3, 2, False),
        ("SIGUSR1", 0, 0, False),
        ("SIGUSR1", 1, 0, False),
        ("SIGTERM", 3, 0, False),
    ],
)
def test_a_task_requeues_itself_only_if_the_time_limit_stopped_it(job, monkeypatch, name, status, restarts, requeued):
    listen = f"signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{name}]); open('ready', 'w')"
    stage = program(job.root / "stage", f"{listen}; signal.sigwait([signal.{name}]); sys.exit({status})")
    program(job.root / "scontrol", "print(*sys.argv[1:])")
    monkeypatch.chdir(job.root)
    monkeypatch.setattr(sys, "executable", stage)
    script = dry_run(job, "--max-restarts", 2)["train"]["script"]
    environment = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0", "SLURM_RESTART_COUNT": str(restarts)}
    environment["PATH"] = f"{job.root}:{os.environ['PATH']}"
    with subprocess.Popen(["bash", "-c", script], env=environment, stdout=subprocess.PIPE, text=True) as task:
        wait_until((job.root / "ready").exists, "the stage to start")
        task.send_signal(signal.Signals[name])
        assert (task.stdout.read(), task.wait()) == ("requeue 7_0\n" if requeued else "", status)


def test_only_parts_with_work_are_queued(job):
    assert {stage: queued["parts"] for stage, queued in dry_run(job, "--parts", 4).items()} == {
        "extract": [0, 1, 2, 3],
        "train": [0, 1, 2],
        "gather": [],
    }
    assert list(dry_run(job, "--no-train")) == ["extract"]
    plan = job.plan("--parts", 4)["plan"]
    job.cli("extract", "--plan", plan, "--part", 2)
    assert "#SBATCH --array=0-1,3\n" in dry_run(job, "--plan", plan)["extract"]["script"]
    job.run()
    assert list(dry_run(job, "--parts", 4)) == ["gather"]
    assert dry_run(job, "--no-train") == {}


def test_ranges():
    assert [ranges(parts) for parts in ([], [3], [0, 1, 2, 5, 7, 8])] == ["", "3", "0-2,5,7-8"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (("--dry-run", "--", "--array=0-3"), "--parts"),
        (("--dry-run", "--gather-sbatch=--wrap=true"), "--wrap"),
        (("--dry-run", "--gather-sbatch='"), "--gather-sbatch"),
        (("--dry-run", "--plan", "abc", "--parts", 2), "frozen"),
        (("--dry-run", "--parts", 0), "--parts"),
        ((), "sbatch is not on the PATH"),
    ],
)
def test_a_bad_request_gets_one_message_before_anything_is_planned(job, monkeypatch, words, named):
    monkeypatch.setenv("PATH", str(job.root))
    result = job.cli("submit", *words)
    assert (result.status, len(result.stderr.splitlines())) == (2, 1)
    assert named in result.stderr
    assert not job.workspace.exists()


@pytest.fixture
def sbatch(job, monkeypatch):
    """Put a fake sbatch with the given body on the PATH."""
    monkeypatch.setenv("PATH", str(job.root))
    return lambda body: program(job.root / "sbatch", body)


@pytest.mark.slow
def test_quiet_does_not_hide_the_jobs_ids(job, sbatch):
    sbatch("any(word.startswith(('--qu', '-Q', '-HQ')) for word in sys.argv) or print(7)")
    result = job.cli("submit", "--json", "--gather-sbatch=-HQ", "--", "--quiet", "-Q", "--qui", "--qos=low")
    assert result.status == 0, result.stderr
    assert [(queued["id"], queued["command"][3]) for queued in result.json["jobs"]] == [
        *[("7", "--qos=low")] * 2,
        ("7", "-H"),
    ]


@pytest.mark.slow
def test_a_job_without_an_id_is_not_called_unqueued(job, sbatch):
    sbatch("pass")
    result = job.cli("submit")
    assert (result.status, "may be queued" in result.stderr, "not queued" in result.stderr) == (2, True, False)


@pytest.mark.slow
def test_status_shows_a_plan_as_waiting_only_once_it_is_queued(job, sbatch):
    sbatch("sys.exit('no such partition')")
    assert job.cli("submit").status == 2
    assert job.cli("status", "--json").json["plans"] == []
    sbatch("print(7)")
    assert job.cli("submit").status == 0
    job.plan()  # A preview of the same work does not take it off the queue.
    status = job.cli("status", "--json").json
    assert ([plan["train"] for plan in status["plans"]], status["preview"]) == ([["waiting"]], None)


@pytest.mark.parametrize(
    ("words", "waited_for"),
    [((), [None, None, None, "1:2:3", "1:2:3", "4:5"]), (("--at-once", 2), [None, "1", "2", "3", "4", "5"])],
)
def test_more_parts_than_the_sites_largest_array_take_several(job, sbatch, monkeypatch, words, waited_for):
    sbatch("log = open('queued', 'a+'); log.write('x'); print(log.tell())")
    program(job.root / "scontrol", "print('MaxArraySize  = 4\\nSchedulerParameters = bf_continue,max_array_tasks=2')")
    monkeypatch.chdir(job.root)
    monkeypatch.setattr(sys, "executable", program(job.root / "stage", "print(sys.argv[-1])"))
    jobs = job.cli("submit", "--json", "--parts", 5, *words).json["jobs"]
    assert [queued["parts"] for queued in jobs] == [[0, 1], [2, 3], [4], [0, 1], [2], []]
    dependencies = [next((w.split(":", 1)[1] for w in queued["command"] if "afterany" in w), None) for queued in jobs]
    assert dependencies == waited_for
    assert len({word for queued in jobs for word in queued["command"] if word.startswith("--output")}) == 6
    assert "#SBATCH --array=0-1" in jobs[1]["script"]
    task = subprocess.check_output(["/bin/bash", "-c", jobs[1]["script"]], env={"SLURM_ARRAY_TASK_ID": "1"}, text=True)
    assert task == "--part=3\n"


def test_no_variable_undoes_the_scripts_lines_and_the_sites_own_are_kept(job, monkeypatch):
    program(job.root / "sbatch", f"json.dump(dict(os.environ), open({str(job.root / 'seen')!r}, 'w')); print(7)")
    monkeypatch.setenv("PATH", f"{job.root}:{os.environ['PATH']}")
    harmful = ["SBATCH_ARRAY_INX", "SBATCH_SIGNAL", "SBATCH_NO_REQUEUE", "SBATCH_WAIT", "SLURM_MEM_PER_NODE"]
    for name in (*harmful, "SBATCH_ACCOUNT", "SBATCH_WAIT_ALL_NODES"):
        monkeypatch.setenv(name, "100000")
    result = job.cli("submit")
    seen = json.loads((job.root / "seen").read_text())
    assert (result.status, "SBATCH_SIGNAL" in result.stderr) == (0, True)
    assert seen.keys().isdisjoint(harmful) and {"SBATCH_ACCOUNT", "SBATCH_WAIT_ALL_NODES"} <= seen.keys()
