import csv
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.images.grid import PATCH, grid

GRIDS = Path(__file__).parents[1] / "fixtures/reference/grids.csv"
SIDES = st.integers(1, 100_000)


def test_grids_equal_the_clients():
    with GRIDS.open() as file:
        cases = [[int(value) for value in row.values()] for row in csv.DictReader(file)]
    assert len(cases) == 400
    for height, width, max_seqlen, rows, columns in cases:
        assert grid(height, width, max_seqlen) == (rows, columns), (height, width, max_seqlen)


@given(SIDES, SIDES, st.integers(64, 2048))
def test_a_grid_fits_and_enlarges_only_sides_under_one_patch(height, width, max_seqlen):
    rows, columns = grid(height, width, max_seqlen)
    assert 1 <= rows * columns <= max_seqlen
    assert rows * PATCH <= max(height, PATCH)
    assert columns * PATCH <= max(width, PATCH)
