"""Against real SLURM, on the one-node cluster of launch/slurm-local.sh."""

import os
import re
import signal
import subprocess
import uuid

import pytest

from tests.faults.driver import Fault
from tests.faults.harness import LAUNCH, errors, wait_until
from tests.support import TAGS, statuses


def slurm(*words) -> str:
    return subprocess.check_output([str(word) for word in words], text=True).strip()


class Cluster:
    """One test's jobs, which share a name."""

    def __init__(self, night, monkeypatch) -> None:
        self._night, self._monkeypatch, self.name = night, monkeypatch, uuid.uuid4().hex
        self.inject(None)

    def inject(self, fault) -> None:
        for name, value in self._night.environment_of_scripts(fault).items():
            self._monkeypatch.setenv(name, value)

    def submit(self, *words, sbatch=()) -> dict[str, dict]:
        result = self._night.job.cli("submit", "--json", *words, "--", f"--job-name={self.name}", *sbatch)
        assert result.status == 0, result.stderr
        self.plan = result.json["plan"]
        return {job["stage"]: job for job in result.json["jobs"]}

    def queue(self) -> list[str]:
        return slurm("squeue", "--noheader", "--format=%i", f"--name={self.name}").split()

    def drain(self) -> None:
        wait_until(lambda: not self.queue(), "the jobs to end", self._night.assert_current_is_intact)

    def wait_until_struck(self) -> None:
        wait_until(lambda: self._night.struck or not self.queue(), "the fault")
        assert self._night.struck, self.output("*")

    def output(self, name: str) -> str:
        return "".join(path.read_text() for path in self._night.job.workspace.glob(f"plans/*/slurm/{name}.out"))


def job_field(job: str, key: str) -> str:
    return re.search(rf"\b{key}=(\S*)", slurm("scontrol", "show", "job", job))[1]


def move_workspace(night, name):
    moved = night.job.workspace.rename(night.job.root / name)
    night.job.workspace.symlink_to(moved)
    return moved


@pytest.fixture
def cluster(slurm_conf, night, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_conf)
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "SQUEUE_", "SCANCEL_"))]:
        monkeypatch.delenv(name)
    yield (cluster := Cluster(night, monkeypatch))
    slurm("scancel", f"--name={cluster.name}")


def test_arrays_give_the_heads_of_one_process(cluster, night):
    awkward = move_workspace(night, "100%j 'sure' $HOME")
    jobs = cluster.submit("--parts", 2, "--workspace", awkward, sbatch=["--comment=mine", "--time=30"])
    assert [(stage, job["parts"]) for stage, job in jobs.items()] == [
        ("extract", [0, 1]),
        ("train", [0, 1]),
        ("gather", []),
    ]
    assert [job_field(job["id"], "Comment") for job in jobs.values()] == ["mine"] * 3
    cluster.drain()
    assert job_field(jobs["gather"]["id"], "ExitCode") == "0:0", cluster.output("*")
    assert "Release 2: 3 promoted" in cluster.output("gather")
    assert all(part["extracted"] for part in night.job.report()["parts"])
    night.assert_undisturbed(exactly=False)


def test_gather_runs_after_a_failed_part_which_alone_is_queued_again(cluster, night):
    night.job.run("--no-train")
    before = night.job.extensions()
    cluster.inject(Fault("step", 3, part=1))
    gather = cluster.submit("--parts", 2)["gather"]["id"]
    cluster.drain()
    assert job_field(gather, "ExitCode") == "1:0", cluster.output("*")
    tags = night.job.report()["tags"]
    failed = {name for name in TAGS if tags[name]["part"] == 1}
    assert statuses(night.job.report()) == {name: "failed" if name in failed else "promoted" for name in TAGS}
    assert {name for name, head in night.job.extensions().items() if head == before[name]} == failed != set()
    assert "train part 1: it was killed" in night.job.cli("status").stdout

    jobs = cluster.submit("--plan", cluster.plan)
    assert [(stage, job["parts"]) for stage, job in jobs.items()] == [("train", [1]), ("gather", [])]
    cluster.drain()
    assert statuses(night.job.report()) == {name: "promoted" if name in failed else "unchanged" for name in TAGS}
    night.assert_undisturbed(exactly=False)


@pytest.mark.parametrize(
    "interruption",
    # The first is what --signal does before a time limit, which SLURM looks at only twice a minute.
    [("scancel", "--batch", "--signal=USR1"), ("scontrol", "requeue")],
    ids=["time limit", "preempted"],
)
def test_a_requeued_task_resumes_and_gather_waits_for_it(cluster, night, interruption):
    night.job.run("--no-train")
    cluster.inject(Fault("step", 3, "hold", part=1))
    array = cluster.submit("--parts", 2)["train"]["id"]
    cluster.wait_until_struck()
    slurm(*interruption, f"{array}_1")  # The last task, whose own job ID is the array's.
    if interruption[0] == "scancel":  # After a preemption SLURM waits only 5 s, which a busy machine may miss.
        wait_until(lambda: "requeuing" in cluster.output("train-1"), "the task to requeue itself")
        assert "stopped by SIGUSR1. Finished work is saved" in cluster.output("train-1")
    cluster.drain()
    assert [job_field(f"{array}_{part}", "Restarts") for part in range(2)] == ["0", "1"]
    assert night.releases() == ["000001", "000002"]
    assert statuses(night.job.report()) == dict.fromkeys(TAGS, "promoted")
    night.assert_undisturbed(exactly=False)


@pytest.mark.parametrize("night", ["defaults"], indirect=True)
@pytest.mark.parametrize("requeued", [False, True])
def test_arrays_give_the_default_trainings_heads(cluster, night, requeued):
    cluster.inject(Fault("step", 1, "hold", part=1) if requeued else None)
    jobs = cluster.submit("--parts", 2)
    if requeued:
        cluster.wait_until_struck()
        slurm("scancel", "--batch", "--signal=USR1", f"{jobs['train']['id']}_1")
        wait_until(lambda: "requeuing" in cluster.output("train-1"), "the task to requeue itself")
    cluster.drain()
    assert job_field(jobs["gather"]["id"], "ExitCode") == "0:0", cluster.output("*")
    night.assert_undisturbed(exactly=False)


def test_jobs_are_queued_all_or_none(cluster, night):
    words = "--gather-sbatch=--partition=absent", "--", f"--job-name={cluster.name}", "--hold"
    result = night.job.cli("submit", *words)
    assert result.status == 2 and "the gather job was not queued" in errors(result.stderr)[0]
    assert "absent" in errors(result.stderr)[0]
    assert cluster.queue() == []


def test_with_wait_submit_ends_with_gathers_status(cluster, night):
    night.job.run()
    night.job.change(tags=[*TAGS, "unheard_of"])
    awkward = move_workspace(night, "back\\slash %j")
    assert night.job.cli("submit", "--workspace", awkward, "--", f"--job-name={cluster.name}", "--wait").status == 1
    assert "unheard_of: it has no positive images" in cluster.output("gather")


def test_a_signal_ends_the_waiting_and_leaves_the_jobs(cluster, night):
    words = "--", f"--job-name={cluster.name}", "--hold", "--wait"
    waiting = night.start(*words, command="submit", environment=dict(os.environ))
    wait_until(lambda: len(cluster.queue()) == 3 or not waiting.alive, "the jobs to be queued")
    waiting.send(signal.SIGINT)
    result = waiting.wait()
    assert (result.status, len(cluster.queue())) == (3, 3)
    slurm(*errors(result.stderr)[0].split("To cancel them: ")[1].split())
    assert cluster.queue() == []


def test_multinode_jobs_share_a_node_and_requeue_at_their_time_limit(cluster, night):
    def sbatch(nodes, name, *flags):
        options = f"--job-name={cluster.name}", f"--output={night.events / name}", f"--ntasks-per-node={nodes}"
        return slurm("sbatch", "--parsable", *options, LAUNCH / "multinode.sbatch", night.job.manifest, *flags)

    cluster.inject(Fault("step", 3, "hold", rank=1))
    long = sbatch(2, "long")
    cluster.wait_until_struck()
    bad = sbatch(1, "bad", "--set", "defaults.max_epoch=3")
    wait_until(lambda: bad not in cluster.queue(), "the second job to end")
    assert (job_field(bad, "ExitCode"), len(errors((night.events / "bad").read_text()))) == ("2:0", 1)
    places = {re.search(r"meet at (\S+)", (night.events / name).read_text())[1] for name in ("long", "bad")}
    assert len(places) == 2

    slurm("scancel", "--batch", "--signal=USR1", long)
    cluster.drain()
    said = (night.events / "long").read_text()
    assert (job_field(long, "Restarts"), job_field(long, "ExitCode")) == ("1", "0:0"), said
    assert "stopped by SIGTERM. Finished work is saved" in said
    assert len(night.job.report()["parts"]) == 2
    night.assert_undisturbed(exactly=False)
