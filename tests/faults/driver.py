"""jtp_dist's command line with one fault built in. torchrun runs it as `-m tests.faults.driver`."""

import errno
import gc
import importlib
import itertools
import json
import os
import resource
import signal
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from jtp_dist.cli import main as program
from jtp_dist.runtime import stop

VARIABLE = "JTP_DIST_TEST_FAULT"
# The loops that ask whether to stop: once for each image, and once after each optimizer step.
_LOOPS = {"image": "jtp_dist.features.extraction", "step": "jtp_dist.training.steps.loop"}


@dataclass(frozen=True)
class Fault:
    """At the `count`th `point`, do `action`. It strikes once, also when its process is started again.

    Points: image, step, before-rename, after-rename, checkpoint (just written), and cpu (`count` is seconds of work).
    Actions: kill; hold, until the test lets go or a stop is requested; freeze, as in a system call that never ends.
    """

    point: str | None = None
    count: float = 1
    action: str = "kill"
    rank: int | None = None
    part: int | None = None  # A SLURM array's task.
    flaky_reads_under: str | None = None
    largest_file: int | None = None
    constants: dict = field(default_factory=dict)  # By dotted name, to shorten the product's waits.

    def environment(self, events: Path) -> dict[str, str]:
        return {VARIABLE: json.dumps({"events": str(events), "fault": asdict(self)})}


def install() -> None:
    if VARIABLE not in os.environ:
        return
    given = json.loads(os.environ[VARIABLE])
    fault, events = Fault(**given["fault"]), Path(given["events"])
    for name, value in fault.constants.items():
        module, _, constant = name.rpartition(".")
        assert hasattr(importlib.import_module(module), constant), name
        setattr(sys.modules[module], constant, value)
    for wanted, variable in ((fault.rank, "RANK"), (fault.part, "SLURM_ARRAY_TASK_ID")):
        if wanted is not None and os.environ.get(variable) != str(wanted):
            return
    if fault.largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (fault.largest_file, fault.largest_file))
    if fault.flaky_reads_under:
        _fail_each_read_once(fault.flaky_reads_under)
    if fault.point and not (events / "struck").exists():
        _arm(fault, events)


def _arm(fault: Fault, events: Path) -> None:
    passed, check, replace = itertools.count(1), stop.check, os.replace

    def reach(point):
        if point == fault.point and next(passed) == fault.count:
            _strike(fault.action, events)

    def checking():
        if sys._getframe(1).f_globals["__name__"] == _LOOPS.get(fault.point):
            reach(fault.point)
        check()

    def replacing(source, target):
        folder = Path(target).parent
        if folder.name == "thumbnails" and any(folder.glob("*.webp")):  # The first stands for dozens.
            replace(source, target)
            return
        reach("before-rename")
        replace(source, target)
        reach("after-rename")
        if folder.parents[1].name == "runs":
            reach("checkpoint")

    def time_it(until):
        while time.process_time() < until:
            time.sleep(0.002)
        _strike(fault.action, events)

    stop.check, os.replace = checking, replacing
    if fault.point == "cpu":
        threading.Thread(target=time_it, args=[time.process_time() + fault.count], daemon=True).start()


def _strike(action: str, events: Path) -> None:
    if action == "freeze":  # Python runs signal handlers in the main thread, and only when that wakes.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    (events / "struck").touch()
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "freeze":
        time.sleep(600)
    while not (stop.requested() or (events / "go").exists()):
        time.sleep(0.02)


def _fail_each_read_once(folder: str) -> None:
    """Every other attempt to open a file for reading, or to list a folder, gets an I/O error."""
    failed = set()

    def audit(event, arguments):
        if event not in ("open", "os.listdir", "os.scandir") or not str(arguments[0]).startswith(folder):
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if ".draft-" in (path := str(arguments[0])) or (event == "open" and os.path.isdir(path)):
            return  # Part of a write: a draft, or the flush of its folder.
        failed.symmetric_difference_update([path])
        if path in failed:
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)

    sys.addaudithook(audit)


def forked(words: list[str], environment: dict[str, str], output: str, kind: str) -> None:
    """Run the command in a child of the fork server, which has torch imported already."""
    gc.freeze()  # A collection would copy every page that it shares with its parent.
    os.setsid()
    for number in (signal.SIGINT, signal.SIGHUP):  # Under nohup, or in the background, these come ignored.
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{output}.{name}", os.O_WRONLY | os.O_APPEND), descriptor)
    if kind == "script":
        os.execv(words[0], words)
    if kind == "torchrun":
        from torch.distributed import run

        sys.exit(run.main(words))
    install()
    sys.exit(program.main(words))


if __name__ == "__main__":
    install()
    sys.exit(program.main())
