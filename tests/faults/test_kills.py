import itertools
import random
import signal

import pytest

from tests.faults.driver import Fault


@pytest.mark.parametrize(("which", "point"), [("first", "before-rename"), ("second", "after-rename")])
def test_a_kill_at_any_publication_changes_no_head(make_night, which, point):
    for count in itertools.count(1):
        night = make_night(which)
        result = night.run(fault=Fault(point, count))
        if not night.struck:
            break
        assert result.status == -signal.SIGKILL
        night.recover(exactly=False)
    assert result.status == 0, result.stderr
    assert count > 15  # A plan, a shard, each tag's checkpoints, the release and its link were all met.
    night.assert_undisturbed()


def test_kills_at_random_moments_change_no_head(make_night):
    measured = make_night("second")
    process = measured.start(fault=Fault("step", 8, "hold"))
    measured.wait_until_struck()
    seconds, chance, kills = process.cpu_seconds(), random.Random(7), 0
    for _ in range(4):
        night = make_night("second")
        for _ in range(3):  # The later kills meet what the earlier ones left.
            result = night.run(fault=Fault("cpu", chance.uniform(0, 1.2 * seconds)))
            assert result.status in (0, -signal.SIGKILL), result.stderr
            kills += bool(result.status)
            (night.events / "struck").unlink(missing_ok=True)
        night.recover(exactly=False)
    assert kills


@pytest.mark.parametrize("point", ["step", "checkpoint"])
def test_a_kill_in_the_default_training_changes_no_head(make_night, point):
    night = make_night("defaults")
    assert night.run(fault=Fault(point)).status == -signal.SIGKILL
    night.recover(exactly=False)


def test_a_kill_loses_only_the_open_shard(first_night):
    fault = Fault("image", 60, constants={"jtp_dist.features.shards.MAX_BYTES": 2**16})
    assert first_night.run("--set", "cache.batch=4", fault=fault).status == -signal.SIGKILL
    images = first_night.recover(exactly=False)["images"]
    assert images["cached"] > images["extracted"] > 0
