import signal
import socket

import pytest
import torch

from jtp_dist.runtime import compute, gpu
from tests.faults.driver import Fault
from tests.faults.harness import errors, free_port, wait_until


def test_without_restarts_a_dead_rank_ends_the_job(night):
    result = night.torchrun(fault=Fault("step", 3, rank=1)).wait()
    assert result.status != 0
    assert (night.struck, night.true_status, night.releases()) == (True, 3, ["000001"])
    assert len(errors(result.stderr)) == 1
    night.recover(exactly=False)


def test_with_restarts_a_dead_rank_costs_nothing(night):
    result = night.torchrun("--max-restarts=1", fault=Fault("step", 3, rank=0)).wait()
    assert (night.struck, result.status) == (True, 0), result.stderr
    night.assert_undisturbed(exactly=False)


@pytest.mark.parametrize(("dead", "point"), [(0, "image"), (2, "step")])
def test_no_rank_waits_for_a_dead_one_on_another_node(night, dead, point):
    results = night.run_ranks(3, fault=Fault(point, 3, rank=dead))
    assert [result.status for result in results] == [-signal.SIGKILL if rank == dead else 3 for rank in range(3)]
    assert not any("Traceback" in result.stderr for result in results)
    night.recover(exactly=False)


def test_two_nodes_go_on_together_after_one_loses_a_rank(night):
    """Only the node that lost the rank counts a restart. The other merely sees it join again."""
    port, fault = free_port(), Fault("step", 3, rank=1, constants={"jtp_dist.runtime.world.TICK_SECONDS": 3})
    options = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"
    nodes = [night.torchrun(*options, f"--rdzv-conf=is_host={host}", fault=fault) for host in (1, 0)]
    assert [node.wait().status for node in nodes] == [0, 0], [node.said() for node in nodes]
    assert night.struck
    assert len(night.job.report()["parts"]) == 2
    night.assert_undisturbed(exactly=False)


def test_ranks_meet_whatever_restarts_their_nodes_have_counted(night):
    """The store still holds the first attempt's addresses, and only rank 1's node has counted a restart."""
    assert [result.status for result in night.run_ranks(2, fault=Fault("image", 3, rank=1))] == [3, -signal.SIGKILL]
    (store,) = night.stores
    handshake = ("/rank/", "/attempt")  # The only keys that a later attempt writes again.
    stale = {key: store.get(key) for key in store.list_keys() if not any(name in key for name in handshake)}
    counts = {rank: {"TORCHELASTIC_RESTART_COUNT": str(rank)} for rank in range(2)}
    ranks = night.start_ranks(2, own_environment=counts, store=store)
    assert [rank.wait().status for rank in ranks] == [0, 0]
    # If the attempts shared a key, only a race would decide whether a rank reads the dead rank's address.
    assert stale and {key: store.get(key) for key in stale} == stale
    assert night.releases() == ["000001", "000002"]
    assert {tag["part"] for tag in night.job.report()["tags"].values()} == {0, 1}
    night.assert_undisturbed(exactly=False)


def test_a_rank_that_waits_for_the_others_to_start_leaves_on_a_signal(night):
    (rank,) = night.start_ranks(2, only=[0], fault=Fault(constants={"jtp_dist.runtime.stop.GRACE_SECONDS": 600}))
    wait_until(night.stores[0].list_keys, "the rank to announce itself")
    rank.send(signal.SIGTERM)
    result = rank.wait()
    assert (result.status, len(errors(result.stderr))) == (3, 1)


def test_ranks_do_not_wait_for_ever_for_one_that_never_starts(night):
    (rank,) = night.start_ranks(3, only=[0], fault=Fault(constants={"jtp_dist.runtime.rendezvous.START_SECONDS": 3}))
    result = rank.wait()
    assert result.status == 3 and "rank 1, 2 did not start" in errors(result.stderr)[0]


def test_a_rank_whose_torchrun_died_while_it_started_leaves(night):
    fault = Fault(constants={"jtp_dist.runtime.rendezvous.CONNECT_SECONDS": 1})
    with socket.socket() as deaf:  # Bound, so that nobody else listens there.
        deaf.bind(("127.0.0.1", 0))
        gone = {0: {"MASTER_PORT": str(deaf.getsockname()[1])}}
        (result,) = night.run_ranks(2, only=[0], fault=fault, own_environment=gone)
    assert result.status == 3 and "cannot reach the others" in errors(result.stderr)[0]


def test_ranks_that_cannot_reach_each_other_say_so(night):
    no_network = {"GLOO_SOCKET_IFNAME": "absent0"}
    for result in night.run_ranks(2, own_environment={0: no_network, 1: no_network}):
        assert result.status == 3 and "cannot reach the others" in errors(result.stderr)[0]
        assert "Traceback" not in result.stderr


def test_a_slow_rank_outlasts_the_timeout(night):
    silence = 5
    fault = Fault("step", 3, "hold", rank=1, constants={"jtp_dist.runtime.world.SILENCE_SECONDS": silence})
    ranks = night.start_ranks(2, fault=fault)
    night.wait_until_struck()
    assert not ranks[0].ends_within(2 * silence)
    night.let_go()
    assert [rank.wait().status for rank in ranks] == [0, 0]
    night.assert_undisturbed(exactly=False)


@pytest.mark.parametrize("flag", ["--workspace={}", "--set=cache.path={}"])
def test_a_node_that_cannot_see_the_workspace_says_so_at_the_start(night, flag):
    elsewhere, plans = night.events / "unmounted", set(night.job.workspace.glob("plans/*"))
    fault = Fault(constants={"jtp_dist.launchers.sharing.VISIBILITY_SECONDS": 0.5})
    results = night.run_ranks(2, fault=fault, own_words={1: [flag.format(elsewhere)]})
    assert [result.status for result in results] == [2, 2]
    (message,) = errors(results[0].stderr)
    assert "cannot see" in message and "rank 1" in message and str(elsewhere) in message
    assert set(night.job.workspace.glob("plans/*")) == plans and not elsewhere.exists()


@pytest.mark.parametrize("flag", ["--workspace={}", "--set=cache.path={}"])
def test_an_array_task_that_cannot_see_the_workspace_says_so(night, flag):
    elsewhere = night.events / "unmounted"
    result = night.job.cli("extract", "--plan", night.job.plan()["plan"], "--part", 0, flag.format(elsewhere))
    assert result.status == 2 and "cannot see" in result.stderr
    assert not elsewhere.exists()


def test_a_resume_may_have_another_world_size(night):
    assert night.run_ranks(2, fault=Fault("step", 9, rank=1))[0].status == 3
    # Five ranks also outnumber the tags and the shards.
    assert len(list(night.job.workspace.glob("cache/*/*/shard.tar"))) < 5
    assert [result.status for result in night.run_ranks(5)] == [0] * 5
    assert night.job.report()["images"]["extracted"] == 0
    night.assert_undisturbed(exactly=False)


def test_the_default_training_resumes_at_another_world_size(make_night):
    night = make_night("defaults")
    assert night.run_ranks(2, fault=Fault("checkpoint", rank=1))[0].status == 3
    night.recover(exactly=False)


def test_more_ranks_than_gpus_share_them(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(gpu, "prepare", lambda device: None)
    assert [compute.choose_device("auto", rank).index for rank in range(5)] == [0, 1, 0, 1, 0]
