"""Decode an image file to the model's input pixels, exactly as the tagging clients do. This is thread-safe."""

from dataclasses import dataclass
from functools import cache
from importlib import metadata

import numpy as np
import PIL
import pyvips
import xxhash

from jtp_dist.images import formats, linear_light, loaders
from jtp_dist.images.formats import MAX_FILE_BYTES, MAX_PIXELS, DoesNotFit, measure
from jtp_dist.images.grid import PATCH, grid
from jtp_dist.images.loaders import Rejected

__all__ = [
    "BACKGROUNDS",
    "PREPROCESSING_VERSION",
    "RESIZES",
    "DoesNotFit",
    "Preprocessing",
    "Rejected",
    "decode",
    "decoder_version",
    "is_blank",
    "measure",
    "pixel_digest",
    "thumbnail",
]

PREPROCESSING_VERSION = 1  # Increase this when a file's pixels change, so that all features are extracted again.
_DECODER_REVISION = 2  # Increase this when a rejected file might now be read.
_DIGESTED_SIDE = 1024  # A larger image is digested by a regular sample of its pixels.

BACKGROUNDS = {"black": 0, "grey": 127, "white": 255}
RESIZES = ("lanczos", "mks2013-linear")


@dataclass(frozen=True)
class Preprocessing:
    """The settings that decide an image's pixels: the most patches, the colour behind alpha, and the resize filter."""

    max_seqlen: int
    background: str  # A key of BACKGROUNDS.
    resize: str  # One of RESIZES.


def decoder_version() -> str:
    """Describe the libraries and limits that decide whether a file is rejected. A change retries rejected files."""
    limits = MAX_FILE_BYTES, MAX_PIXELS, formats.MAX_BUFFERED_PIXELS, formats.MAX_SIDE, formats.MAX_CHANNELS
    libvips = ".".join(str(pyvips.version(part)) for part in range(3))
    libraries = f"libvips={libvips} pillow={PIL.__version__}{_optional_versions()}"
    return f"{_DECODER_REVISION} {libraries} limits={','.join(map(str, limits))}"


@cache
def _optional_versions() -> str:
    installed = (found for name in ("pillow-heif", "pillow-jxl-plugin") for found in metadata.distributions(name=name))
    return "".join(dict.fromkeys(f" {found.name}={found.version}" for found in installed))


def decode(content: bytes, preprocessing: Preprocessing) -> np.ndarray:
    """Decode and resize an image to uint8 [rows · 16, columns · 16, 3]. Raise Rejected only if the file is at fault."""

    def render(image: pyvips.Image) -> np.ndarray:
        rows, columns = grid(*loaders.upright_size(image), preprocessing.max_seqlen)
        return _pixels(image, rows * PATCH, columns * PATCH, preprocessing.background, preprocessing.resize)

    return formats.read(content, render)


def is_blank(content: bytes, pixels: np.ndarray) -> bool:
    """Whether flattening has left `pixels` with one colour, as a black drawing on transparency has on black."""

    def least_alpha(image: pyvips.Image) -> np.ndarray:
        image = _to_srgb(image)
        return np.array(image[3].min() if image.bands > 3 else 255)

    has_one_colour = (pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all()
    return bool(has_one_colour and formats.read(content, least_alpha) < 255)


def thumbnail(content: bytes, side: int = 96) -> bytes:
    """Return an upright WebP on white, at most `side` pixels high and wide."""

    def render(image: pyvips.Image) -> np.ndarray:
        height, width = loaders.upright_size(image)
        scale = min(1, side / max(height, width))
        return _pixels(image, max(1, round(height * scale)), max(1, round(width * scale)), "white", "lanczos")

    small = pyvips.Image.new_from_array(formats.read(content, render), interpretation="srgb")
    return small.webpsave_buffer(Q=75, effort=2, keep="none")


def pixel_digest(content: bytes) -> str:
    """A digest of the stored pixels. No metadata affects it, and neither does the compression of a lossless file."""

    def render(image: pyvips.Image) -> np.ndarray:
        step = min(max(image.width, image.height) // _DIGESTED_SIDE + 1, image.width, image.height)
        image = image.colourspace("srgb").cast("uchar")
        image = image if image.hasalpha() else image.bandjoin(255)
        return np.frombuffer(image.subsample(step, step).write_to_memory(), np.uint8)

    return xxhash.xxh3_128_hexdigest(formats.read(content, render).data)


def _pixels(image: pyvips.Image, height: int, width: int, background: str, resize: str) -> np.ndarray:
    """Convert to sRGB, flatten alpha, resize, and apply the EXIF orientation. Returns uint8 [height, width, 3]."""
    orientation = loaders.orientation(image)
    if orientation >= 5:
        height, width = width, height
    image = _to_srgb(image)
    if image.bands > 3:
        image = (image if image.bands == 4 else image[:4]).flatten(background=BACKGROUNDS[background])
    pixels = _stretch(image, height, width, resize)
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


def _stretch(image: pyvips.Image, height: int, width: int, resize: str) -> np.ndarray:
    if (image.height, image.width) != (height, width):
        if resize == "mks2013-linear":
            return linear_light.stretch(image, height, width)
        gap = linear_light.REDUCING_GAP
        image = image.resize(width / image.width, vscale=height / image.height, kernel="lanczos3", gap=gap)
    return np.frombuffer(image.write_to_memory(), np.uint8).reshape(height, width, 3)
