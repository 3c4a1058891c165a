"""Where candidates start, and which one is kept."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from jtp_dist import metrics
from jtp_dist.manifest.settings import Recipe
from jtp_dist.training.choice import choose
from jtp_dist.training.optim import SERVED
from jtp_dist.training.starts import start_run
from jtp_dist.workspace.checkpoints import Epoch


class Bench:
    """A tag whose labels are what the base's last built-in tag says."""

    def __init__(self, library, folder):
        trainer = library.trainer()
        self.pool = trainer.pool("fp32")
        self.features = trainer.features(library.images, "fp32")
        self.teacher = self.pool.weights.built_in_heads[-1].float()
        self.task = library.task(folder, count=192)
        cut = np.median(self.logits(self.teacher, library.images))
        sides = {name: getattr(self.task, name) for name in ("train", "validation")}
        labels = {name: (self.logits(self.teacher, side.images) > cut).astype(np.uint8) for name, side in sides.items()}
        self.task = replace(self.task, **{name: replace(side, labels=labels[name]) for name, side in sides.items()})

    def logits(self, head, images):
        return self.features.logits(self.pool, head[None], images)[:, 0].numpy()

    def start(self, *recipes):
        run = start_run(replace(self.task, recipes=[Recipe(**each) for each in recipes]), self.pool, self.features)
        return run, self.pool.exported(run.state.weights[:, SERVED])


@pytest.mark.parametrize("most_folded", [0, 32])
def test_a_built_in_tag_is_found_by_name_or_by_how_it_ranks_the_images(
    each_library, tmp_path, monkeypatch, most_folded
):
    monkeypatch.setattr("jtp_dist.training.starts._MOST_FOLDED", most_folded)
    monkeypatch.setattr("jtp_dist.training.starts._FOLDED_AT_ONCE", 3)
    bench, name = Bench(each_library, tmp_path), each_library.base.labels[-1]
    run, heads = bench.start({"init_from_tag": name}, {"init_from_rank": 1}, {"init_from_rank": 2})
    assert [candidate.start == f"from the tag {name}" for candidate in run.candidates] == [True, True, False]
    assert torch.equal(heads[0], bench.pool.exported(bench.teacher)) and torch.equal(heads[0], heads[1])


def test_a_solved_start_is_a_result_before_any_step(each_library, tmp_path):
    bench = Bench(each_library, tmp_path)
    run, heads = bench.start({}, {"init_from_rank": 1, "solve": True}, {"solve": True})
    assert [len(candidate.history) for candidate in run.candidates] == [0, 1, 1]
    assert torch.equal(heads[0, 0], heads[2, 0])  # The solve leaves the query alone.
    train = bench.task.train
    losses = [metrics.losses(bench.logits(head, train.images), train.labels).mean() for head in heads]
    assert losses[1] < 0.45 < losses[0]
    assert run.candidates[1].solved_loss < run.candidates[2].solved_loss  # The right query shows in cross-validation.


def test_an_image_of_one_patch_pools_alike_under_any_query(each_library):
    trainer = each_library.trainer()
    pool = trainer.pool("fp32")
    batch = trainer.features(each_library.images[:3], "fp32").batch(torch.tensor([[0, 1, 2], [1, 1, 1]]))
    queries = torch.randn(1, 1, each_library.base.sizes.pooled, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(pool.pooled_single_patch(batch.mean()[:, 0]), pool.pooled(queries, batch)[0, :, 0])


@pytest.mark.parametrize(("better_on", "chosen"), [(1, 1), (40, 0)])
def test_a_lucky_image_does_not_unseat_the_favourite_and_a_steady_gain_does(library, tmp_path, better_on, chosen):
    bench = Bench(library, tmp_path)
    run, _ = bench.start({}, {})
    labels = np.arange(40, dtype=np.uint8) % 2
    run.task = replace(run.task, validation=replace(run.task.validation, labels=labels))
    right = 2.0 * labels - 1
    run.best_logits = np.stack([right, right])
    run.best_logits[1, :better_on] *= -3 if better_on == 1 else 0.5
    run.candidates[1].solved_loss = 0.3
    for candidate in run.candidates:
        candidate.history = [Epoch(epoch=1, train_loss=0, loss=0, cti=0, threshold=0.5)]
    assert metrics.losses(run.best_logits, labels).mean(1).argmin() == 0
    assert choose(run) == chosen


@pytest.mark.parametrize("picked", [{"query": "seeking"}, {"init_from_rank": 1}])
@pytest.mark.parametrize(("solved_loss", "chosen"), [(0.294, 0), (0.27, 1)])
def test_a_query_that_has_seen_the_labels_needs_a_clear_lead(library, tmp_path, picked, solved_loss, chosen):
    run, _ = Bench(library, tmp_path).start({"solve": True, "query": "even"}, {"solve": True} | picked)
    run.best_logits[1] = run.best_logits[0]
    run.candidates[0].solved_loss, run.candidates[1].solved_loss = 0.3, solved_loss
    assert choose(run) == chosen
