"""The default training finds a tag that shows in a few patches, and shares its passes without mixing up tags."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from jtp_dist import metrics
from jtp_dist.bench import workload
from jtp_dist.features.samples import Sample
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.recipes import recipes_of
from jtp_dist.manifest.settings import Tag
from jtp_dist.model.architecture import EPS
from jtp_dist.training.detector import detector_queries
from jtp_dist.training.pooled import PooledVectors
from jtp_dist.workspace.checkpoints import RESULT

EVEN, DETECTOR = ({"solve": True, "max_epochs": 0, "query": query} for query in ("even", "detector"))


def scenes(library, folder):
    """Every second image has one patch, of 64, that lies far out in one direction."""
    generator = torch.Generator().manual_seed(0)
    width = library.base.sizes.width
    shared, thing = torch.randn(2, width, generator=generator)
    keys = library.trainer().pool("fp32").keys
    images = workload.image_names(700)
    folder.mkdir()
    with ShardWriter(folder) as writer:
        for number, image in enumerate(images):
            x = torch.randn(64, width, generator=generator) + shared
            x[number % 64] += number % 2 * 12 * thing / thing.norm()
            x = x.bfloat16()
            key_scale = (torch.einsum("nw,hdw->nhd", x.float(), keys).square().mean(2) + EPS).rsqrt()
            writer.add(image, Sample(x.view(torch.uint16).numpy(), key_scale.numpy()), blank=False)
    return replace(library, store=FeatureStore(folder), images=images)


def test_the_detector_finds_a_small_thing_that_the_mean_hides(each_library, tmp_path):
    library = scenes(each_library, tmp_path / "cache")
    areas = {}
    for name, candidates in {"even": [EVEN], "both": [EVEN, DETECTOR]}.items():
        task = workload.task(tmp_path, name, library.images[:400], library.images[400:], candidates)
        assert library.trainer().train([task], lambda _: True) == {}
        validation = task.saved(RESULT).split("validation")
        areas[name] = metrics.area_under_curve(validation.logits, validation.labels)
    assert areas["both"] > areas["even"] + 0.05


def test_a_query_is_the_same_alone_in_a_pack_and_streamed(each_library, each_attention, tmp_path):
    tasks = [
        each_library.task(tmp_path, name, first, 120, candidates=[DETECTOR]) for name, first in (("a", 0), ("b", 51))
    ]

    def queries(tasks, budget):
        trainer = each_library.trainer(budget)
        features = trainer.features([image for task in tasks for image in task.images], "fp32")
        assert features.resident == (budget > 0)
        return torch.stack(detector_queries(tasks, PooledVectors(trainer.pool("fp32"), features)))

    alone = torch.cat([queries([task], 2**30) for task in tasks])
    for budget in (2**30, 0, 0):
        torch.testing.assert_close(queries(tasks, budget), alone, atol=0.01, rtol=0.01)


def test_labels_without_a_signal_are_not_reported_as_learnt(each_library, tmp_path):
    task = workload.task(tmp_path, "fox", each_library.images[:120], each_library.images[120:], [DETECTOR])
    assert each_library.trainer().train([task], lambda _: True) == {}
    assert task.saved(RESULT).candidate.solved_loss == pytest.approx(np.log(2), abs=0.05)


@pytest.mark.parametrize(
    ("settings", "epochs"),
    [
        ({}, [0, 0, 0]),
        ({"max_epochs": 0, "solve": True}, [0, 0, 0, 0]),
        ({"max_epochs": 7}, [0, 0, 0, 7]),
        ({"checkpoint_interval": 1}, [0, 0, 0, 20]),
        ({"lr": 0.1}, [20, 0, 0, 0, 20]),
    ],
)
def test_only_a_tag_that_speaks_of_steps_takes_any(settings, epochs):
    assert [recipe.max_epochs for recipe in recipes_of(Tag(name="fox", **settings))] == epochs
