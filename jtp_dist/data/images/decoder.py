"""Decode an image file to the model's input pixels, exactly as the tagging clients do. This is thread-safe."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import PIL
import pyvips

from jtp_dist.data.images import formats
from jtp_dist.data.images.formats import MAX_FILE_BYTES, MAX_PIXELS, Rejected, check_file_size, measure
from jtp_dist.data.images.grid import PATCH, grid

__all__ = [
    "BACKGROUNDS",
    "MAX_FILE_BYTES",
    "MAX_PIXELS",
    "PREPROCESSING_VERSION",
    "RESIZES",
    "Preprocessing",
    "Rejected",
    "check_file_size",
    "decode",
    "decoder_version",
    "is_blank",
    "measure",
    "thumbnail",
]

PREPROCESSING_VERSION = 1  # Increase this when a file's pixels change, so that all features are extracted again.
_DECODER_REVISION = 1  # Increase this when a rejected file might now be read.

BACKGROUNDS = {"black": 0, "grey": 127, "white": 255}
RESIZES = ("lanczos", "mks2013-linear")
_REDUCING_GAP = 3


@dataclass(frozen=True)
class Preprocessing:
    """The settings that decide an image's pixels: the most patches, the colour behind alpha, and the resize filter."""

    max_seqlen: int
    background: str
    resize: str

    def __post_init__(self) -> None:
        if self.background not in BACKGROUNDS or self.resize not in RESIZES:
            raise ValueError(f"unknown background or resize in {self}")


def decoder_version() -> str:
    """Describe the libraries and limits that decide whether a file is rejected. A change retries rejected files."""
    limits = MAX_FILE_BYTES, MAX_PIXELS, formats.MAX_BUFFERED_PIXELS, formats.MAX_SIDE, formats.MAX_CHANNELS
    libvips = ".".join(str(pyvips.version(part)) for part in range(3))
    return f"{_DECODER_REVISION} libvips={libvips} pillow={PIL.__version__} limits={','.join(map(str, limits))}"


def decode(content: bytes, preprocessing: Preprocessing) -> np.ndarray:
    """Decode and resize an image to uint8 [rows · 16, columns · 16, 3]. Raise Rejected only if the file is at fault."""

    def render(image: pyvips.Image) -> np.ndarray:
        rows, columns = grid(*formats.upright_size(image), preprocessing.max_seqlen)
        return _pixels(image, rows * PATCH, columns * PATCH, preprocessing.background, preprocessing.resize)

    return formats.read(content, render)


def is_blank(pixels: np.ndarray) -> bool:
    """Whether all pixels have one colour, as when a black drawing on transparency is flattened onto black."""
    return bool((pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all())


def thumbnail(content: bytes, side: int = 96) -> bytes:
    """Return an upright WebP on white, at most `side` pixels high and wide."""

    def render(image: pyvips.Image) -> np.ndarray:
        height, width = formats.upright_size(image)
        scale = min(1, side / max(height, width))
        return _pixels(image, max(1, round(height * scale)), max(1, round(width * scale)), "white", "lanczos")

    small = pyvips.Image.new_from_array(formats.read(content, render), interpretation="srgb")
    return small.webpsave_buffer(Q=75, effort=2, keep="none")


def _pixels(image: pyvips.Image, height: int, width: int, background: str, resize: str) -> np.ndarray:
    """Convert to sRGB, flatten alpha, resize, and apply the EXIF orientation. Returns uint8 [height, width, 3]."""
    orientation = formats.orientation(image)
    if orientation >= 5:
        height, width = width, height
    image = _to_srgb(image)
    if image.bands > 3:
        image = (image if image.bands == 4 else image[:4]).flatten(background=BACKGROUNDS[background])
    if (image.height, image.width) != (height, width):
        image = _stretch(image, height, width, resize)
    pixels = np.frombuffer(image.write_to_memory(), np.uint8).reshape(height, width, 3)
    # Autorotate last: the clients resize first, and the order shows in the pixels.
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _to_srgb(image: pyvips.Image) -> pyvips.Image:
    """Convert an image to 8-bit sRGB, keeping any alpha channel."""
    if image.format not in ("uchar", "ushort"):  # TIFF only. The ICC transform would clip floats to nearly black.
        return image.colourspace("srgb").cast("uchar")
    if image.format == "uchar" and not image.get_typeof("icc-profile-data"):
        # The transform leaves every one of these values as it is, and would take most of the time.
        if image.interpretation == "srgb":
            return image
        if image.interpretation == "b-w":
            return image.colourspace("srgb")
    return image.icc_transform("srgb", embedded=True, intent="relative", black_point_compensation=True, depth=8)


def _stretch(image: pyvips.Image, height: int, width: int, resize: str) -> pyvips.Image:
    x_scale = width / image.width
    y_scale = height / image.height
    if resize == "lanczos":
        return image.resize(x_scale, vscale=y_scale, kernel="lanczos3", gap=_REDUCING_GAP)
    to_linear, from_linear = (pyvips.Image.new_from_array(table) for table in _linear_light_tables())
    return (
        image.maplut(to_linear).resize(x_scale, vscale=y_scale, kernel="mks2013", gap=_REDUCING_GAP).maplut(from_linear)
    )


@cache
def _linear_light_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return lookup tables from sRGB to linear light, uint16 [1, 256], and back, uint8 [1, 65536]."""
    coded = np.arange(256)[None] / 255
    linear = np.arange(65536)[None] / 65535
    to_linear = np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    from_linear = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.round(to_linear * 65535).astype(np.uint16), np.round(from_linear * 255).astype(np.uint8)
