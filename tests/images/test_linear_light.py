import numpy as np
import pytest
import pyvips
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jtp_dist.images import linear_light
from jtp_dist.images.decoder import Preprocessing, Rejected, decode

SIDES = st.tuples(st.integers(1, 12), st.floats(1, 2) | st.floats(1, 14)).map(
    lambda drawn: (int(16 * drawn[0] * drawn[1]), 16 * drawn[0])
)


def opened(pixels, kind):
    image = pyvips.Image.new_from_array(pixels, interpretation="srgb")
    if kind == "memory":
        return image
    content = image.pngsave_buffer(compression=0) if kind == "streamed" else image.tiffsave_buffer(tile=True)
    return pyvips.Image.new_from_buffer(content, "", access="sequential")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(SIDES, SIDES, st.sampled_from(["memory", "streamed"]), st.sampled_from([2, 256]))
# At these sizes some positions fall exactly between two of libvips's phases.
@example((613, 320), (613, 320), "memory", 256)
@example((613, 320), (1003, 192), "streamed", 256)
@example((613, 320), (201, 192), "tiled", 256)
# The most taps, on the largest numbers; a large box; and a side that keeps its size.
@example((383, 64), (383, 64), "streamed", 2)
@example((4999, 16), (33, 32), "streamed", 2)
@example((32, 32), (4999, 16), "memory", 256)
def test_the_pixels_are_those_of_libvips_bit_for_bit(rows, columns, kind, levels):
    random = np.random.default_rng(rows + columns)
    # Runs of black and white make the sharpening overshoot, and the sums their largest.
    pixels = random.integers(0, levels, (rows[0], columns[0], 3)) * (255 // (levels - 1))
    pixels[: rows[0] // 3, : columns[0] // 2] = 255
    pixels[-rows[0] // 3 :] //= 32
    pixels = pixels.astype(np.uint8)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(linear_light, "_MIN_PIXELS", 0)
        found = linear_light.stretch(opened(pixels, kind), rows[1], columns[1])
    assert np.array_equal(found, linear_light.stretch_with_libvips(opened(pixels, kind), rows[1], columns[1]))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp[effort=0]"])
@pytest.mark.parametrize("max_seqlen", [8, 256])
def test_a_cut_file_is_rejected_on_this_path_too(suffix, max_seqlen):
    pixels = np.random.default_rng(0).integers(0, 256, (330, 410, 3), np.uint8)
    content = pyvips.Image.new_from_array(pixels, interpretation="srgb").write_to_buffer(suffix)
    for size in (len(content) // 2, len(content) - 600):
        with pytest.raises(Rejected, match="truncated"):
            decode(content[:size], Preprocessing(max_seqlen, "white", "mks2013-linear"))
