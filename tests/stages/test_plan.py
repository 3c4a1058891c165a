import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.features.costs import balance
from jtp_dist.manifest.recipes import recipes_of
from jtp_dist.manifest.settings import Recipe, Tag
from jtp_dist.stages.checks import refusal
from jtp_dist.workspace.checkpoints import Counts
from tests.support import DEFAULTS, FIXTURES, cli

CASES = sorted(path.parent.name for path in (FIXTURES / "inputs").glob("*/expected.json"))


@pytest.mark.parametrize("case", CASES)
def test_awkward_inputs_give_the_expected_plan(tmp_path, case):
    folder = shutil.copytree(FIXTURES / "inputs" / case, tmp_path / case)
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    result = cli("plan", folder / "tags.yaml", "--json")
    if "error" in expected:
        assert result.status == 2
        assert expected["error"] in result.stderr
        return
    assert expected == {
        name: {kind: tag["train"][kind] + tag["validation"][kind] for kind in ("positive", "negative")}
        for name, tag in result.json["tags"].items()
    }


def test_the_disk_estimate_is_close(job):
    wanted = job.plan()["disk_bytes"]
    job.run("--no-train")
    assert sum(p.stat().st_size for p in job.workspace.glob("cache/*/*/*")) == pytest.approx(wanted, rel=0.15)
    assert job.plan()["disk_bytes"] == 0


def test_an_unknown_built_in_tag_refuses_only_its_own_tag(job):
    job.change(tags=["stripes", {"name": "red_circle", "init_from_tag": "randon_1"}])
    tags = job.plan()["tags"]
    assert [tag["action"] for tag in tags.values()] == ["train", "refuse"]
    assert "random_1" in tags["red_circle"]["why"]


def test_settings_that_do_not_affect_the_weights_train_nothing(job):
    job.run()
    same = {"checkpoint_interval": 1, "validation_thresholds": 9, "category": "meta"}
    job.change(defaults=DEFAULTS | same, train={"pack": 1})
    assert {tag["action"] for tag in job.plan()["tags"].values()} == {"keep"}
    job.change(defaults=DEFAULTS | {"lr": 0.01})
    assert {tag["why"] for tag in job.plan()["tags"].values()} == {"its settings changed (lr)"}


@pytest.mark.parametrize(
    ("train", "validation", "settings", "words"),
    [
        ((50, 50), (20, 20), {}, None),
        ((49, 50), (20, 20), {}, "99 training images"),
        ((50, 50), (19, 20), {}, "39 validation images"),
        ((50, 201), (20, 20), {}, "ratio"),
        ((151, 100), (20, 20), {}, "ratio"),
        ((50, 500), (20, 20), {"negatives_per_positive": 10}, None),
        ((200, 100), (20, 20), {"negatives_per_positive": 0.5}, None),
        ((50, 50), (20, 20), {"batch": 4, "accumulate": 3, "max_epochs": 1}, "accumulate"),
        ((50, 50), (20, 20), {"batch": 4, "accumulate": 4, "max_epochs": 1}, None),
        ((50, 50), (20, 20), {"batch": 4, "accumulate": 3}, None),
        ((8, 8), (1, 1), {"force": True, "max_epochs": 1}, None),
        ((7, 8), (1, 1), {"force": True, "max_epochs": 1}, "one step"),
        ((7, 8), (1, 1), {"force": True}, None),
        ((50, 5000), (20, 500), {"library_negatives": 5000}, None),
        ((33, 5000), (20, 500), {"library_negatives": 5000}, "99 training images"),
        ((12, 5000), (0, 500), {"library_negatives": 5000, "force": True}, None),
        ((2, 5000), (0, 500), {"library_negatives": 5000, "force": True}, "only 2 positive"),
        ((0, 80), (5, 20), {"force": True}, "needed for validation"),
    ],
)
def test_the_sanity_limits(train, validation, settings, words):
    split = SimpleNamespace(capped=False, suggestions=[])
    counts = (Counts(positive=yes, negative=no) for yes, no in (train, validation))
    reason = refusal(Tag(name="a", **{"library_negatives": 0} | settings), split, *counts, force=False)
    assert words in reason if words else reason is None


@given(st.lists(st.integers(1, 10_000), max_size=80), st.integers(1, 20))
def test_no_part_exceeds_the_lightest_by_more_than_one_item(costs, parts):
    loads = np.bincount(balance(np.array(costs), parts), costs, parts)
    assert loads.sum() == sum(costs)
    assert loads.max() - loads.min() <= max(costs, default=0)


def test_a_recipe_that_the_user_wrote_is_always_the_first_candidate():
    written = Recipe(lr=0.5, init_from_tag="wolf")
    tag = Tag(name="a", lr=0.5, init_from_tag="wolf")
    assert recipes_of(tag)[0] == written
    assert [recipe for recipe in recipes_of(tag) if recipe.init_from_tag or recipe.max_epochs] == [written]
    assert recipes_of(tag.model_copy(update={"candidates": ()})) == [written]
    own = (Recipe(lr=1e-4), Recipe(lr=0.5), Recipe(init_from_rank=2))
    assert recipes_of(tag.model_copy(update={"candidates": own})) == [
        written,
        Recipe(init_from_tag="wolf"),
        Recipe(lr=0.5, init_from_rank=2),
    ]


def test_plan_shows_how_a_caption_is_read_and_names_what_is_skipped(job):
    (job.pictures / "clip.mp4").write_bytes(b"a film")
    brief, listed = (job.cli("plan", *words).stdout for words in ([], ["--skipped"]))
    assert "How labels are read" in brief and 'gives "drawing"' in brief
    assert "clip.mp4" not in brief and "\n  clip.mp4\n" in listed
    assert [(row["source"], row["name"]) for row in job.plan("--skipped")["skipped"]] == [
        (str(job.pictures), "clip.mp4")
    ]


def test_plan_counts_the_images_without_labels(job):
    assert "without labels" not in job.cli("plan").stdout
    job.add(1000, ["stripes"]).with_suffix(".txt").unlink()
    assert "Image files without labels: 1," in job.cli("plan").stdout
