import signal

import pytest

from tests.faults.driver import Fault
from tests.faults.harness import errors, has_ended, wait_until


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"])
def test_a_signal_saves_between_two_steps(night, name):
    process = night.start(fault=Fault("step", 3, "hold"))
    night.wait_until_struck()
    process.send(signal.Signals[name])
    result = process.wait()
    assert result.status == 3
    assert [f"stopped by {name}" in line for line in errors(result.stderr)] == [True]
    assert "Traceback" not in result.stderr
    assert (night.saved_steps(), night.releases()) == ([3, 3, 3], ["000001"])
    assert night.recover()["images"]["extracted"] == 0


def test_the_default_training_resumes_exactly_after_a_signal(make_night):
    night = make_night("defaults")
    process = night.start(fault=Fault("step", 1, "hold"))
    night.wait_until_struck()
    process.send(signal.SIGTERM)
    assert process.wait().status == 3
    assert night.saved_steps()
    night.recover()


def test_a_signal_keeps_the_images_extracted_so_far(first_night):
    process = first_night.start("--set", "cache.batch=4", fault=Fault("image", 40, "hold"))
    first_night.wait_until_struck()
    process.send(signal.SIGTERM)
    assert process.wait().status == 3
    images = first_night.recover(exactly=False)["images"]
    assert images["cached"] > 0 < images["extracted"]


def test_a_process_that_is_stuck_in_a_system_call_still_leaves(night):
    process = night.start(fault=Fault("step", 3, "freeze", constants={"jtp_dist.runtime.stop.GRACE_SECONDS": 1}))
    night.wait_until_struck()
    process.send(signal.SIGTERM)
    result = process.wait()
    assert (result.status, len(errors(result.stderr))) == (3, 1)
    night.recover()


def test_a_second_ctrl_c_leaves_at_once(night):
    process = night.start(fault=Fault("step", 3, "freeze", constants={"jtp_dist.runtime.stop.GRACE_SECONDS": 600}))
    night.wait_until_struck()
    wait_until(lambda: process.send(signal.SIGINT) or process.ends_within(0.5), "it to leave")
    assert process.wait().status == 3
    night.recover()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_to_torchrun_saves_on_every_rank(night, name):
    torchrun = night.torchrun(fault=Fault("step", 3, "hold", rank=1))
    night.wait_until_struck()
    ranks = torchrun.children()
    torchrun.send(signal.Signals[name])
    result = torchrun.wait()
    assert all(map(has_ended, ranks))
    assert night.true_status == 3  # No rank writes it if torchrun has to kill one, after 30 s.
    assert [f"stopped by {name}" in line for line in errors(result.stderr)] == [True]
    assert 3 in night.saved_steps()
    night.recover(exactly=False)


def test_a_signal_to_one_rank_stops_them_all(night):
    ranks = night.start_ranks(3, fault=Fault("step", 3, "hold", rank=1))
    night.wait_until_struck()
    ranks[2].send(signal.SIGTERM)
    assert [rank.wait().status for rank in ranks] == [3, 3, 3]
    assert [len(errors(rank.said())) for rank in ranks] == [1, 0, 0]
    night.recover(exactly=False)


def test_ranks_save_and_leave_when_torchrun_is_killed(night):
    torchrun = night.torchrun(fault=Fault("step", 3, "hold", rank=1))
    night.wait_until_struck()
    ranks = torchrun.children()
    torchrun.send(signal.SIGKILL)
    try:
        wait_until(lambda: all(map(has_ended, ranks)), "the ranks to leave")
    finally:
        for rank in (rank for rank in ranks if not has_ended(rank)):
            rank.kill()
    assert 3 in night.saved_steps()
    night.recover(exactly=False)
