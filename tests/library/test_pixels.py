import numpy as np
import pytest
from PIL import Image

from jtp_dist.library.pixels import read_pixels
from tests.inference.bases import rewrite_metadata


@pytest.mark.parametrize(("mode", "size"), [("RGB", (2100, 40)), ("RGBA", (9, 2100)), ("L", (1, 2100)), ("P", (9, 9))])
def test_only_other_pixels_give_another_digest(tmp_path, mode, size):
    def digest(seed, retouched=False):
        noise = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
        Image.fromarray(noise).convert(mode).save(path)
        if retouched:
            rewrite_metadata(path)
        return read_pixels(path, tmp_path).digest

    path = tmp_path / "a.png"
    assert digest(0) == digest(0, retouched=True) != digest(1)


def test_a_jpeg_keeps_its_digest_under_a_new_comment_and_a_broken_file_has_none(tmp_path):
    path = tmp_path / "a.jpg"
    Image.radial_gradient("L").convert("CMYK").resize((1500, 1500)).save(path)
    before = read_pixels(path, tmp_path)
    path.write_bytes(b"\xff\xd8\xff\xfe\x00\x04hi" + path.read_bytes()[2:])
    assert read_pixels(path, tmp_path)[:2] == before[:2]
    path.write_bytes(b"no image")
    assert read_pixels(path, tmp_path) is None
