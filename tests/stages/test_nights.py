"""A growing library: what is trained again, which labels are refused, and what the report says of it."""

import json
import random

import pytest

from jtp_dist.maintenance import rollback
from tests.stages.nights import SETTINGS, UNCHANGED
from tests.support import FIXTURES, TAGS, cli, statuses


@pytest.fixture
def job(later_night):
    return later_night


def shuffled(rows, share=1.0, seed=0):
    chance = random.Random(seed)
    places = chance.sample(range(len(rows)), round(share * len(rows)))
    labels = dict(zip(places, chance.sample(places, len(places)), strict=True))
    return [(path, rows[labels.get(place, place)][1]) for place, (path, _) in enumerate(rows)]


def test_unrelated_images_train_nothing_until_a_twentieth_of_the_sample_is_new(job):
    job.grow(range(1000, 1005), [])
    report = job.run()
    assert (statuses(report), report["images"]["extracted"]) == (UNCHANGED, 5)
    assert job.why("--retrain") == job.why("--set", "defaults.retrain_after=0") == dict.fromkeys(TAGS, "+5 negatives")
    job.grow(range(1005, 1100), [])
    assert job.why() == dict.fromkeys(TAGS, "+100 negatives")


def test_changes_wait_and_add_up_and_the_reason_counts_them(job):
    job.change(defaults=job.settings["defaults"] | {"retrain_after": 0.05})
    job.grow([1000], ["stripes"])
    tag = job.run()["tags"]["stripes"]
    assert (tag["status"], tag["waiting"]) == ("unchanged", 1)
    job.grow([1001, 1002], ["stripes"])
    rows = job.rows()
    next(tags for _, tags in rows if "stripes" in tags).remove("stripes")
    job.write(rows)
    report = job.run()
    assert statuses(report) == UNCHANGED | {"stripes": "promoted"}
    tag = report["tags"]["stripes"]
    assert (tag["why"], tag["waiting"], tag["head_release"]) == ("+3 positives, 1 corrected", 0, 3)
    assert [entry["release"] for entry in tag["history"]] == [1, 3]
    assert report["tags"]["red_circle"]["head_release"] == 1


def test_a_changed_setting_is_named(job):
    assert set(job.why("--set", "defaults.seed=5").values()) == {"its settings changed (seed)"}
    assert job.why("--set", "tags.stripes.max_positives=40") == {"stripes": "its settings changed (max_positives)"}
    assert job.why("--set", "tags.stripes.max_positives=4000") == {}


def test_one_image_in_a_folder_trains_its_tag(job):
    folder = job.root / "chosen" / "stripes" / "negative"
    folder.mkdir(parents=True)
    job.add(1000, []).rename(folder / "one.png")
    job.change(sources=[*job.settings["sources"], {"kind": "folders", "path": "chosen"}])
    assert job.why() == {"stripes": "+1 negative"}


BREAKAGES = {
    "shifted": lambda rows: [(path, rows[place - 1][1]) for place, (path, _) in enumerate(rows)],
    "shuffled": shuffled,
    "cut to 40%": lambda rows: rows[:120],
    "cut to 65%": lambda rows: rows[:195],
    "emptied": lambda rows: [(path, tags * (place % 4 == 0)) for place, (path, tags) in enumerate(rows)],
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_broken_labels_leave_the_heads_and_the_cache_alone_until_they_are_repaired(job, breakage):
    rows, heads = job.rows(), job.extensions()
    job.write(BREAKAGES[breakage](rows))
    for _ in range(2):
        result = job.cli("run")
        assert result.status in (1, 2) and job.extensions() == heads
        assert "labels look broken" in result.stdout or "has labels for" in result.stderr
    assert job.cli("prune", "--yes", "--keep", 1).status == 0
    job.write(rows)
    report = job.run()
    assert (statuses(report), report["images"]["extracted"]) == (UNCHANGED, 0)


@pytest.mark.parametrize(
    ("breakage", "flag"),
    [("shuffled", "--accept-labels"), ("cut to 40%", "--accept-labels"), ("cut to 40%", "--allow-shrink")],
)
def test_labels_are_accepted_once(job, breakage, flag):
    job.write(BREAKAGES[breakage](job.rows()))
    assert set(statuses(job.run(flag)).values()) <= {"promoted", "held", "weak"}
    assert job.why() == {} and set(statuses(job.run()).values()) <= {"unchanged", "weak"}


def test_a_new_tag_is_not_trained_on_labels_that_are_broken_for_the_others(job):
    job.write(shuffled(job.rows()))
    job.change(tags=[*TAGS, {"name": "lines", "positive": "stripes"}])
    assert "3 of the 3 tags" in job.run(status=1)["tags"]["lines"]["reason"]


def test_noise_that_grows_a_little_each_night_is_caught_on_the_way(job):
    actions = []
    for night in range(8):
        job.write(shuffled(job.rows(), 0.05, seed=night))
        actions.append(set(statuses(job.cli("run", "--json").json).values()))
    assert "failed" not in actions[0] and actions[4:] == [{"failed"}] * 4
    assert min(tag["cti"] for tag in job.report()["tags"].values()) > 0.7


def test_a_redefined_tag_and_a_batch_of_honest_corrections_pass(job):
    rows = job.rows()
    job.write(shuffled(rows, 0.3))
    job.run("--accept-labels", "--set", "defaults.gate=false")
    job.write(rows)
    job.change(tags=[{"name": "red_circle", "positive": "stripes"}, "blue_square", "stripes"])
    report = job.run()
    assert statuses(report) == dict.fromkeys(TAGS, "promoted")
    assert report["tags"]["red_circle"]["why"] == "its settings changed (positive)"


def test_broken_labels_do_not_slip_in_with_another_base(job):
    heads = job.extensions()
    job.write(shuffled(job.rows()))
    job.change(model=str(FIXTURES / "reference" / "hydra35" / "base.safetensors"))
    assert [job.cli("run").status for _ in range(2)] == [2, 2] and job.extensions() == heads


def test_a_library_that_dwindles_is_compared_with_its_largest_size(job):
    for count, status in ((180, 0), (105, 2)):
        for path, _ in job.rows()[count:]:
            (job.pictures / path).unlink()
        job.write(job.rows()[:count])
        result = job.cli("run")
        assert result.status == status
    assert "has 105 images, and had 300" in result.stderr
    assert job.cli("run", "--allow-shrink").status == job.cli("run").status == 0


def test_positives_that_get_an_ignored_label_have_not_lost_their_own(job):
    job.change(tags=[{"name": "stripes", "ignore": "blurry", "gate": False}])
    job.run()
    rows = job.rows()
    for tags in [tags for _, tags in rows if "stripes" in tags][:25]:
        tags.append("blurry")
    job.write(rows)
    assert job.why() == {"stripes": "-25 positives"}


def test_labels_that_were_accepted_by_mistake_can_be_repaired_after_a_rollback(job):
    rows, heads = job.rows(), job.extensions()
    job.write(shuffled(rows))
    job.run("--accept-labels", "--set", "defaults.gate=false")
    assert job.cli("rollback").status == 0
    job.write(rows)
    job.run()
    assert job.extensions() == heads


def test_unpinning_a_head_of_an_earlier_definition_is_no_broken_label(job):
    redefined = {"name": "stripes", "positive": "red_circle"}
    for tag in (redefined, redefined | {"pin": 1}, redefined):
        job.change(tags=[tag])
        assert statuses(job.run()) == {"stripes": "promoted"}


def second_heads(job):
    first = job.extensions()
    job.change(defaults=SETTINGS | {"seed": 1, "gate": False})
    job.run()
    assert job.extensions()["stripes"] != first["stripes"]
    return first


def test_a_pin_holds_a_head_whatever_changes_until_it_is_removed(job):
    first = second_heads(job)
    job.change(tags=[{"name": "stripes", "pin": 1}])
    assert "pinned" in job.cli("run").stdout.splitlines()[1]
    job.grow(range(1000, 1030), ["stripes"])
    assert job.cli("prune", "--yes", "--keep", 1).status == 0
    tag = job.run("--retrain")["tags"]["stripes"]
    assert (tag["status"], tag["standing"], tag["head_release"]) == ("unchanged", "pinned", 1)
    assert job.extensions()["stripes"] == first["stripes"] and job.cli("verify").status == 0
    assert "no release 9" in job.run("--set", "tags.stripes.pin=9", status=1)["tags"]["stripes"]["reason"]
    job.change(tags=["stripes"])
    tag = job.run()["tags"]["stripes"]
    assert (tag["status"], tag["standing"], tag["why"]) == ("promoted", "newest", "it is no longer pinned")


def test_a_rollback_outlasts_growth_and_says_so_every_night(job):
    first = second_heads(job)
    assert "restored" in job.cli("rollback").stdout.splitlines()[1]
    job.grow([1000], TAGS)
    assert "stripes: from release 1; rolled back to release 1" in job.cli("run").stdout
    assert job.extensions() == first and job.report()["tags"]["stripes"]["standing"] == "restored"


def test_a_hold_outlasts_growth_and_says_so_every_night(job):
    job.change(tags=["stripes"], defaults=SETTINGS | {"solve": False, "max_epochs": 1, "lr": 1e-7})
    assert statuses(job.run()) == {"stripes": "held"}
    job.grow([1000], [])
    tag = job.run()["tags"]["stripes"]
    assert (tag["status"], tag["standing"], tag["head_release"]) == ("unchanged", "held", 1)
    assert tag["head_reason"].startswith("a newer head was held back: by the labels that were last accepted")


def test_repeating_a_rollback_that_was_killed_after_it_published_does_not_undo_it(job, monkeypatch):
    first, publish = second_heads(job), rollback.publish

    def publish_and_die(*arguments):
        publish(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(rollback, "publish", publish_and_die)
        assert job.cli("rollback").status == 3
    assert job.cli("rollback", "--json").json["release"] == 3 and job.extensions() == first
    assert job.cli("rollback").status == 0 and job.extensions() != first


def test_a_head_that_will_stop_being_served_is_named_with_the_likely_slip(job):
    job.change(tags=["red_circle", "blue_square", "stripse"])
    result = job.cli("plan")
    assert "Will no longer be served:\n  stripes" in result.stdout and 'Is "stripse" a slip' in result.stderr
    assert "No longer served:\n  stripes" in job.cli("run").stdout


@pytest.mark.parametrize(
    ("setting", "quiet"),
    [("defaults.retrain_after=0.1", True), ("tags.stripes.category=meta", False), ("tags.stripes.pin=9", False)],
)
def test_only_a_night_without_failures_or_new_metadata_is_titled_no_changes(job, setting, quiet):
    cli(job.manifest, "--set", setting)
    assert ("<h1>No changes" in (job.current / "report.html").read_text()) == quiet
    assert json.loads((job.current / "report.json").read_text())["release"] == 2
