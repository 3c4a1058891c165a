"""A plan's inputs change while the plan is in use: its images, its sources, or its base."""

import os
import shutil

import pytest

from jtp_dist.model.bases import jtp3
from jtp_dist.model.synthetic import DEMO, demo_base, random_base
from jtp_dist.storage import tensorfile
from tests.faults.driver import Fault
from tests.faults.harness import Heads, errors
from tests.support import TAGS, Job, statuses


def run_stages(job, plan):
    parts = [job.cli(stage, "--plan", plan, "--part", 0) for stage in ("extract", "train")]
    return [*parts, job.cli("gather", "--plan", plan)]


def a_new_positive(job):
    """Return a new positive image. Training uses every positive, but may leave a negative out."""
    return next(
        path for path in sorted(job.pictures.glob("01*.png")) if TAGS[0] in path.with_suffix(".txt").read_text()
    )


@pytest.mark.parametrize("how", ["changes", "disappears"])
def test_an_image_that_is_not_as_planned_is_left_out_until_it_is_back(night, how):
    job, image = night.job, a_new_positive(night.job)
    plan, content = job.plan()["plan"], image.read_bytes()
    if how == "changes":
        image.write_bytes((job.pictures / "0000.png").read_bytes())
    else:
        image.unlink()
    assert [result.status for result in run_stages(job, plan)] == [0, 0, 0]
    images = job.report()["images"]
    assert ([bad["path"] for bad in images["lacking"]], images["rejected"]) == ([str(image)], [])
    image.write_bytes(content)
    report = job.run("--set", "defaults.gate=false")  # The head that lacked an image may be the luckier one.
    assert (report["images"]["extracted"], statuses(report)[TAGS[0]]) == (1, "promoted")
    night.assert_undisturbed(exactly=False)


def test_an_image_that_changes_under_the_same_size_and_time_is_hashed_again(night):
    job, image = night.job, a_new_positive(night.job)
    plan, before = job.plan()["plan"], image.stat()
    image.write_bytes(image.read_bytes()[::-1])
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    run_stages(job, plan)
    images = job.run()["images"]
    assert (images["lacking"], [bad["path"] for bad in images["rejected"]]) == ([], [str(image)])


def unmount(job):
    job.pictures.rename(job.root / "away")
    job.pictures.mkdir()


def lose_most(job):
    shutil.copytree(job.pictures, job.root / "away")
    for path in sorted(job.pictures.glob("*.png"))[30:]:
        path.unlink()


def bring_back(job):
    shutil.rmtree(job.pictures)
    (job.root / "away").rename(job.pictures)


@pytest.mark.parametrize("lose", [unmount, lose_most])
def test_a_lost_source_is_an_error_and_publishes_nothing(night, lose):
    lose(night.job)
    result = night.run()
    (message,) = errors(result.stderr)
    assert result.status == 2 and str(night.job.pictures) in message
    assert night.releases() == ["000001"]
    bring_back(night.job)
    night.recover()


@pytest.mark.parametrize("lose", [unmount, lose_most])
def test_a_source_that_is_lost_after_the_plan_publishes_nothing(night, lose):
    plan = night.job.plan()["plan"]
    lose(night.job)
    results = run_stages(night.job, plan)
    assert [(result.status, str(night.job.pictures) in result.stderr) for result in results] == [(2, True)] * 3
    assert night.releases() == ["000001"]
    bring_back(night.job)
    assert [result.status for result in run_stages(night.job, plan)] == [0, 0, 0]
    night.assert_undisturbed()


def test_allow_shrink_accepts_a_smaller_source(night):
    for path in sorted(night.job.pictures.glob("*.png"))[34:]:
        path.unlink()
    night.job.change(defaults=night.job.settings["defaults"] | {"validation_samples": 3})
    assert night.job.cli("run").status == 2
    assert night.job.run("--allow-shrink")["release"] == 2


def other_base(job):
    (job.root / "base.safetensors").write_bytes(random_base(jtp3.ARCHITECTURE, DEMO, "jtp_dist demo", seed=1))
    return {"model": "base.safetensors"}


def other_preprocessing(job):
    weights, metadata = tensorfile.views(demo_base())
    metadata["classifier.resize"] = "mks2013-linear"
    (job.root / "base.safetensors").write_bytes(tensorfile.dumps(weights, metadata))
    return {"model": "base.safetensors"}


def other_seqlen(job):
    return {"cache": {"max_seqlen": 96}}


@pytest.mark.parametrize("change", [other_base, other_preprocessing, other_seqlen])
def test_no_feature_is_used_for_another_base_or_preprocessing(night, tmp_path, change):
    job, fresh = night.job, Job(tmp_path / "fresh", pictures=0)
    shutil.copytree(job.pictures, fresh.pictures, dirs_exist_ok=True)
    for each in (job, fresh):
        each.change(**change(each))
        assert each.run("--set", "defaults.gate=false")["images"]["cached"] == 0
    assert Heads.of(job) == Heads.of(fresh)


@pytest.mark.parametrize("change", [other_base, other_preprocessing])
def test_no_head_for_another_base_is_carried_over(night, change):
    night.job.change(**change(night.job))
    report = night.job.run("--tags", TAGS[0])
    assert (list(night.job.extensions()), sorted(report["removed"])) == ([TAGS[0]], sorted(TAGS[1:]))


def test_a_base_that_is_replaced_after_the_plan_is_refused(night):
    (night.job.root / "base.safetensors").write_bytes(demo_base())
    night.job.change(model="base.safetensors")
    plan = night.job.plan()["plan"]
    other_base(night.job)
    result = night.job.cli("extract", "--plan", plan, "--part", 0)
    assert result.status == 2 and "Plan again" in result.stderr


@pytest.mark.parametrize("point", ["image", "step"])
def test_a_base_that_is_replaced_during_a_run_trains_no_head(night, point):
    base = night.job.root / "base.safetensors"
    base.write_bytes(demo_base())
    night.job.change(model=base.name, train={"pack": 1})
    process = night.start(fault=Fault(point, 3, "hold"))
    night.wait_until_struck()
    base.unlink()
    other_base(night.job)
    night.let_go()
    result = process.wait()
    assert (result.status, night.releases()) == (2, ["000001"]) and str(base) in errors(result.stderr)[0]
    base.write_bytes(demo_base())
    night.recover(exactly=False)
