import pytest
import torch
import torch.nn.functional as F

from jtp_dist import metrics
from jtp_dist.model.bases import hydra35, jtp3
from jtp_dist.training.solve import solve_outputs, whitening

WIDTH = 48


def sample(count, gap=4.0, seed=0):
    """Two Gaussian classes, `gap` apart, around a shared mean. A third are positive."""
    labels = (torch.arange(count) % 3 == 0).float()
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed)) + 3
    x[:, 0] += gap * labels
    return x, labels


def logits(outputs, x):
    y = x @ outputs.T
    return F.silu(y[:, 0]) * y[:, 1] if len(outputs) == 2 else y[:, 0]


@pytest.mark.parametrize("architecture", [hydra35.ARCHITECTURE, jtp3.ARCHITECTURE])
@pytest.mark.parametrize(("count", "room"), [(40, 0.2), (900, 0.03)])
def test_the_head_nears_the_best_possible_and_knows_its_loss(architecture, count, room):
    outputs, estimate = solve_outputs(*sample(count), architecture)
    x, labels = sample(6000, seed=1)
    best = F.binary_cross_entropy_with_logits(4 * (x[:, 0] - 5) - torch.tensor(2.0).log(), labels)
    loss = F.binary_cross_entropy_with_logits(logits(outputs, x), labels)
    assert best < loss < best + room
    assert estimate == pytest.approx(float(loss), abs=room)


@pytest.mark.parametrize("seed", range(5))
def test_labels_without_a_signal_give_the_prior(seed):
    outputs, estimate = solve_outputs(*sample(90, gap=0, seed=seed), jtp3.ARCHITECTURE)
    assert estimate > 0.58  # The prior's loss is 0.637.
    assert logits(outputs, sample(500, gap=0, seed=9)[0]).sigmoid().mean() == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize("x", [torch.ones(12, WIDTH), torch.zeros(12, WIDTH), sample(2)[0], sample(12, gap=1e3)[0]])
def test_degenerate_vectors_give_finite_weights(x):
    outputs, estimate = solve_outputs(x, sample(len(x))[1], jtp3.ARCHITECTURE, whitening(x - x))
    assert outputs.isfinite().all() and 0 < estimate < 1


def test_whitening_undoes_a_pool_that_drowns_the_signal():
    generator = torch.Generator().manual_seed(0)
    stretch = torch.ones(WIDTH).index_fill(0, torch.arange(WIDTH // 2, WIDTH), 4)
    white = whitening(torch.randn(4000, WIDTH, generator=generator) * stretch)
    (x, labels), (test, wanted) = sample(60), sample(3000, seed=1)
    found = [
        logits(solve_outputs(x * stretch, labels, hydra35.ARCHITECTURE, matrix)[0], test * stretch).numpy()
        for matrix in (None, white)
    ]
    plain, whitened = (metrics.average_precision(each, wanted.numpy()) for each in found)
    assert whitened > plain + 0.03
