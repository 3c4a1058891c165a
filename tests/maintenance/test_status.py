from jtp_dist.storage import files
from jtp_dist.workspace.plans import PlanFolder


def test_status_follows_a_plan_through_its_stages(job):
    assert job.cli("status", "--json").json["release"] is None
    assert not job.workspace.exists()
    plan = job.plan("--parts", 2)["plan"]
    job.cli("extract", "--plan", plan, "--part", 0)
    job.cli("train", "--plan", plan, "--part", 1, "--device", "tpu")
    with files.locked(PlanFolder(job.workspace / "plans" / plan).lock("train", 0), ""):
        status = job.cli("status", "--json").json
    (found,) = status["plans"]
    assert (found["extract"], found["train"], status["running"]) == (["done", "waiting"], ["running", "failed"], True)
    assert "tpu" in found["errors"][0]

    job.cli("train", "--plan", plan, "--part", 0)
    assert job.cli("gather", "--plan", plan).status == 1
    text = job.cli("status").stdout
    assert "Current release: 1" in text
    assert "1 failed (part 1)" in text


def test_previews_are_not_waiting(job):
    for nights in range(3):  # After the second night, a preview is the same plan as that night's.
        for words in (["plan"], ["submit", "--dry-run"], ["plan", "--set", "defaults.seed=1"]):
            plan = job.cli(*words, "--json").json["plan"]
            assert "waiting" not in job.cli("status").stdout.replace(str(job.root), "")
            status = job.cli("status", "--json").json
            assert (status["preview"], status["release"]) == (plan, nights or None)
        plan = job.run()["plan"]
        status = job.cli("status", "--json").json
        assert ([found["plan"] for found in status["plans"]], status["preview"]) == ([plan], None)


def test_a_failed_plan_is_shown_until_a_later_one_takes_all_its_tags_over(job):
    def shown():
        return [plan["plan"] for plan in job.cli("status", "--json").json["plans"]]

    failed = job.plan()["plan"]
    job.cli("extract", "--plan", failed, "--part", 0)
    job.cli("train", "--plan", failed, "--part", 0, "--device", "tpu")
    job.plan()
    assert shown() == [failed]
    some = job.run("--tags", "stripes")["plan"]
    assert shown() == [failed, some]
    resumed = job.plan()["plan"]
    job.cli("train", "--plan", resumed, "--part", 0)
    assert shown() == [resumed]
    job.cli("gather", "--plan", resumed)
    assert "failed" not in job.cli("status").stdout.replace(str(job.root), "")
    assert [job.run()["plan"]] == shown()
