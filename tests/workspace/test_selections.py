import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.errors import Damaged
from jtp_dist.library.image_table import ImageTable, raw_hashes
from jtp_dist.library.split import draw_order
from jtp_dist.storage.arrays import content_id
from jtp_dist.workspace.selections import Selection

HASHES = sorted(hashlib.md5(b"%d" % number).hexdigest() for number in range(2000))
PLACES = ImageTable.of(raw_hashes(HASHES), [0] * 2000, (f"狐/{number}\udcff.png" for number in range(2000)))
NOTHING = PLACES.where(np.zeros(2000, bool))
DRAW = draw_order(PLACES.hashes, 7).images


@given(st.integers(0, 2000), st.sets(st.integers(0, 1999), max_size=30))
def test_any_images_come_back(start, others):
    images = np.array(sorted({*DRAW[:start].tolist()} ^ others), np.int32)
    selection = Selection.of(PLACES, NOTHING, ["fox"], [images[:0]] * 6 + [images], seed=7)
    assert selection.marked("fox", "unfair").tolist() == images.tolist()


def test_the_library_sample_costs_a_tag_a_bit_for_each_image_and_damage_is_noticed(tmp_path):
    lists = [DRAW[:0], np.sort(DRAW[:1600]), *[DRAW[:0]] * 5]
    one, two = (Selection.of(PLACES, NOTHING, tags, lists * len(tags), 7).dumps() for tags in (["a"], ["a", "b"]))
    assert len(two) - len(one) < 1600 / 8 + 120
    path = tmp_path / f"{content_id(two)}.safetensors"
    path.write_bytes(two)
    selection = Selection.read(path)
    assert (selection.images, selection.used.path(1999)) == (HASHES, "狐/1999\udcff.png")
    assert selection.splits_of("b")[0][1].tolist() == lists[1].tolist()
    path.write_bytes(two[:-1] + b"\xff")
    with pytest.raises(Damaged):
        Selection.read(path)
