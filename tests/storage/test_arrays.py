import numpy as np
import pytest
import xxhash

from jtp_dist.errors import Damaged
from jtp_dist.storage import arrays, tensorfile

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("mapped", [False, True])
def test_views_come_back_with_their_own_values(tmp_path, mapped):
    written = {"turned": GRID.T, "column": GRID[:, 1], "one": np.array(7), "none": np.zeros((0, 16), np.uint8)}
    arrays.write(tmp_path / "a", 1, written)
    found, _ = arrays.read(tmp_path / "a", 1, mapped)
    assert {name: (a.shape, a.tolist()) for name, a in found.items()} == {
        name: (a.shape, a.tolist()) for name, a in written.items()
    }


@pytest.mark.parametrize("name_of", [arrays.content_id, xxhash.xxh3_64_hexdigest, None])
def test_no_flipped_bit_gives_other_arrays(tmp_path, name_of):
    """Selections, and the review's vectors in format 3, have their checksum for a name."""
    content = tensorfile.dumps({"grid": GRID}, {"format": "1"}) if name_of else arrays.dumps(1, {"grid": GRID})
    path = tmp_path / f"{name_of(content) if name_of else 'a'}.safetensors"
    path.write_bytes(content)
    assert arrays.read(path, 9)[0]["grid"].tolist() == GRID.tolist()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        try:
            found, _ = arrays.read(path, 9)
        except Damaged:
            continue
        assert {name: a.tolist() for name, a in found.items()} == {"grid": GRID.tolist()}
