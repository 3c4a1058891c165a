"""A tag takes steps if it writes a recipe, and no setting is ignored in silence."""

import pytest

from jtp_dist.manifest.recipes import recipes_of, unused_settings
from jtp_dist.manifest.settings import Recipe, Tag
from tests.support import Job


@pytest.mark.parametrize(
    ("settings", "epochs"),
    [
        ({}, [0, 0, 0]),
        ({"batch": 8, "seed": 1}, [0, 0, 0]),
        ({"max_epochs": 0, "solve": True}, [0, 0, 0, 0]),
        ({"max_epochs": 20}, [20, 0, 0, 0]),
        ({"max_epochs": 200}, [200, 0, 0, 0]),
        ({"lr": 0.1}, [20, 0, 0, 0]),
        ({"candidates": []}, [20]),
    ],
)
def test_a_tag_that_writes_a_key_of_the_recipe_also_tries_that_recipe(settings, epochs):
    assert [recipe.max_epochs for recipe in recipes_of(Tag(name="fox", **settings))] == epochs


def test_the_recipe_is_tried_as_it_is_written():
    assert recipes_of(Tag(name="fox", patience=2))[0] == Recipe(patience=2)


@pytest.mark.parametrize(
    ("settings", "unused"),
    [
        ({"batch": 8, "checkpoint_interval": 1}, "batch or checkpoint_interval"),
        ({"max_epochs": 0, "solve": True, "patience": 1}, "patience"),
        ({"penalty": 1}, "penalty"),
        ({"sharpness": 2}, "sharpness"),
        ({"decay_fraction": 0.5}, "decay_fraction"),
        ({"optimizer": "adamw", "beta1_c": 3}, "beta1_c"),
        ({"query": "even", "init_from_rank": 1}, "query"),
        ({"resume": True, "lr": 1}, "resume"),
        ({"candidates": [{"penalty": 1}]}, "penalty"),
    ],
)
def test_a_setting_that_no_recipe_uses_is_named(settings, unused):
    assert [warning.split(",")[0] for warning in unused_settings(Tag(name="fox", **settings))] == [
        f"nothing uses {unused}"
    ]


@pytest.mark.parametrize("settings", [{}, {"batch": 32, "lr": 1}, {"penalty": 1, "candidates": [{"solve": True}]}])
def test_settings_that_are_used_get_no_warning(settings):
    assert unused_settings(Tag(name="fox", **settings)) == []


def test_a_small_batch_refuses_only_a_tag_that_takes_steps(tmp_path):
    tags = ["stripes", {"name": "red_circle", "max_epochs": 20}]
    plan = Job(tmp_path, 200, tags=tags, defaults={"batch": 8}).plan()
    assert {name: tag["action"] for name, tag in plan["tags"].items()} == {"stripes": "train", "red_circle": "refuse"}
    assert plan["warnings"] == ["stripes: nothing uses batch, since no recipe of the tag takes steps"]


def test_a_start_from_a_file_counts_as_having_seen_the_labels():
    assert Recipe(init_from_file="earlier.safetensors").start_sees_labels
    assert not Recipe(init_from_tag="wolf").start_sees_labels


def test_a_recipe_that_too_few_images_cannot_validate_is_not_dropped_in_silence(tmp_path):
    tags = [{"name": "stripes", "lr": 0.01}, {"name": "red_circle", "query": "seeking", "solve": True, "max_epochs": 0}]
    warnings = Job(tmp_path, 50, tags=[*tags, "blue_square"], defaults={"force": True}).plan()["warnings"]
    assert sorted(warning.split(",")[0] for warning in warnings) == [
        f"{name}: its own recipe is not tried" for name in ("red_circle", "stripes")
    ]
