"""What a table of corrections does to a night."""

import pytest

from jtp_dist.library.hashes import hash_file
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.stages.nights import UNCHANGED
from tests.support import TAGS, statuses


@pytest.fixture
def job(later_night):
    return later_night


def correct(job, *rows):
    lines = [f"{tag},pictures/{name},{label},{hash_file(job.pictures / name)}\n" for tag, name, label in rows]
    (job.root / "tags.corrections.csv").write_text("tag,path,label,image\n" + "".join(lines))


def having(job, tag, has=True):
    return [path for path, tags in job.rows() if (tag in tags) == has]


def test_one_correction_trains_its_tag_alone_and_stays_out_of_the_metrics(job):
    before = job.report()["tags"]["stripes"]
    missed = job.add(1000, ["stripes"])  # The table does not label it.
    wrong = having(job, "stripes")[0]
    correct(job, ("stripes", missed.name, 1), ("Stripes", wrong, 0))
    report = job.run()
    assert statuses(report) == UNCHANGED | {"stripes": "promoted"}
    assert report["tags"]["stripes"]["why"] == "+1 positive, 1 corrected"
    assert report["tags"]["stripes"]["measured"] == before["measured"] | {
        "positive": before["measured"]["positive"] - 1
    }
    head = Checkpoint.read(job.current / "checkpoints" / "stripes.safetensors")
    used = head.split("train") + head.split("validation")
    labels = dict(zip(used.images, used.labels, strict=True))
    assert [labels[hash_file(path)] for path in (missed, job.pictures / wrong)] == [1, 0]

    moved = missed.rename(job.pictures / "moved.png")
    assert job.why("--retrain") == {}
    moved.unlink()
    table = (job.root / "tags.corrections.csv").read_bytes()
    plan = job.plan()
    assert any("pictures/1000.png on line 2" in warning for warning in plan["warnings"])
    assert (plan["corrections"], (job.root / "tags.corrections.csv").read_bytes()) == (1, table)


def test_corrections_explain_what_would_look_broken(job):
    most = having(job, "stripes")[15:]
    correct(job, *(("stripes", name, 0) for name in most))
    assert job.why() == {"stripes": f"{len(most)} corrected"}
    correct(job, ("stripes", having(job, "stripes")[0], 1))
    job.write([(path, [tag for tag in tags if path not in most or tag != "stripes"]) for path, tags in job.rows()])
    assert "its labels look broken" in job.plan()["tags"]["stripes"]["why"]


def test_a_tag_can_exist_by_corrections_alone(job):
    yes = having(job, "stripes")[:30]
    correct(job, *(("bands", name, 1) for name in yes), *(("bands", n, 0) for n in having(job, "stripes", False)[:9]))
    assert any('corrects "bands", which the manifest does not train' in text for text in job.plan()["warnings"])
    job.change(tags=[*TAGS, {"match": "ba*", "min_images": 30}])
    tag = job.run()["tags"]["bands"]
    assert (tag["head_reason"], tag["measured"]["positive"]) == ("its first head", 30)
    assert any("its metrics may mislead" in warning for warning in tag["warnings"])


@pytest.mark.parametrize("left", [None, "", "tag,path,label\n"], ids=["deleted", "emptied", "header"])
def test_a_table_that_has_lost_its_rows_is_refused_until_that_is_allowed(job, left):
    rows = [("stripes", name, 1) for name in having(job, "stripes")[:4]]
    correct(job, *rows)
    job.run("--tags", "red_circle")
    correct(job, *rows[:3])
    assert any("has 3 rows, and the last release had 4" in warning for warning in job.plan()["warnings"])
    table = job.root / "tags.corrections.csv"
    table.unlink() if left is None else table.write_text(left)
    result = job.cli("run")
    assert (result.status, "has 0 rows, and the last release had 4" in result.stderr) == (2, True)
    job.run("--allow-shrink")
    assert job.plan()["corrections"] == 0
