import numpy as np
import pytest
import torch
import torch.nn.functional as F

from jtp_dist import metrics
from jtp_dist.model.bases import hydra35, jtp3
from jtp_dist.training.batches import stacked
from jtp_dist.training.pooled import near_copies
from jtp_dist.training.solve import _SHRINKAGE, LogisticSolve, _minimise, _Whitening, logistic_direction, platt_scaling

WIDTH = 48


def sample(count, gap=4.0, seed=0):
    """Two Gaussian classes, `gap` apart, around a shared mean. A third are positive."""
    labels = (torch.arange(count) % 3 == 0).float()
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed)) + 3
    x[:, 0] += gap * labels
    return x, labels


def whitened(x):
    return _Whitening.fit(x, torch.ones(len(x)), _SHRINKAGE)[1]


def solved(x, labels, architecture=jtp3.ARCHITECTURE):
    """A function from vectors to the head's logits, and the head's left-out loss."""
    solve = LogisticSolve(x, labels, 0.2)
    left_out = solve.left_out_scores(x)
    slope, bias = platt_scaling(left_out, labels.numpy())
    outputs = solve.line().outputs(architecture, slope, bias)
    return lambda x: architecture.logit(x @ outputs.T), metrics.losses(slope * left_out + bias, labels.numpy()).mean()


@pytest.mark.parametrize("architecture", [hydra35.ARCHITECTURE, jtp3.ARCHITECTURE])
@pytest.mark.parametrize(("count", "room"), [(40, 0.2), (900, 0.03)])
def test_the_head_nears_the_best_possible_and_knows_its_loss(architecture, count, room):
    logits, estimate = solved(*sample(count), architecture)
    x, labels = sample(6000, seed=1)
    best = F.binary_cross_entropy_with_logits(4 * (x[:, 0] - 5) - torch.tensor(2.0).log(), labels)
    loss = F.binary_cross_entropy_with_logits(logits(x), labels)
    assert best < loss < best + room
    assert estimate == pytest.approx(float(loss), abs=room)


@pytest.mark.parametrize("seed", range(5))
def test_labels_without_a_signal_give_the_prior(seed):
    logits, estimate = solved(*sample(90, gap=0, seed=seed))
    assert estimate > 0.58  # The prior's loss is 0.637.
    assert logits(sample(500, gap=0, seed=9)[0]).sigmoid().mean() == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize("x", [torch.ones(12, WIDTH), torch.zeros(12, WIDTH), sample(2)[0], sample(12, gap=1e3)[0]])
def test_degenerate_vectors_give_finite_weights(x):
    logits, estimate = solved(x, sample(len(x))[1])
    assert logits(x).isfinite().all() and 0 < estimate < 1


@pytest.mark.parametrize("count", [40, 200])
def test_left_out_scores_are_those_of_a_solve_without_the_image_and_its_copy(count):
    x, labels = sample(count, gap=1.5)
    x[3] = x[0] + 0.01
    solve, copies = LogisticSolve(x, labels, 0.2), near_copies(x, count)
    assert copies[:4, :2].tolist() == [[3, -1], [-1, -1], [-1, -1], [0, -1]]
    change = solve.change_without(copies)
    z = whitened(x)  # The whitening is part of the penalty, and stays.
    penalties = torch.tensor([1e-3] + [0.2] * (z.shape[1] - 1))
    for image in range(3):
        kept = ~torch.isin(torch.arange(count), copies[image]) & (torch.arange(count) != image)
        wanted = z[image] @ _minimise(z, labels, kept.float(), penalties) - solve.scores(x)[image]
        assert float(change[image]) == pytest.approx(float(wanted), rel=0.15, abs=0.005)


@pytest.mark.parametrize(("penalty", "wanted"), [(1e-4, WIDTH + 1), (1e6, 1)])
def test_the_penalty_leaves_between_every_degree_of_freedom_and_the_intercept(penalty, wanted):
    assert float(LogisticSolve(*sample(900, gap=0), penalty).degrees_of_freedom) == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize(
    ("count", "positives", "penalty"), [(3000, 12, 0.1), (3000, 900, 0.03), (40, 10, 0.03), (600, 40, 4)]
)
def test_a_fixed_number_of_steps_reaches_the_optimum(count, positives, penalty):
    x, _ = sample(count, gap=0)
    labels = (torch.arange(count) < positives).float()
    x = x * torch.logspace(1, -1, WIDTH) + labels[:, None]
    solve = LogisticSolve(x, labels, penalty)
    z = whitened(x).double()
    penalties = torch.tensor([1e-3] + [penalty] * (z.shape[1] - 1))
    weights = z.new_zeros(z.shape[1])
    for _ in range(100):  # Newton's method with the whole Hessian, damped.
        p = (z @ weights).sigmoid()
        weights -= (
            torch.linalg.solve(z.T * p * (1 - p) @ z + penalties.diag(), (p - labels) @ z + penalties * weights) / 2
        )
    torch.testing.assert_close(solve.scores(x), (z @ weights).float(), atol=0.01, rtol=0.002)
    direction = logistic_direction(x, labels, torch.ones(count), penalty, _SHRINKAGE)
    assert torch.corrcoef(torch.stack([x @ direction, solve.scores(x)]))[0, 1] > 0.9999


def test_an_image_of_weight_three_counts_as_three_copies():
    x, labels = sample(200, gap=1.5)
    weights = 1 + torch.arange(200) % 2 * 2
    repeated = LogisticSolve(x.repeat_interleave(weights, 0), labels.repeat_interleave(weights), 0.2)
    torch.testing.assert_close(
        LogisticSolve(x, labels, 0.2, weights.float()).scores(x), repeated.scores(x), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("counts", [(30, 41), (40, 60), (200, 230)])
def test_a_solve_is_the_same_alone_and_padded_in_a_batch(counts):
    samples = [sample(count, gap=1.5, seed=count) for count in counts]
    x, labels = (stacked(own) for own in zip(*samples, strict=True))
    batch = LogisticSolve(x, labels, 0.2, stacked([torch.ones(count) for count in counts]))
    for number, (own, own_labels) in enumerate(samples):
        alone = LogisticSolve(own, own_labels, 0.2)
        np.testing.assert_allclose(batch.left_out_scores(x)[number, : len(own)], alone.left_out_scores(own), atol=0.01)
        torch.testing.assert_close(own @ batch.line().constant[number], own @ alone.line().constant, atol=0.002, rtol=0)
