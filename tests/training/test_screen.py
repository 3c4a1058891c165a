"""The draw of negatives is fair, keeps the hard ones, and hardly moves when the scores do."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.training.screen import draw_by_rank


def lots(count, seed=0):
    return np.random.default_rng(seed).random(count)


@given(st.integers(0, 3000), st.integers(1, 600), st.integers(0, 99))
def test_each_image_is_stood_for_by_a_drawn_one_of_about_its_rank(count, size, seed):
    representatives = draw_by_rank(lots(count, seed), size)
    drawn = np.unique(representatives)
    assert len(representatives) == count and np.array_equal(representatives[drawn], drawn)
    assert min(count, size) <= len(drawn) <= size + 12
    assert (representatives <= 2 * np.arange(count) + size).all()


def test_the_hardest_are_all_drawn_and_an_easy_ones_chance_falls_with_its_rank():
    weights = np.bincount(draw_by_rank(lots(4500), 450), minlength=4500)
    assert (weights[:70] == 1).all()
    drawn = np.flatnonzero(weights)[70:]
    assert np.min(drawn / weights[drawn]) > 35 and np.max(drawn / weights[drawn]) < 170


def test_weighed_sums_are_those_of_the_whole_sample():
    """False alarms lie mostly among the first ranks, and a few anywhere."""
    alarms = np.random.default_rng(0).random(4500) < 30 / (np.arange(4500) + 50)
    estimates = [alarms[draw_by_rank(lots(4500, seed), 450)].sum() for seed in range(300)]
    assert np.mean(estimates) == pytest.approx(alarms.sum(), rel=0.03)


def test_rounding_in_the_scores_changes_hardly_any_of_the_draw():
    generator = np.random.default_rng(0)
    own, scores = lots(4500, 1), generator.standard_normal(4500)

    def drawn(scores):
        ranked = np.argsort(-scores)
        return set(ranked[draw_by_rank(own[ranked], 450)].tolist())

    assert len(drawn(scores) - drawn(scores + generator.standard_normal(4500) / 1000)) <= 3
