"""The default training finds a tag that shows in a few patches, at the cost of its own images, in any pack."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from jtp_dist import metrics
from jtp_dist.bench import workload
from jtp_dist.errors import Stopped
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import download_sample
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.recipes import recipes_of
from jtp_dist.manifest.settings import Tag
from jtp_dist.model.architecture import EPS
from jtp_dist.training import fit
from jtp_dist.workspace.checkpoints import RESULT, LabelledImages

EVEN, DETECTOR = ({"solve": True, "max_epochs": 0, "query": query} for query in ("even", "detector"))
THINGS = 3


@pytest.fixture(scope="module")
def all_scenes(libraries, tmp_path_factory):
    return {name: Scenes(library, tmp_path_factory.mktemp("scenes")) for name, library in libraries.items()}


@pytest.fixture
def scenes(all_scenes):
    return all_scenes["jtp3"]


@pytest.fixture(params=["jtp3", "hydra35"])
def each_scenes(all_scenes, request):
    return all_scenes[request.param]


@pytest.fixture(autouse=True)
def small_draws(monkeypatch):
    monkeypatch.setattr("jtp_dist.training.task._DRAWN", 150)
    monkeypatch.setattr("jtp_dist.training.detector._NEGATIVES", 100)
    monkeypatch.setattr("jtp_dist.training.whitening._IMAGES", 400)
    monkeypatch.setattr("jtp_dist.training.screen._FEWEST_VALIDATING", 20)


class Scenes:
    """A cache of 8 bits. A tenth of the images have each thing: one patch, of 32, far out in its direction."""

    def __init__(self, library, folder, count=800):
        generator = torch.Generator().manual_seed(0)
        width = library.base.sizes.width
        shared, *things = torch.randn(1 + THINGS, width, generator=generator)
        keys = library.scorer().pool("fp32").keys
        self.images = [
            torch.randint(256, (16,), generator=generator).byte().numpy().tobytes().hex() for _ in range(count)
        ]
        self.labels = (torch.rand(THINGS, count, generator=generator) < 0.1).byte().numpy()
        with ShardWriter(folder, 8) as writer:
            for image, shown in zip(self.images, self.labels.T, strict=True):
                x = torch.randn(32, width, generator=generator) + shared
                for number in np.flatnonzero(shown):
                    x[number] += 12 * things[number] / things[number].norm()
                x = x.bfloat16()
                key_scale = (torch.einsum("nw,hdw->nhd", x.float(), keys).square().mean(2) + EPS).rsqrt()
                writer.add(image, download_sample(x, key_scale, 8), blank=False)
        self.library = replace(library, store=FeatureStore(folder, bits=8), images=self.images)

    def task(self, folder, thing=0, **settings):
        """A default tag, which validates on the last quarter."""
        images = LabelledImages(self.images, self.labels[thing])
        trains = np.arange(len(self.images)) < 600
        task = workload.task(folder, f"thing{thing}", [], [])
        tag = Tag(name=task.tag.name, **{"precision": "fp32"} | settings)
        return replace(
            task, tag=tag, recipes=recipes_of(tag), train=images.where(trains), validation=images.where(~trains)
        )

    def train(self, tasks, budget=2**30):
        assert self.library.trainer(budget).train(tasks, lambda _: True) == {}
        return [task.saved(RESULT) for task in tasks]


def test_the_detector_finds_a_small_thing_that_the_mean_hides(each_scenes, each_attention, tmp_path):
    (result,) = each_scenes.train([each_scenes.task(tmp_path)])
    even, *detectors = (candidate.solved_loss for candidate in result.record.candidates)
    assert result.candidate.start.startswith("detector") and min(detectors) < 0.9 * even


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_head_is_the_same_alone_in_a_pack_and_on_more_threads(each_scenes, each_attention, precision, tmp_path):
    def tasks(folder):
        return [each_scenes.task(tmp_path / folder, thing, precision=precision) for thing in range(THINGS)]

    (alone,) = each_scenes.train(tasks("alone")[1:2], budget=2**20)
    torch.set_num_threads(2)
    try:
        _, packed, _ = each_scenes.train(tasks("pack"))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert alone.record.chosen == packed.record.chosen
    for split in ("validation", "calibration"):
        one, other = alone.split(split), packed.split(split)
        both = (one.weights > 0) & (other.weights > 0)
        assert both.sum() >= len(one.drawn.images) - 2
        np.testing.assert_allclose(one.logits[both], other.logits[both], rtol=0.03, atol=0.03)


def test_a_pack_reads_the_sample_to_screen_it_and_what_was_drawn_once_more(scenes, tmp_path, monkeypatch):
    trainer = scenes.library.trainer()
    assert trainer.train([scenes.task(tmp_path / "before")], lambda _: True) == {}  # It makes the whitening.
    reads, read = Counter(), scenes.library.store.read
    monkeypatch.setattr(scenes.library.store, "read", lambda image: reads.update([image]) or read(image))
    assert trainer.train([scenes.task(tmp_path, thing) for thing in range(THINGS)], lambda _: True) == {}
    beyond_the_detectors = [
        image for image, shown in zip(scenes.images[350:600], scenes.labels.T[350:600], strict=True) if not shown.any()
    ]
    counts = Counter(reads[image] for image in beyond_the_detectors)
    assert counts.keys() == {1, 2} and counts[1] > counts[2]


def test_the_drawn_images_give_the_metrics_of_all(scenes, tmp_path, monkeypatch):
    (drawn,) = scenes.train([scenes.task(tmp_path / "drawn")])
    monkeypatch.setattr("jtp_dist.training.task._DRAWN", 10**6)
    (whole,) = scenes.train([scenes.task(tmp_path / "whole")])
    assert len(drawn.calibration.drawn.images) < 270 and len(whole.calibration.drawn.images) == 800
    assert drawn.calibration.drawn.counts == whole.calibration.counts
    found, wanted = (
        metrics.average_precision(own.calibration.logits, own.calibration.labels) for own in (drawn, whole)
    )
    assert found == pytest.approx(wanted, abs=0.05)


def test_the_stored_validation_logits_are_the_exported_heads(each_scenes, each_attention, tmp_path):
    (result,) = each_scenes.train([each_scenes.task(tmp_path, precision="bf16")])
    scorer, validation = each_scenes.library.scorer(), result.split("validation").drawn
    wanted = scorer.logits(scorer.upload([result.head]), each_scenes.library.store, validation.images)[:, 0]
    np.testing.assert_allclose(validation.logits, wanted, atol=1e-3)


def test_a_pack_that_is_stopped_after_the_screen_goes_on_from_there(scenes, tmp_path, monkeypatch):
    def stop(*_):
        raise Stopped("a test")

    (wanted,) = scenes.train([scenes.task(tmp_path / "whole")])
    task = scenes.task(tmp_path / "cut")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(fit, "pooled_vectors", stop)
        scenes.train([task])
    monkeypatch.setattr("jtp_dist.training.detector.logistic_direction", lambda *_: pytest.fail("it detected again"))
    np.testing.assert_equal(scenes.train([task])[0].arrays, wanted.arrays)
    assert [path.name for path in task.folder.iterdir()] == [RESULT]


def test_images_that_somebody_chose_are_all_learnt_from_and_calibrate_nothing(scenes, tmp_path, monkeypatch):
    task = scenes.task(tmp_path)
    chosen = task.train.where(task.train.labels == 0).images[-200:]
    learnt, solve = [], fit.solve_heads
    monkeypatch.setattr(fit, "solve_heads", lambda problems: learnt.extend(problems) or solve(problems))
    (result,) = scenes.train([replace(task, unfair=frozenset(chosen))])
    weights = dict(zip(learnt[0].draw.images.images, learnt[0].draw.images.weights.tolist(), strict=True))
    assert {weights[image] for image in chosen} == {1} and not set(chosen) & set(result.calibration.images)
    assert result.calibration.counts.positive + result.calibration.counts.negative == 600


def test_a_head_without_a_solve_is_validated_on_every_image(scenes, tmp_path):
    (result,) = scenes.train([scenes.task(tmp_path, max_epochs=1)])
    assert result.record.candidates[0].steps and len(result.split("validation").drawn.images) == 200


def test_labels_without_a_signal_are_not_reported_as_learnt(each_library, tmp_path):
    task = workload.task(tmp_path, "fox", each_library.images[:120], each_library.images[120:], [DETECTOR])
    assert each_library.trainer().train([task], lambda _: True) == {}
    assert task.saved(RESULT).candidate.solved_loss == pytest.approx(np.log(2), abs=0.05)


def test_a_resume_from_a_solved_head_keeps_it_until_an_epoch_beats_it(each_scenes, tmp_path):
    first = each_scenes.task(tmp_path / "first")
    (solved,) = each_scenes.train([first])
    path = first.folder / RESULT
    settings = {"init_from_file": path, "resume": True, "candidates": (), "max_epochs": 1, "lr": 3.0, "warmup_steps": 0}
    resumed = replace(each_scenes.task(tmp_path / "resumed", **settings), start_files={str(path): hash_file(path)})
    (result,) = each_scenes.train([resumed])
    assert [epoch.epoch for epoch in result.candidate.history] == [0, 1]
    assert np.array_equal(result.head, solved.head)
