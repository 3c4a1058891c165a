"""Tags by rule."""

import pytest

from jtp_dist.errors import InputError
from jtp_dist.manifest.load import load_manifest
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease, listed_tags
from tests.stages.nights import UNCHANGED
from tests.support import TAGS, statuses


@pytest.fixture
def job(later_night):
    return later_night


def count(job, label):
    return sum(label in tags for _, tags in job.rows())


def relabel(job, **having):
    """Give each label to so many of the first images."""
    rows = enumerate(job.rows())
    job.write([(path, [*tags, *(name for name in having if at < having[name])]) for at, (path, tags) in rows])


def test_a_name_wins_over_a_rule_and_an_earlier_rule_over_a_later_one(job):
    relabel(job, **{"Big_(Artist)": 30, "small_(artist)": 20, "tiny_(artist)": 19, "x_request": 30, "a\\b": 30})
    job.change(
        tags=[
            {"match": "* (artist)", "min_images": 30, "category": "artist"},
            {"match": "*", "min_images": 20, "exclude": ["*_request"], "category": "lore", "seed": 5},
            {"name": "Stripes", "category": "meta"},
        ]
    )
    plan = job.plan()
    assert list(plan["tags"]) == ["Stripes", "big_(artist)", "blue_square", "red_circle", "small_(artist)"]
    assert plan["joined"] == ["big_(artist)", "small_(artist)"]
    assert "1 labels that fit a rule cannot be tags" in plan["warnings"][0]
    job.run("--tags", "big_(artist)")
    manifest = load_manifest(job.manifest)
    release = StoredRelease.require(Workspace.of(manifest))
    categories = [tag.category for tag in listed_tags(manifest, release).values()]
    assert categories == [tag.category for tag in release.state.listed.values()] == ["meta", "artist", *["lore"] * 3]


def test_a_rule_without_a_category_takes_it_from_the_list_of_tags(job):
    table = job.manifest.parent / "tags.csv"
    table.write_text("id,name,category\n1,stripes,5\n2,red_circle,4\n3,blue_square,0\n")
    job.change(categories="tags.csv", tags=[{"match": "red*", "category": "lore"}, {"match": ["blue*", "stripes"]}])
    job.run()
    listed = StoredRelease.require(Workspace.of(load_manifest(job.manifest))).state.listed
    categories = {name: tag.category for name, tag in listed.items()}
    assert categories == {"blue_square": "general", "red_circle": "lore", "stripes": "species"}


def test_a_rules_tags_imply_the_nearest_tags_that_a_client_has_and_never_in_a_cycle(job):
    pairs = ["red_circle,round", "round,random_1", "round,blue_square", "blue_square,stripes", "stripes,unknown"]
    (job.root / "implications.csv").write_text("\n".join(["antecedent,consequent", *pairs]))
    named = {"name": "Stripes", "implies": ["blue_square"]}
    job.change(implications="implications.csv", tags=[named, {"match": ["red*", "blue*"], "implies": ["random_2"]}])
    job.run("--accept-labels")
    listed = StoredRelease.require(Workspace.of(load_manifest(job.manifest))).state.listed
    assert listed["red_circle"].implies == ("random_2", "blue_square", "random_1")
    assert listed["blue_square"].implies == ("random_2",)
    # What the table added is no difference between the manifest and the release, and what the rule adds is one.
    image = job.pictures / "0001.png"
    assert "differ in" not in job.cli("predict", image).stderr
    assert "differ in: implies" in job.cli("predict", image, "--set", "tags.1.implies=random_3").stderr


def test_a_tag_joins_at_the_line_stays_just_under_it_and_then_leaves(job):
    job.grow(range(1000, 1040), ["stripes"])
    line = count(job, "stripes") + 1
    job.change(tags=["red_circle", "blue_square", {"match": "s*", "min_images": line}])
    assert job.plan()["removed"] == ["stripes"]
    job.grow([1040], ["stripes"])
    assert job.run()["tags"]["stripes"]["status"] == "promoted"
    for number in range(1000, 1003):
        (job.pictures / f"{number}.png").unlink()
    assert statuses(job.run()) == UNCHANGED | {"stripes": "promoted"}
    assert "stripes" in job.plan("--set", f"tags.2.min_images={line + 1}")["left"]
    for number in range(1003, 1040):
        (job.pictures / f"{number}.png").unlink()
    assert job.plan("--tags", "red_circle")["left"] == {}
    assert f"stripes: it has {line - 40} images, under 80% of min_images ({line})" in job.cli("plan").stdout
    assert job.run()["removed"] == ["stripes"]


def test_broken_labels_do_not_take_a_head_away(job):
    job.change(tags=[{"match": "*", "min_images": 40, "exclude": "drawing"}])
    assert statuses(job.run()) == UNCHANGED  # The same settings by rule are the same tag.
    job.write([(path, [tag for tag in tags if tag != "stripes"]) for path, tags in job.rows()])
    report = job.run(status=1)
    assert "its labels look broken" in report["tags"]["stripes"]["reason"] and set(job.extensions()) == set(TAGS)
    assert list(job.plan("--accept-labels")["left"]) == ["stripes"]


def test_the_bases_own_tags_need_built_in(job):
    known = "random_1"
    relabel(job, **{known: 30})
    job.change(tags=[{"match": known}])
    result = job.cli("plan")
    assert (result.status, 'Set "built_in: true"' in result.stderr) == (2, True)
    assert list(job.plan("--set", "tags.0.built_in=true")["tags"]) == [known]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{min_images: 5}", 'a rule needs "match"'),
        ("{name: fox, min_images: 5}", '"min_images" belongs in a rule'),
        ("{match: a, min_image: 5}", 'did you mean "min_images"'),
        ("{match: *}", "single quotes"),
        ("{match: 'character:*'}", 'without the prefix "character:"'),
    ],
)
def test_a_faulty_rule_is_named_with_its_line(tmp_path, entry, message):
    (tmp_path / "tags.yaml").write_text(f"model: builtin:demo\nsources: [{{kind: demo}}]\ntags:\n  - {entry}\n")
    with pytest.raises(InputError, match=r"tags\.yaml:4") as raised:
        load_manifest(tmp_path / "tags.yaml")
    assert message in str(raised.value)


def test_rules_that_take_too_many_labels_are_refused_with_a_line_that_fits(job, monkeypatch):
    monkeypatch.setattr("jtp_dist.stages.rules.MAX_TAGS", 3)
    relabel(job, a1=4, a2=7, a3=9, a4=30)
    job.change(tags=["stripes", {"match": "a*"}])
    result = job.cli("plan")
    assert (result.status, "take 4 labels" in result.stderr, "min_images to 8 or" in result.stderr) == (2, True, True)
    assert list(job.plan("--set", "tags.1.min_images=8")["tags"]) == ["stripes", "a3", "a4"]


def test_a_plan_of_very_many_tags_is_printed_in_short(job):
    relabel(job, **{f"a{number}": 1 for number in range(300)})
    job.change(tags=[{"match": ["a*", "stripes"]}])
    printed = job.cli("plan").stdout
    assert len(printed.splitlines()) < 300 and "\nstripes " in printed and "and 101 more" in printed
