"""Where candidates start, and which one is kept."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from jtp_dist import metrics
from jtp_dist.bench import workload
from jtp_dist.features.passes import Passes
from jtp_dist.manifest.settings import Recipe
from jtp_dist.training.candidates import Candidate, TagFit
from jtp_dist.training.choice import choose
from jtp_dist.training.pooled import Queries, pooled_vectors
from jtp_dist.training.screen import Draw
from jtp_dist.training.steps.optim import SERVED
from jtp_dist.workspace.checkpoints import RESULT, CandidateHistory, Epoch


class Bench:
    """A tag whose labels are what the base's last built-in tag says."""

    def __init__(self, library, folder):
        self.library = library
        self.pool = library.scorer().pool("fp32")
        self.features = library.features()
        self.teacher = self.pool.weights.built_in_heads[-1].float()
        self.task = library.task(folder, count=192)
        cut = np.median(self.logits(self.teacher, library.images))
        sides = {name: getattr(self.task, name) for name in ("train", "validation")}
        labels = {name: (self.logits(self.teacher, side.images) > cut).astype(np.uint8) for name, side in sides.items()}
        self.task = replace(self.task, **{name: replace(side, labels=labels[name]) for name, side in sides.items()})

    def logits(self, head, images):
        return self.features.logits(self.pool, head[None], images)[:, 0].numpy()

    def start(self, *recipes):
        (run,) = self.library.started([replace(self.task, recipes=[Recipe(**each) for each in recipes])])
        run.validate_starts(self.pool, self.features)
        return run, self.pool.exported(run.state.weights[:, SERVED])


@pytest.mark.parametrize("most_folded", [0, 32])
def test_a_built_in_tag_is_found_by_name_or_by_how_it_ranks_the_images(
    each_library, tmp_path, monkeypatch, most_folded
):
    monkeypatch.setattr("jtp_dist.features.loader._MOST_FOLDED", most_folded)
    monkeypatch.setattr("jtp_dist.features.loader._FOLDED_AT_ONCE", 3)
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


def test_one_pass_gives_each_query_the_vectors_of_its_own_images(each_library, tmp_path):
    bench, images = Bench(each_library, tmp_path), each_library.images
    queries = torch.randn(3, each_library.base.sizes.pooled, generator=torch.Generator().manual_seed(0))
    factors = torch.tensor([0.5, 2.0])[:, None].expand(-1, each_library.base.sizes.attention_heads)
    requests = [
        Queries(images[70:5:-1], queries[0], factors),
        Queries.of(images[3:50], None, bench.pool),
        Queries(images[40:150:3], queries[1], factors / 2),
        Queries.of(images[:9], queries[2], bench.pool),
    ]
    passes = Passes(each_library.store.read, bench.features.layout, 0)
    for request, found in zip(requests, pooled_vectors(requests, bench.pool, passes), strict=True):
        multiples = torch.stack([factor * request.query for factor in (0, *request.factors[:, 0])])
        batches = bench.features.batches(bench.features.numbers(request.images))
        wanted = torch.cat([bench.pool.pooled(multiples[None], batch)[0] for batch in batches])
        torch.testing.assert_close(found, wanted.transpose(0, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("better_on", "chosen"), [(1, 1), (40, 0)])
def test_a_lucky_image_does_not_unseat_the_favourite_and_a_steady_gain_does(library, tmp_path, better_on, chosen):
    task = workload.task(tmp_path, "fox", library.images[:40], library.images[40:80])
    right = 2.0 * task.validation.labels - 1
    favourite = right.copy()
    favourite[:better_on] *= -3 if better_on == 1 else 0.5
    assert metrics.losses(np.stack([right, favourite]), task.validation.labels).mean(1).argmin() == 0
    history = CandidateHistory(
        recipe={}, start="", history=[Epoch(epoch=1, train_loss=1, loss=1, cti=0, threshold=0.5)]
    )
    solved = history.model_copy(update={"solved_loss": 0.1})
    candidates = [Candidate(history, None, validation=right), Candidate(solved, None, validation=favourite)]
    task = replace(task, recipes=[Recipe(), Recipe(solve=True)])
    assert choose(TagFit(Draw.of_all(task), None, candidates)) == chosen


@pytest.mark.slow
def test_the_left_out_loss_of_a_query_that_has_learnt_noise_is_corrected(each_library, tmp_path, monkeypatch):
    """The labels say nothing of the images, so the true loss is the prior's, log 2."""

    def error(folder):
        stepped = {"solve": True, "query_lr": 0.3, "optimizer": "adamw", "lr": 0.01, "max_steps": 400, "max_epochs": 50}
        task = workload.task(folder, "fox", each_library.images[:96], each_library.images[96:], patience=0, **stepped)
        assert each_library.trainer().train([task], lambda _: True) == {}
        return abs(np.log(2) - task.saved(RESULT).candidate.solved_loss)

    corrected = error(tmp_path / "corrected")
    monkeypatch.setattr("jtp_dist.training.solved_head._without_optimism", lambda scores, *_: scores)
    assert corrected < min(0.1, error(tmp_path / "flattered") / 2)


def test_an_epoch_has_every_positive_and_fresh_negatives_of_which_half_are_hard(library, tmp_path):
    task = library.task(tmp_path, count=192, library_negatives=5000, negatives_per_positive=2, batch=4)
    task = replace(task, train=replace(task.train, labels=(np.arange(192) < 12).astype(np.uint8)))
    (run,) = library.started([task])
    run.last_scores[:] = np.where(np.arange(192) >= 186, 5, -15)
    epochs = []
    for run.epoch in range(2):
        places = run.order().flatten()
        assert (len(places), sorted(places[places < 12])) == (36, list(range(12)))
        assert 12 <= np.count_nonzero(places >= 186) < 16
        epochs.append(set(places))
    assert epochs[0] != epochs[1]
