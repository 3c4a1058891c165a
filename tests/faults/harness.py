"""Processes to disturb, and the checks after every fault: `current` stays intact, and a rerun gives the same heads."""

import contextlib
import csv
import json
import multiprocessing
import os
import shutil
import socket
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil
import pytest
import safetensors
import torch.distributed as dist

from jtp_dist.workspace.checkpoints import LAST, RESULT, Checkpoint
from tests.faults import driver
from tests.faults.driver import Fault
from tests.support import DEFAULT_TRAINING, DEFAULTS, ENVIRONMENT, TAGS, Job, Result

PATIENCE = int(os.environ.get("JTP_DIST_TEST_PATIENCE", 240))  # Seconds. Only a hang waits so long.
LAUNCH = Path(__file__).parents[2] / "launch"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

# Importing torch takes longer than a whole run. pytest's own process cannot be forked: it has libvips' threads.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.faults.preloaded"])


def wait_until(condition, what, meanwhile=lambda: None):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        meanwhile()
        time.sleep(0.05)
    return found


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def errors(stderr: str) -> list[str]:
    return [line for line in stderr.splitlines() if line.startswith("error: ")]


def flip_byte(path: Path, offset: int) -> None:
    """Flip one bit in a copy of the file, since releases and runs may share the original through a hard link."""
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.unlink()
    path.write_bytes(content)


@dataclass(frozen=True)
class Heads:
    files: dict[str, bytes]
    logits: dict[tuple[str, str], float]  # By tag and image.

    @classmethod
    def of(cls, job: Job) -> "Heads":
        with (job.current / "scores.csv").open(encoding="utf-8-sig") as file:
            logits = {(row["tag"], Path(row["path"]).name): float(row["logit"]) for row in csv.DictReader(file)}
        return cls(job.extensions(), logits)


class Process:
    def __init__(self, night: "Night", words, environment, kind="program") -> None:
        self._night, self._output = night, night.events / str(len(night.processes))
        for name in ("stdout", "stderr"):
            Path(f"{self._output}.{name}").touch()
        arguments = [str(word) for word in words], ENVIRONMENT | LOOPBACK | environment, str(self._output), kind
        self._process = _FORKS.Process(target=driver.forked, args=arguments)
        self._process.start()
        night.processes.append(self)

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    def said(self, stream: str = "stderr") -> str:
        return Path(f"{self._output}.{stream}").read_text()

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self._process.pid).children(recursive=True)

    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self._process.pid).cpu_times()[:2])

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, number)

    def ends_within(self, seconds: float) -> bool:
        self._process.join(seconds)
        return not self.alive

    def wait(self) -> Result:
        wait_until(lambda: not self.alive, "the process to end", self._night.assert_current_is_intact)
        self._night.assert_current_is_intact()
        return Result(self._process.exitcode, self.said("stdout"), self.said())

    def end(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in self.children() if self.alive else []:
                child.kill()
        self._process.kill()
        self._process.join()


class Night:
    """A job that is about to run, and the heads that it gives when nothing disturbs it."""

    def __init__(self, job: Job, undisturbed: Heads, events: Path) -> None:
        self.job, self.undisturbed, self.events = job, undisturbed, events
        self.processes: list[Process] = []
        self._published = job.current.exists()
        self._checked: set[Path] = set()
        self.stores: list[dist.Store] = []
        events.mkdir()

    def start(self, *words, command="run", fault=None, environment=None) -> Process:
        environment = (fault.environment(self.events) if fault else {}) | (environment or {})
        return Process(self, [command, self.job.manifest, *words], environment)

    def run(self, *words, **options) -> Result:
        return self.start(*words, **options).wait()

    def start_ranks(
        self, size: int, fault=None, only=None, own_words=None, own_environment=None, store=None
    ) -> list[Process]:
        """Start ranks as torchrun would, each as its own node. Give an earlier attempt's `store` to restart them."""
        if store is None:
            self.stores.append(store := dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
        shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
        shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        return [
            self.start(
                *(own_words or {}).get(rank, ()),
                fault=fault,
                environment=shared | {"RANK": str(rank)} | (own_environment or {}).get(rank, {}),
            )
            for rank in only or range(size)
        ]

    def run_ranks(self, size: int, **options) -> list[Result]:
        return [rank.wait() for rank in self.start_ranks(size, **options)]

    def torchrun(self, *options, fault=None) -> Process:
        """Start two ranks on one node, unless `options` name the nodes."""
        if not any(option.startswith("--nnodes") for option in options):
            options = "--standalone", "--nproc-per-node=2", *options
        words = ["--local-addr=127.0.0.1", *options, "-m", "tests.faults.driver", self.job.manifest]
        environment = (fault or Fault()).environment(self.events)
        return Process(
            self, words, environment | {"JTP_DIST_STATUS_FILE": str(self.events / "status")}, kind="torchrun"
        )

    def environment_of_scripts(self, fault=None) -> dict[str, str]:
        """Return an environment in which a script's python3 is this one, and `-m jtp_dist` has the fault."""
        paths = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "site"), ENVIRONMENT["PYTHONPATH"]]),
        }
        return ENVIRONMENT | LOOPBACK | paths | (fault or Fault()).environment(self.events)

    def nightly(self, *words, ranks=None, fault=None, **variables) -> Process:
        environment = self.environment_of_scripts(fault) | ({"JTP_DIST_RANKS": str(ranks)} if ranks else {})
        return Process(self, [LAUNCH / "nightly.sh", self.job.manifest, *words], environment | variables, "script")

    def saved_steps(self) -> list[int]:
        """Return the steps in the last checkpoint of each tag that has no result yet."""
        folders = [path.parent for path in self.job.workspace.glob(f"runs/*/*/{LAST}")]
        return [Checkpoint.read(folder / LAST).record.steps for folder in folders if not (folder / RESULT).exists()]

    @property
    def true_status(self) -> int:
        """jtp_dist's own exit status under the last torchrun."""
        return int((self.events / "status").read_text())

    @property
    def struck(self) -> bool:
        return (self.events / "struck").exists()

    def wait_until_struck(self) -> None:
        def check_that_it_still_can():
            assert any(p.alive for p in self.processes) or self.struck, [p.said() for p in self.processes]

        wait_until(lambda: self.struck, "the fault", check_that_it_still_can)

    def let_go(self) -> None:
        (self.events / "go").touch()

    def releases(self) -> list[str]:
        return sorted(path.name for path in self.job.workspace.glob("releases/[0-9]*"))

    def assert_current_is_intact(self) -> None:
        """Once there, `current` never goes, and a client can load every head that its report names."""
        if not (self._published or self.job.current.is_symlink()):
            return
        self._published, release = True, self.job.workspace / self.job.current.readlink()
        report = json.loads((release / "report.json").read_text())
        if release in self._checked:
            return
        for name in ("calibration.csv", "validation.csv", "scores.csv", "report.html"):
            assert (release / name).exists()
        heads = [tag["extension"] for tag in report["tags"].values() if tag["extension"]]
        assert heads
        for head in heads:
            assert safetensors.deserialize((release / head).read_bytes())
        self._checked.add(release)

    def assert_undisturbed(self, exactly: bool = True) -> None:
        """Compare with the undisturbed heads. Other packs or extraction batches round otherwise, and are not exact."""
        heads = Heads.of(self.job)
        assert heads.files.keys() == set(TAGS)
        assert heads.logits == pytest.approx(self.undisturbed.logits, rel=0.03, abs=0.03)
        if exactly:
            assert [tag for tag in TAGS if heads.files[tag] != self.undisturbed.files[tag]] == []

    def recover(self, *words, exactly: bool = True) -> dict:
        """Run the job again, check that it gives the undisturbed heads, and return its report."""
        report = self.job.run(*words)
        self.assert_undisturbed(exactly)
        return report

    def close(self) -> None:
        for process in self.processes:
            process.end()


class Nights:
    """The jobs that tests copy, each with the heads that an undisturbed run gives.

    "first" has an empty workspace. "second" has a release and new images, so its heads pass through the gate.
    "defaults" is "first" with the default training.
    """

    def __init__(self, root: Path) -> None:
        self._root, job = root, Job(root / "job")
        shutil.copytree(job.root, root / "first")
        job.run()
        self.first = Heads.of(job)
        for number in range(100, 124):
            job.add(number)
        shutil.copytree(job.root, root / "second", symlinks=True)
        job.run()
        self.second = Heads.of(job)
        assert all(self.first.files[tag] != self.second.files[tag] for tag in TAGS)

    @cached_property
    def defaults(self) -> Heads:
        job = Job(self._root / "default job", defaults=DEFAULT_TRAINING)
        shutil.copytree(job.root, self._root / "defaults")
        job.run()
        return Heads.of(job)

    def copy(self, which: str, folder: Path) -> Night:
        undisturbed = getattr(self, which)
        shutil.copytree(self._root / which, folder / "job", symlinks=True)
        job = Job(folder / "job", pictures=0, defaults=DEFAULT_TRAINING if which == "defaults" else DEFAULTS)
        return Night(job, undisturbed, folder / "events")
