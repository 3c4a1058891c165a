"""Which penalty a query that has seen the labels is solved with."""

from pathlib import Path

import numpy as np
import pytest
import torch

from jtp_dist.manifest.settings import Tag
from jtp_dist.training.screen import Draw
from jtp_dist.training.solve import whitening_matrix
from jtp_dist.training.solved_head import Problem, library_loss, solve_heads
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import LabelledImages


def loss_by_penalty(x, labels):
    """The left-out loss by default, with the strong penalty, and with the weak one. The last 90 images validate."""
    images = LabelledImages([f"{number:032x}" for number in range(len(x))], labels.numpy().astype(np.uint8))
    trains = np.arange(len(x)) < len(x) - 90
    splits = {"train": images.where(trains), "validation": images.where(~trains), "test": images.where(trains * False)}
    task = TagTask(
        tag=Tag(name="a"), key="", base="", recipes=[], start_files={}, folder=Path(), complete=True, **splits
    )
    draw, no_copies = Draw.of_all(task), torch.full((len(x), 1), -1)
    whitening = whitening_matrix(x, 3)
    (unbiased,) = solve_heads([Problem(draw, x, no_copies, whitening)])
    solved = solve_heads([Problem(draw, x, no_copies, whitening, unbiased, penalty) for penalty in (None, 2, 0.02)])
    return [round(library_loss(draw, own.held_out_logits(task.odds)), 4) for own in solved]


def test_a_faint_sign_among_few_directions_gets_the_weak_penalty():
    labels = (torch.arange(600) % 3 == 0).float()
    x = torch.randn(600, 32, generator=torch.Generator().manual_seed(0)) * 0.6 ** torch.arange(32)
    x[:, 9] += 0.04 * labels
    default, strong, weak = loss_by_penalty(x, labels)
    assert default == weak < strong / 2


def test_parts_that_recur_do_not_win_the_weak_penalty_although_they_flatter_it():
    generator = torch.Generator().manual_seed(0)
    parts = torch.arange(600) % 150
    x = torch.randn(150, 256, generator=generator)[parts] + torch.randn(600, 256, generator=generator) / 10
    default, strong, weak = loss_by_penalty(x, (parts % 3 == 0).float())
    assert default == strong > 2 * weak


@pytest.mark.parametrize("seed", range(3))
def test_the_weak_penalty_is_kept_only_if_it_is_better(seed):
    labels = (torch.arange(900) % 2).float()
    x = torch.randn(900, 48, generator=torch.Generator().manual_seed(seed))
    x[:, 0] += 4 * labels
    default, strong, weak = loss_by_penalty(x, labels)
    assert default == strong < weak
