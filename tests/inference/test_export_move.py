import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from jtp_dist import metrics
from jtp_dist.inference.export.move import Move, Moved
from jtp_dist.inference.export.refit import refit
from jtp_dist.model.bases import hydra35, jtp3
from jtp_dist.release.calibration import NEVER, Calibration, Sample, choose_threshold
from jtp_dist.workspace.checkpoints import LabelledImages


def calibration(centre, spread, separation=3.0, threshold=None, seed=0):
    labels = (np.arange(2000) < 200).astype(np.uint8)
    logits = centre + spread * (np.random.default_rng(seed).standard_normal(2000) + separation * (labels - 0.5))
    scored = LabelledImages([""] * 2000, labels, logits)
    sample = Sample(scored, scored.counts, smooth=True)
    clients = choose_threshold(sample.table())
    return Calibration(sample, sample.table(), threshold or clients or NEVER, clients)


@given(st.floats(-6, 3), st.floats(0.2, 3), st.floats(2, 12), st.integers(0, 9))
def test_a_client_of_the_moved_table_decides_as_before(centre, spread, separation, seed):
    before = calibration(centre, spread, separation, seed=seed)
    moved = Moved.of(before)
    if before.client_threshold is None:
        assert (moved.move, choose_threshold(moved.table)) == (Move(), None)
    elif before.table[round(before.threshold * 100) - 1, 2:].any():  # It does not tag every image.
        assert choose_threshold(moved.table) == pytest.approx(0.7)
        assert expit(moved.move.applied(logit(before.threshold))) == pytest.approx(0.7)
        assert (moved.table[:, [0, 3]].sum(1) == 200).all() and (np.diff(moved.table[:, :2], axis=0) <= 0).all()


@pytest.mark.parametrize(("spread", "scales"), [(2.0, [1]), (0.3, [4, 8])])
def test_every_apps_threshold_does_nearly_as_well_as_ours(spread, scales):
    before = calibration(-2, spread)
    move = Moved.of(before).move
    scored = before.sample.scored
    tp, fp, _, fn = metrics.confusion(move.applied(scored.logits), scored.labels, np.array([0.7, 0.62, 0.75])).T
    f1 = 2 * tp / (2 * tp + fp + fn)
    assert move.scale in scales
    assert f1.min() > f1[0] - 0.02


def test_a_tags_own_threshold_reaches_the_apps_and_the_client_keeps_its_own():
    before = calibration(-2, 2, threshold=0.8)
    moved = Moved.of(before)
    assert moved.move.threshold == pytest.approx(logit(0.8))
    assert choose_threshold(moved.table) == pytest.approx(
        expit(moved.move.applied(logit(before.client_threshold))), abs=0.005
    )


@pytest.mark.parametrize("architecture", [jtp3.ARCHITECTURE, hydra35.ARCHITECTURE])
def test_a_refit_moves_the_logits_of_unseen_vectors_and_knows_its_error(architecture):
    generator = torch.Generator().manual_seed(0)
    x = 3 * torch.randn(96, generator=generator) + torch.randn(1000, 96, generator=generator)
    outputs = torch.randn(architecture.output_rows, 96, generator=generator) / 8
    mean = x.mean(0)
    centres = torch.tensor([4.0, 0.0])[-len(outputs) :]  # Of the gate, if there is one, and of the last row.
    outputs += (centres - outputs @ mean)[:, None] * mean / (mean @ mean)
    move = Move.to_app_threshold(0.3, 2)
    moved, error = refit(architecture, outputs, x[:500], move)
    before, after = (architecture.logit(x[500:] @ own.T).numpy() for own in (outputs, moved))
    near = abs(before - move.threshold) < 1
    unmoved, agreeing = (((own >= logit(0.7)) == (before >= logit(0.3))).mean() for own in (before, after))
    assert unmoved < 0.85 < 0.95 < agreeing
    assert np.sqrt(np.mean((move.undone(after) - before)[near] ** 2)) < 2 * error < 0.8
