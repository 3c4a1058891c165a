import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import pyvips
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from jtp_dist.images import decoder, formats
from jtp_dist.images.decoder import Preprocessing, Rejected, decode, is_blank, measure, thumbnail
from jtp_dist.images.grid import PATCH, grid

REFERENCE = Path(__file__).parents[1] / "fixtures/reference"
GOOD = sorted((REFERENCE / "images/good").iterdir())
JTP3 = Preprocessing(128, "black", "lanczos")
HYDRA = Preprocessing(128, "white", "mks2013-linear")
NOISE = np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8)
ENCODINGS = [
    ("PNG", {}),
    ("JPEG", {}),
    ("JPEG", {"progressive": True}),
    ("WEBP", {}),
    ("WEBP", {"lossless": True}),
    ("GIF", {}),
    ("AVIF", {"speed": 10}),
    ("TIFF", {}),
    ("TIFF", {"compression": "tiff_lzw"}),
    ("BMP", {}),
    ("JPEG2000", {}),
    ("PPM", {}),
]


def encoded(pixels: np.ndarray, format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def black_png(height: int, width: int, interlaced: bool = False, depth: int = 1, colour: int = 0) -> bytes:
    """Written by hand, because an encoder would need the time and memory that the decoder must not."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    trainer, row = zlib.compressobj(1), bytes(width * depth * (4 if colour == 6 else 1) // 8 + 8)
    rows = b"".join(trainer.compress(row) for _ in range(height)) + trainer.flush()
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def claiming(png: bytes, height: int, width: int) -> bytes:
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def decode_under_cap(content: bytes, spare_mib: int) -> str:
    """Decode in a process that can allocate only so much more, and tell what came of it."""
    script = f"""
import logging, resource, sys, psutil
from jtp_dist.images.decoder import Preprocessing, Rejected, decode
logging.basicConfig()
content = sys.stdin.buffer.read()
cap = psutil.Process().memory_info().data + ({spare_mib} << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
try:
    print(decode(content, {JTP3}).shape)
except (Rejected, MemoryError) as error:
    print(type(error).__name__, error)
"""
    done = subprocess.run([sys.executable, "-c", script], input=content, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode().strip()


@pytest.mark.parametrize(("base", "preprocessing"), [("jtp3", JTP3), ("hydra35", HYDRA)])
@pytest.mark.parametrize("path", GOOD, ids=lambda path: path.name)
def test_pixels_agree_with_the_clients(path, base, preprocessing):
    expected = np.asarray(Image.open(REFERENCE / base / "pixels" / f"{path.name}.png"))
    pixels = decode(path.read_bytes(), preprocessing)
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert pixels.flags.c_contiguous and pixels.flags.writeable
    assert np.abs(pixels.astype(int) - expected).mean() <= 0.5
    assert grid(*measure(path.read_bytes()), 128) == (pixels.shape[0] // PATCH, pixels.shape[1] // PATCH)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_comes_out_upright(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "turned.png"
    path.write_bytes(encoded(NOISE, exif=exif))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert np.array_equal(decode(path.read_bytes(), JTP3), expected)
    assert measure(path.read_bytes()) == expected.shape[:2]


@given(st.integers(1, 40) | st.integers(1, 900), st.integers(1, 900), st.sampled_from([JTP3, HYDRA]))
def test_a_flat_image_of_any_size_fills_its_grid_and_stays_flat(height, width, preprocessing):
    pixels = decode(encoded(np.full((height, width, 3), (200, 90, 7), np.uint8), "BMP"), preprocessing)
    rows, columns = grid(height, width, 128)
    assert pixels.shape == (rows * PATCH, columns * PATCH, 3)
    assert (pixels == pixels[0, 0]).all()


@pytest.mark.parametrize("colour", [(0, 0, 0), (200, 90, 7), (0, 0, 0, 255), (0, 255)])
def test_an_image_of_one_opaque_colour_is_not_blank(colour):
    content = encoded(np.full((40, 60, len(colour)), colour, np.uint8))
    assert not is_blank(content, decode(content, JTP3))


def test_a_black_drawing_on_a_clear_ground_is_blank_on_black_only():
    drawing = np.zeros((200, 300, 4), np.uint8)
    drawing[50:90, 40:200, 3] = 255
    assert is_blank(encoded(drawing), decode(encoded(drawing), JTP3))
    assert not is_blank(encoded(drawing), decode(encoded(drawing), HYDRA))
    assert decode(encoded(drawing), Preprocessing(128, "grey", "lanczos"))[0, 0, 0] == 127


def test_a_broken_colour_profile_does_not_cost_the_image():
    content = encoded(NOISE, "JPEG", icc_profile=b"not a profile" * 20)
    assert np.array_equal(decode(content, JTP3), decode(encoded(NOISE, "JPEG"), JTP3))


@pytest.mark.parametrize("format", ["PPM", "JPEG2000", "TIFF"])
def test_16_bit_grey_is_scaled_and_not_clipped(format):
    pixels = decode(encoded(NOISE[..., 0].astype(np.uint16) * 257, format), JTP3)
    assert np.abs(pixels.astype(int) - NOISE[..., :1]).max() <= 1


@pytest.mark.parametrize("space", ["scrgb", "labs"])
def test_tiffs_in_other_colour_spaces_keep_their_colours(space):
    content = pyvips.Image.new_from_array(NOISE, interpretation="srgb").colourspace(space).tiffsave_buffer()
    assert np.abs(decode(content, JTP3).astype(int) - NOISE).mean() < 2


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("empty.png", "empty file"),
        ("error-page.jpg", "a web page"),
        ("truncated.jpg", "truncated or damaged JPEG"),
        ("truncated.png", "truncated or damaged PNG"),
    ],
)
def test_bad_files_are_rejected_with_their_reason(name, reason):
    content = (REFERENCE / "images/bad" / name).read_bytes()
    with pytest.raises(Rejected, match=reason):
        decode(content, JTP3)
    with pytest.raises(Rejected, match=reason):
        thumbnail(content)


@pytest.mark.parametrize(("format", "options"), ENCODINGS)
def test_every_format_is_read_whole_and_rejected_when_cut(format, options):
    content = encoded(NOISE, format, **options)
    assert decode(content, JTP3).shape == (*measure(content), 3) == NOISE.shape
    for size in (20, 100, len(content) // 2, len(content) * 49 // 50):
        with pytest.raises(Rejected, match="truncated"):
            decode(content[:size], Preprocessing(8, "black", "lanczos"))


def test_a_cut_animation_is_read_only_if_its_first_frame_is_whole():
    content = (REFERENCE / "images/good/animated.gif").read_bytes()
    assert np.array_equal(decode(content[:-500], JTP3), decode(content, JTP3))
    with pytest.raises(Rejected, match="truncated"):
        decode(content[:1500], JTP3)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg" width="32" height="32"/>', "SVG"),
        (b"%PDF-1.7\n", "PDF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 32 32\n", "text"),
        (b'{"error": "rate limited"}', "text"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42", "video"),
        (bytes(4096), "known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_raster_images_are_opened(content, reason):
    with pytest.raises(Rejected, match=reason):
        decode(content, JTP3)


def test_threads_get_the_same_pixels_and_their_own_reasons():
    def outcome(content: bytes) -> bytes | str:
        try:
            return decode(content, HYDRA).tobytes()
        except Rejected as error:
            return str(error)

    whole = [encoded(NOISE, format, **options) for format, options in ENCODINGS]
    contents = whole + [content[: len(content) // 2] for content in whole]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(outcome, contents * 4)) == [outcome(content) for content in contents] * 4


def test_measure_gives_zero_for_what_it_cannot_read():
    assert [measure(content) for content in (b"", b"\x89PNG", encoded(NOISE)[:200])] == [(0, 0), (0, 0), (96, 160)]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_may_lack_its_end_mark_and_nothing_more(options):
    content = encoded(NOISE[:32, :48], "JPEG", comment=b"\xff\xd9 \xff\xda", **options)
    for cut in (1, 2):
        assert np.array_equal(decode(content[:-cut], JTP3), decode(content, JTP3))
    before_the_last_scan = content.rindex(b"\xff\xda")
    for size in (len(content) - 3, len(content) - 20, before_the_last_scan, content.rindex(b"\xff\xc4")):
        with pytest.raises(Rejected, match="truncated"):
            decode(content[:size], JTP3)


def encoded_by_extra(pixels: np.ndarray, format: str, **options) -> bytes:
    if format == "JXL":
        pytest.importorskip("pillow_jxl")
        return encoded(pixels, format, lossless=True, effort=1, **options)
    pytest.importorskip("pillow_heif").register_heif_opener()
    return encoded(pixels, format, quality=-1, chroma=444, matrix_coefficients=0, **options)


@pytest.mark.parametrize("format", ["JXL", "HEIF"])
class TestTheExtraFormats:
    @pytest.mark.parametrize("channels", [0, slice(3), slice(4)], ids=["grey", "colour", "alpha"])
    def test_an_image_gives_the_pixels_of_its_png_and_is_rejected_when_cut(self, format, channels):
        pixels = np.dstack([NOISE, NOISE[::-1, :, 0]])[:64, :96, channels]
        content = encoded_by_extra(pixels, format)
        assert measure(content) == (64, 96)
        assert np.array_equal(decode(content, HYDRA), decode(encoded(pixels), HYDRA))
        for size in (30, len(content) // 2):
            with pytest.raises(Rejected, match="truncated"):
                decode(content[:size], HYDRA)

    def test_without_its_package_the_reason_names_the_extra(self, format, monkeypatch):
        content = encoded_by_extra(NOISE[:64, :64], format)
        monkeypatch.setitem(sys.modules, "pillow_jxl" if format == "JXL" else "pillow_heif", None)
        with pytest.raises(Rejected, match=r'needs an extra: pip install "jtp-dist\[formats\]"'):
            decode(content, JTP3)

    def test_too_many_pixels_are_refused_from_the_header(self, format, monkeypatch):
        monkeypatch.setattr(formats, "MAX_BUFFERED_PIXELS", 4000)
        with pytest.raises(Rejected, match="too many pixels: 70×65"):
            decode(encoded_by_extra(NOISE[:65, :70], format), JTP3)


def test_a_heic_is_turned_upright_and_converted_through_its_profile():
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = Image.open(REFERENCE / "images/good/display-p3.jpg").info["icc_profile"]
    content = encoded_by_extra(NOISE, "HEIF", exif=exif.tobytes(), icc_profile=profile)
    assert measure(content) == (160, 96)
    assert np.array_equal(decode(content, JTP3), decode(encoded(NOISE, exif=exif, icc_profile=profile), JTP3))


@pytest.mark.parametrize("name", ["exif-6.jpg", "display-p3.jpg"])
def test_a_jpeg_that_was_packed_as_jpeg_xl_keeps_its_pixels(name):
    pytest.importorskip("pillow_jxl")
    path = REFERENCE / "images/good" / name
    packed = io.BytesIO()
    Image.open(path).save(packed, "JXL", lossless_jpeg=True)
    assert measure(packed.getvalue()) == measure(path.read_bytes())
    assert np.array_equal(decode(packed.getvalue(), JTP3), decode(path.read_bytes(), JTP3))


@pytest.mark.parametrize("shape", [(8, 8), (256, 192), (90, 160), (30, 36), (600, 7), (3, 9000)])
def test_a_jpeg_xl_header_gives_the_size_in_each_of_its_spellings(shape):
    assert measure(encoded_by_extra(np.zeros(shape, np.uint8), "JXL")) == shape


def test_a_thumbnail_is_small_upright_and_on_white():
    content = thumbnail((REFERENCE / "images/good/exif-6.jpg").read_bytes())
    small = Image.open(io.BytesIO(content))
    assert (small.format, small.size) == ("WEBP", (57, 96))
    assert len(content) < 4096 and not small.getexif()
    clear = Image.open(io.BytesIO(thumbnail(encoded(np.zeros((1, 500, 4), np.uint8)))))
    assert clear.size == (96, 1) and np.asarray(clear).min() >= 254


def test_a_file_over_the_size_limit_is_rejected_with_the_numbers():
    formats.check_file_size(formats.MAX_FILE_BYTES)
    with pytest.raises(Rejected, match=r"536,870,913 bytes.*512 MiB"):
        formats.check_file_size(formats.MAX_FILE_BYTES + 1)


def test_new_limits_make_a_new_decoder_version(monkeypatch):
    before = decoder.decoder_version()
    monkeypatch.setattr(formats, "MAX_BUFFERED_PIXELS", 1)
    assert decoder.decoder_version() != before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
class TestUnderAMemoryCap:
    def test_a_huge_image_is_streamed(self):
        assert decode_under_cap(black_png(14_000, 10_000), spare_mib=200) == "(208, 144, 3)"

    @pytest.mark.parametrize(
        ("height", "width", "interlaced", "reason"),
        [
            (40_000, 30_000, False, "30000×40000 is 1,200.0 million, and the limit for PNG is 1,000 million"),
            (14_000, 10_000, True, "10000×14000 is 140.0 million, and the limit for interlaced PNG is 128 million"),
            (16, 900_000, False, "900000×16, and the limit is 100,000"),
        ],
    )
    def test_too_many_pixels_are_refused_from_the_header(self, height, width, interlaced, reason):
        outcome = decode_under_cap(claiming(black_png(1, 1, interlaced), height, width), spare_mib=100)
        assert outcome.startswith("Rejected too many pixels") and outcome.endswith(reason)

    @pytest.mark.parametrize(("format", "options"), [("JPEG", {"progressive": True}), ("WEBP", {"method": 0})])
    def test_running_out_of_memory_is_not_blamed_on_the_image(self, format, options):
        content = encoded(np.zeros((5000, 5000), np.uint8), format, **options)
        assert decode_under_cap(content, spare_mib=45).startswith(("MemoryError", "DoesNotFit"))

    def test_a_gif_that_cannot_fit_is_refused_before_its_allocation_aborts_the_process(self):
        dot = encoded(np.zeros((1, 1), np.uint8), "GIF")
        frame = dot.index(b",\0\0\0\0\x01\0\x01\0")
        size = struct.pack("<HH", 11_000, 11_000)
        content = dot[:6] + size + dot[10 : frame + 5] + size + dot[frame + 9 :]
        assert decode_under_cap(content, spare_mib=400).startswith("DoesNotFit does not fit in memory")

    def test_a_webp_that_cannot_even_be_opened_is_still_the_one_that_does_not_fit(self):
        small = encoded(np.zeros((8, 8), np.uint8), "WEBP")
        content = small[:26] + struct.pack("<HH", 11_000, 11_000) + small[30:]
        assert decode_under_cap(content, spare_mib=300).startswith("DoesNotFit")

    def test_libvips_warns_of_nothing_on_stderr(self):
        assert decode_under_cap(encoded(NOISE, "JPEG", icc_profile=b"broken" * 40), spare_mib=500) == "(96, 160, 3)"
        assert decode_under_cap(encoded(NOISE)[:9000], spare_mib=500).startswith("Rejected truncated")
