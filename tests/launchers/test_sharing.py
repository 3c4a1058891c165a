"""How the ranks share work. Threads stand in for them; tests/faults starts real ones."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from jtp_dist.errors import InputError, JtpDistError
from jtp_dist.launchers.sharing import share
from jtp_dist.library import hashes
from jtp_dist.manifest.load import load_manifest
from jtp_dist.runtime import stop
from jtp_dist.runtime.world import World
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.plan import plan
from jtp_dist.stages.refresh import PlanOptions


def on_ranks(size, run) -> list[Future]:
    barrier = threading.Barrier(size, timeout=60)
    outcomes = {}

    class ThreadWorld(World):
        def each(self, work):
            outcomes[self.rank] = Future()
            try:
                outcomes[self.rank].set_result(work())
            except JtpDistError as error:
                outcomes[self.rank].set_exception(error)
                stop.request("an error on another rank")
            barrier.wait()
            every = [outcomes[rank] for rank in range(size)]
            barrier.wait()
            for outcome in every:
                if isinstance(outcome.exception(), InputError):
                    outcome.result()
            return [outcome.result() for outcome in every]

    with ThreadPoolExecutor(size) as ranks:
        return [ranks.submit(run, ThreadWorld(rank, size)) for rank in range(size)]


@pytest.mark.parametrize("size", [1, 3])
def test_results_come_in_order_from_all_ranks_and_few_chunks_wait(tmp_path, size):
    def run(world):
        def lead(ordered_map):
            found = []
            for chunks in (range(40), [], range(40, 42)):
                for result in ordered_map(chunks):
                    assert len(list(tmp_path.glob(".draft-*/*.results"))) <= 3 * size
                    found.append(result)
            return found

        return share(world, tmp_path, lambda chunk: [(chunk, world.rank)] * (chunk % 4), lead)

    wanted = [(chunk, chunk % size) for chunk in range(42) for _ in range(chunk % 4)]
    assert [rank.result() for rank in on_ranks(size, run)] == [wanted] * size
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", [0, 1, 7, None])
def test_an_error_in_a_chunk_or_after_the_last_reaches_every_rank(tmp_path, monkeypatch, failing):
    def work(chunk):
        if chunk == failing:
            raise InputError("the fault")
        return [chunk]

    def lead(ordered_map):
        list(ordered_map(range(8)))
        work(None)

    monkeypatch.setattr(stop, "_reason", None)
    ranks = on_ranks(2, lambda world: share(world, tmp_path, work, lead))
    assert [str(rank.exception()) for rank in ranks] == ["the fault"] * 2


def test_the_ranks_share_the_first_hashing_and_each_reads_its_own_share_of_the_plan(job, monkeypatch):
    monkeypatch.setattr(hashes, "_CHUNK", 12)
    manifest, hashed = load_manifest(job.manifest), [0, 0]

    def run(world):
        def work(chunk):
            hashed[world.rank] += len(chunk.paths)
            return hashes.hash_chunk(chunk)

        return share(world, job.workspace, work, lambda share_out: plan(manifest, 2, PlanOptions(), share_out))

    whole = on_ranks(2, run)[0].result()
    assert hashed == [36, 36]
    assert whole.folder.id == job.plan("--parts", 2)["plan"]
    stored, own = (OpenedPlan.open(whole.settings, whole.folder.id, part).plan for part in (None, 1))
    assert list(own.tags.values()) == stored.tags_of(1) != list(stored.tags.values())
    assert own.extract == ["", stored.extract[1]]
