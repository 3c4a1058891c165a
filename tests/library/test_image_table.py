import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.library.image_table import HashSearch, raw_hashes

# Few values, so that hashes repeat, share a half, and end in the zero bytes that NumPy's strings drop.
HALVES = st.sampled_from([0, 1, 256, 2**63, 2**64 - 1])
HASHES = st.lists(st.builds("{:016x}{:016x}".format, HALVES, HALVES))


@given(HASHES, HASHES, st.booleans())
def test_a_search_finds_the_first_row_with_the_whole_hash(stored, wanted, is_sorted):
    stored = sorted(stored) if is_sorted else stored
    search = HashSearch(raw_hashes(stored), is_sorted)
    rows = [stored.index(image) if image in stored else None for image in wanted]
    assert [search.number(image) for image in wanted] == rows
    assert np.array_equal(search.numbers(raw_hashes(wanted)), [-1 if row is None else row for row in rows])
