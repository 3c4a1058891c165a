import math

import numpy as np
import pytest
import torch

from jtp_dist.bench.baselines import PlainScheduleFree
from jtp_dist.manifest.settings import Recipe
from jtp_dist.training.steps import optim
from jtp_dist.training.steps.optim import LOSS_SCALE, SERVED, X, Y

STEPS = 80  # Well past the warm-up, and the step from which schedule-free averaging begins.
START, GOAL = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))


def gradient(y, step):
    return (y - GOAL) * (1 + step % 3)


def stepped(*recipes):
    """The weights of a pack after each step: [steps, heads, slots, rows, pooled]."""
    state, history = optim.initial_state(START.repeat(len(recipes), 1, 1), torch.float32), []
    tables = torch.from_numpy(np.stack([optim.coefficients(recipe, 0, STEPS, STEPS) for recipe in recipes], 1))
    for step, table in enumerate(tables):
        optim.update(state, gradient(state.weights[:, Y], step), table, scaled=False)
        history.append(state.weights.clone())
    return torch.stack(history)


def test_schedule_free_equals_the_plain_rule():
    recipe = Recipe(lr=0.02, weight_decay=0.1)
    plain = PlainScheduleFree(START, recipe)
    for step, weights in enumerate(stepped(recipe)[:, 0]):
        plain.step(gradient(plain.y, step))
        torch.testing.assert_close([weights[Y], weights[SERVED]], [plain.y, plain.x])
    assert not torch.allclose(plain.x, plain.y, atol=1e-3)


def test_schedule_free_equals_pytorch_optimizers():
    package = pytest.importorskip("pytorch_optimizer")
    y = START.clone().requires_grad_()
    other = package.ScheduleFreeAdamW([y], lr=0.02, weight_decay=0.1, warmup_steps=20, decoupling_c=200)
    other.train()
    for step in range(STEPS):
        y.grad = gradient(y.detach(), step)
        other.step()
    other.eval()
    torch.testing.assert_close(stepped(Recipe(lr=0.02, weight_decay=0.1))[-1, 0, SERVED], y.detach())


@pytest.mark.parametrize("clip", [None, 4.0])
def test_adamw_equals_torchs_under_its_schedules_and_clipping(clip):
    recipe = Recipe(optimizer="adamw", lr=0.02, weight_decay=0.3, weight_decay_end=0.1, grad_clip=clip)
    y = START.clone().requires_grad_()
    other = torch.optim.AdamW([y])
    for step, weights in enumerate(stepped(recipe)[:, 0]):
        other.param_groups[0]["lr"] = 0.02 * min(1, (step + 1) / 20) * min(1, (STEPS - step) / (0.2 * STEPS))
        other.param_groups[0]["weight_decay"] = 0.2 + 0.1 * math.cos(math.pi * step / (STEPS - 1))
        y.grad = gradient(y.detach(), step)
        if clip:
            torch.nn.utils.clip_grad_norm_(y, clip)
        other.step()
        torch.testing.assert_close(weights[SERVED], y.detach())


def test_a_moving_average_is_served_and_does_not_steer():
    history = stepped(Recipe(lr=0.02, ema_decay=0.8), Recipe(lr=0.02))
    average = START
    for t, weights in enumerate(history[:, 0], 1):
        decay = min(0.8, t / (t + 9))
        average = decay * average + (1 - decay) * weights[X]
        torch.testing.assert_close(weights[SERVED], average)
    torch.testing.assert_close(history[:, 0, Y], history[:, 1, Y])


def test_heads_with_different_optimizers_share_one_update():
    recipes = Recipe(lr=0.02, grad_clip=1), Recipe(optimizer="adamw", lr=0.1, ema_decay=0.9), Recipe(beta1=0.5)
    torch.testing.assert_close(stepped(*recipes), torch.cat([stepped(recipe) for recipe in recipes], 1))


@pytest.mark.parametrize("optimizer", ["schedulefree", "adamw"])
def test_coefficients_do_not_depend_on_where_an_epoch_was_cut(optimizer):
    recipe = Recipe(optimizer=optimizer, ema_decay=0.99)
    assert np.array_equal(optim.coefficients(recipe, 33, 7, 50), optim.coefficients(recipe, 0, 50, 50)[33:40])


def scaled_step(state, gradients):
    table = torch.from_numpy(optim.coefficients(Recipe(lr=0.02), 0, 1, 1)).repeat(len(gradients), 1)
    optim.update(state, gradients * state.counters[:, LOSS_SCALE, None, None], table, scaled=True)


def test_an_overflow_skips_the_step_and_halves_the_scale_of_that_head_alone():
    state = optim.initial_state(START.repeat(2, 1, 1), torch.float16)
    before, scale, gradients = (
        state.weights.clone(),
        float(state.counters[0, LOSS_SCALE]),
        (START - GOAL).repeat(2, 1, 1),
    )
    gradients[0, 1, 2] = torch.inf
    scaled_step(state, gradients)
    assert torch.equal(state.weights[0], before[0])
    torch.testing.assert_close(state.weights[1], stepped(Recipe(lr=0.02))[0, 0])
    assert state.counters[:, LOSS_SCALE].tolist() == [scale / 2, scale]


def test_the_loss_scale_doubles_after_200_clean_steps():
    state, scales = optim.initial_state(START[None], torch.float16), []
    for _ in range(201):
        scaled_step(state, GOAL[None])
        scales.append(float(state.counters[0, LOSS_SCALE]))
    assert scales == [scales[0]] * 199 + [2 * scales[0]] * 2
