import shutil

import pytest

import jtp_dist
from tests.support import DEFAULTS, TAGS, Job, statuses


def retrained(job, seed):
    job.change(defaults=DEFAULTS | {"seed": seed, "gate": False})
    job.run()
    return job.extensions()


def test_a_rollback_passes_over_quiet_nights_and_holds_until_the_key_changes(job):
    first, _ = retrained(job, 1), retrained(job, 2)
    job.run()
    assert job.cli("rollback", "--json").json["release"] == 4
    assert job.extensions() == first
    assert statuses(job.run()) == dict.fromkeys(TAGS, "unchanged")
    assert job.extensions() == first
    assert retrained(job, 3) != first


def test_a_rollback_of_some_tags_leaves_the_others(job):
    first, _, third = (retrained(job, seed) for seed in (1, 2, 3))
    assert job.cli("rollback", "--to", 1, "--tags", "stripes").status == 0
    assert job.extensions() == third | {"stripes": first["stripes"]}
    assert job.cli("verify").status == 0


def test_a_plan_from_before_a_rollback_does_not_undo_it(job):
    first, _ = retrained(job, 1), retrained(job, 2)
    plan = job.plan("--set", "defaults.seed=3")["plan"]
    job.cli("rollback")
    job.cli("train", "--plan", plan, "--part", 0)
    assert job.cli("gather", "--plan", plan).status == 0
    assert job.extensions() == first


def test_a_rollback_that_cannot_be_done_changes_nothing(job):
    assert job.cli("rollback").status == 2
    job.run()
    for words in ((), ("--to", 9), ("--to", 1, "--tags", "wolf")):
        assert job.cli("rollback", *words).status == 2
    assert job.report()["release"] == 1


def served(job):
    """All that a client reads."""
    paths = [*job.current.glob("extensions*/*"), job.current / "calibration.csv", job.current / "validation.csv"]
    return {path.relative_to(job.current): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("rollback"))
    job.run()
    return job


@pytest.fixture
def published(first_run, tmp_path):
    return first_run.copy(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"cache": {"max_seqlen": 96}},
        {"about": {"author": "Someone"}},
        {"tags": list(TAGS[:2])},
        {"tags": [*TAGS, {"name": "lines", "positive": "stripes"}]},
        {"tags": [*TAGS[:2], {"name": "stripes", "threshold": 0.9}]},
        {"tags": [*TAGS[:2], {"name": "stripes", "category": "meta", "implies": "pattern"}]},
    ],
    ids=["max_seqlen", "about", "dropped", "added", "threshold", "metadata"],
)
def test_a_rollback_serves_exactly_what_the_release_before_a_change_did(published, change):
    job, settings, first = published, dict(published.settings), served(published)
    job.change(**change)
    job.run()
    second = served(job)
    result = job.cli("rollback")
    assert result.status == 0 and served(job) == first != second
    assert "take effect with the next run" in result.stderr
    assert job.cli("verify").status == 0
    assert job.cli("rollback").status == 0 and served(job) == second
    job.cli("rollback")
    job.settings = settings
    job.change()
    assert statuses(job.run()) == dict.fromkeys(TAGS, "unchanged") and served(job) == first


def test_heads_of_two_resolutions_are_never_served_together(published):
    job = published
    job.change(cache={"max_seqlen": 96}, defaults=DEFAULTS | {"gate": False})
    job.run()
    first, second = job.workspace / "releases/000001", served(job)
    refused = job.cli("rollback", "--tags", "stripes")
    assert refused.status == 2 and "max_seqlen of 64" in refused.stderr and served(job) == second
    plan = job.plan()["plan"]
    job.cli("rollback")
    job.cli("gather", "--plan", plan)
    assert job.extensions()["stripes"] == (first / "extensions/stripes.safetensors").read_bytes()
    job.run()
    assert served(job) == second


def test_after_a_night_that_only_dropped_a_tag_a_rejected_head_stays_rejected(published):
    job, first = published, served(published)
    retrained(job, 2)
    job.cli("rollback")
    job.change(tags=list(TAGS[:2]))
    job.run()
    assert job.cli("rollback").status == 0 and served(job) == first


def test_a_rollback_does_not_reach_past_a_release_that_it_cannot_read(published):
    job = published
    for seed in (2, 3):
        retrained(job, seed)
    (job.workspace / "releases/000002/state.json").write_text("{")
    assert job.cli("rollback").status == 2
    shutil.rmtree(job.workspace / "releases/000002")
    assert job.cli("rollback", "--tags", "stripes").status == 2
    assert job.cli("rollback", "--to", 1).status == 0


def test_one_tag_comes_back_with_its_threshold_and_its_history(published):
    job, first = published, served(published)
    job.run("--set", "tags.stripes.threshold=0.9")
    job.run("--set", "tags=[red_circle, blue_square]")
    report = job.cli("rollback", "--to", 1, "--tags", "stripes", "--json").json
    assert served(job) == first and [entry["release"] for entry in report["tags"]["stripes"]["history"]] == [1]


def test_a_failure_outlasts_a_rollback_and_a_run_of_other_tags_without_failing_them(published):
    job = published
    job.change(tags=[*TAGS, "unseen"])
    reason = job.run(status=1)["tags"]["unseen"]["reason"]
    job.run("--tags", "stripes", "--set", "defaults.seed=2", "--set", "defaults.gate=false")
    assert job.cli("rollback").status == 0
    for number in (3, 4):
        tag = jtp_dist.read_release(jtp_dist.load_manifest(job.manifest), number).report.tags["unseen"]
        assert (tag.status, tag.reason, tag.failed_in) == ("failed", reason, 2)
    assert job.cli("status", "--json").json["failed"] == {"unseen": reason}
    job.change(tags=[*TAGS, {"name": "unseen", "positive": "stripes"}])
    assert job.run()["tags"]["unseen"]["status"] == "promoted"
