"""How the ranks plan together. Threads stand in for them; tests/faults starts real ones."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from jtp_dist.errors import InputError
from jtp_dist.launchers import torchrun
from jtp_dist.library import hashes
from jtp_dist.manifest.load import load_manifest
from jtp_dist.runtime.world import World
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.workspace.local import LocalSettings


def plan_on_two_ranks(job) -> list[Future]:
    barrier = threading.Barrier(2, timeout=60)
    outcomes = {}

    class ThreadWorld(World):
        def each(self, work):
            outcomes[self.rank] = Future()
            try:
                outcomes[self.rank].set_result(work())
            except InputError as error:
                outcomes[self.rank].set_exception(error)
            barrier.wait()
            both = [outcomes[0], outcomes[1]]
            barrier.wait()
            return [outcome.result() for outcome in both]

    manifest = load_manifest(job.manifest)
    with ThreadPoolExecutor(2) as ranks:
        return [ranks.submit(torchrun._plan_together, manifest, PlanOptions(), ThreadWorld(k, 2)) for k in (0, 1)]


def test_the_ranks_share_the_first_hashing_and_each_reads_its_own_share_of_the_plan(job, monkeypatch):
    hashed, hash_into = [], hashes._hash_into
    monkeypatch.setattr(hashes, "SHARED_FROM", 10)
    monkeypatch.setattr(hashes, "_hash_into", lambda *given: hashed.append(len(given[2])) or hash_into(*given))
    first, second = (rank.result() for rank in plan_on_two_ranks(job))
    assert hashed == [36, 36, 0]
    assert first == second == job.plan("--parts", 2)["plan"]
    whole, share = (
        OpenedPlan.open(LocalSettings.of(load_manifest(job.manifest)), first, part).plan for part in (None, 1)
    )
    assert list(share.tags.values()) == whole.tags_of(1) != list(whole.tags.values())
    assert share.extract == ["", whole.extract[1]]


@pytest.mark.parametrize("failing", ["hash_share", "_log_plan"])
def test_an_error_while_or_after_hashing_reaches_every_rank(job, monkeypatch, failing):
    def fail(*_):
        raise InputError("the fault")

    monkeypatch.setattr(hashes, "SHARED_FROM", 10)
    monkeypatch.setattr(torchrun, failing, fail)
    assert [str(rank.exception()) for rank in plan_on_two_ranks(job)] == ["the fault"] * 2
