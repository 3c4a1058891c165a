from tests.support import TAGS, statuses


def test_a_second_run_extracts_and_trains_nothing(job):
    first = job.run()
    assert statuses(first) == dict.fromkeys(TAGS, "promoted")
    assert first["images"]["extracted"] == first["images"]["total"] > 0
    heads, second = job.extensions(), job.run()
    assert statuses(second) == dict.fromkeys(TAGS, "unchanged")
    assert (second["images"]["extracted"], second["release"]) == (0, 2)
    assert job.extensions() == heads
