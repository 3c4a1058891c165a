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
