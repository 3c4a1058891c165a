import signal
import threading

from jtp_dist.storage import files
from tests.faults.driver import Fault
from tests.faults.harness import errors, wait_until
from tests.support import TAGS, statuses

HOLD = Fault("step", 3, "hold")


def test_a_second_run_leaves_with_a_message_or_waits(night):
    first = night.start(fault=HOLD)
    night.wait_until_struck()
    leaving = night.run()
    assert leaving.status == 3 and "is busy" in errors(leaving.stderr)[0]
    waiting = night.start("--wait", 600, "--json")
    wait_until(lambda: "waiting for another run" in waiting.said(), "the second run to wait")
    night.let_go()
    assert first.wait().status == 0
    assert statuses(waiting.wait().json) == dict.fromkeys(TAGS, "unchanged")
    night.assert_undisturbed()


def test_a_killed_run_leaves_no_lock(night):
    first = night.start(fault=HOLD)
    night.wait_until_struck()
    locks = list(night.job.workspace.rglob("*.lock"))
    assert any(map(files.is_locked, locks))
    first.send(signal.SIGKILL)
    first.wait()
    assert not any(map(files.is_locked, locks))
    night.recover()


def test_looking_at_a_lock_never_seems_to_hold_it(tmp_path):
    """`status` may be polled while a night begins, and by two people at once."""
    lock, done = tmp_path / "run.lock", threading.Event()
    lock.touch()

    def look():
        while not done.wait(0.0001):
            files.is_locked(lock)

    (looker := threading.Thread(target=look)).start()
    try:
        for _ in range(500):
            with files.locked(lock, "the workspace", wait=0):
                pass
            assert not files.is_locked(lock)
    finally:
        done.set()
        looker.join()


def test_the_same_part_twice_at_once_takes_turns(night):
    words = "--plan", night.job.plan()["plan"], "--part", 0
    first = night.start(*words, command="train", fault=HOLD)
    night.wait_until_struck()
    second = night.start(*words, command="train")
    wait_until(lambda: "waiting for another run" in second.said(), "the second task to wait")
    night.let_go()
    assert (first.wait().status, second.wait().status) == (0, 0)
    assert night.job.cli("gather", *words[:2]).status == 0
    night.assert_undisturbed(exactly=False)


def test_an_older_plans_gather_leaves_the_newer_heads(night):
    job = night.job
    older = job.plan("--set", "defaults.lr=0.004", "--set", "defaults.gate=false")["plan"]
    assert job.cli("train", "--plan", older, "--part", 0).status == 0
    night.recover(exactly=False)
    newer = job.extensions()
    result = job.cli("gather", "--plan", older)
    assert result.status == 0 and "older than the current release" in result.stderr
    assert job.extensions() == newer
    assert statuses(job.run()) == dict.fromkeys(TAGS, "unchanged")
