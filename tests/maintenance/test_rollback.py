from tests.support import DEFAULTS, TAGS, statuses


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
