"""The libraries that open each format. All hand over a libvips image, and decode nothing before it is asked for."""

import importlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pyvips
from PIL import Image, ImageFile

from jtp_dist.images import headers

OPTIONAL_PACKAGES = {"HEIC": "pillow_heif", "JPEG XL": "pillow_jxl"}


class Rejected(Exception):
    """The file's content is at fault, so trying again would not help. The message is the reason."""


@dataclass(frozen=True)
class Opened:
    """A file whose header has been read."""

    height: int  # Upright.
    width: int
    first_frame: Callable[[], pyvips.Image]
    interlaced: bool = False
    channels: int = 4
    bytes_per_number: int = 1


def orientation(image: pyvips.Image) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    value = image.get("orientation") if image.get_typeof("orientation") else 1
    return value if 1 <= value <= 8 else 1


def upright_size(image: pyvips.Image) -> tuple[int, int]:
    """Return (height, width) after the EXIF orientation is applied."""
    return (image.width, image.height) if orientation(image) >= 5 else (image.height, image.width)


def with_libvips(operation: str, content: bytes) -> Opened:
    """The caller keeps `content` alive, since libvips reads it in place."""
    # "truncated" is not strict enough: it lets a cut TIFF through.
    source = pyvips.Source.new_from_memory(content)
    return _opened(pyvips.Operation.call(operation, source, access="sequential", fail_on="error"))


def _opened(image: pyvips.Image) -> Opened:
    bytes_per_number = {"uchar": 1, "ushort": 2, "double": 8}.get(image.format, 4)
    return Opened(
        *upright_size(image), lambda: image, bool(image.get_typeof("interlaced")), image.bands, bytes_per_number
    )


def jpeg_without_end_mark(content: bytes) -> Opened:
    """Add the mark. If more than that is missing, libjpeg only warns, so warnings count as errors here."""
    return _opened(pyvips.Image.jpegload_buffer(content + headers.END_OF_JPEG, access="sequential", fail_on="warning"))


def with_pillow(reader: type[ImageFile.ImageFile], content: bytes) -> Opened:
    opened = reader(io.BytesIO(content))
    return Opened(opened.height, opened.width, lambda: _from_pillow(opened))


def heic(content: bytes) -> Opened:
    """libheif turns the image upright itself."""
    file = _optional_package("HEIC").open_heif(io.BytesIO(content))
    width, height = file.size
    return Opened(height, width, lambda: _with_profile(_from_pillow(file.to_pillow()), file.info.get("icc_profile")))


def jpeg_xl(content: bytes) -> Opened:
    """libjxl turns the image upright itself. The package decodes as it opens, so the header is read here."""
    package = _optional_package("JPEG XL")
    header = headers.read_jxl_header(content)
    if header.animated:  # The package would give the last frame.
        raise Rejected("an animated JPEG XL image, which is not read; convert its first frame to PNG")

    def first_frame() -> pyvips.Image:
        is_jpeg, found, data, profile, *_ = package.Decoder(num_threads=0)(content)
        if is_jpeg:  # A JPEG that was packed without loss comes back byte for byte.
            return pyvips.Image.jpegload_buffer(bytes(data), access="sequential", fail_on="error")
        decoded = Image.frombytes(found.mode.replace("F;16", "F"), (found.width, found.height), bytes(data))
        return _with_profile(_from_pillow(decoded), profile)

    return Opened(header.height, header.width, first_frame)


def _optional_package(format: str) -> ModuleType:
    try:
        return importlib.import_module(OPTIONAL_PACKAGES[format])
    except ImportError:
        raise Rejected(f'a {format} image, which needs an extra: pip install "jtp-dist[formats]"') from None


def _from_pillow(opened: Image.Image) -> pyvips.Image:
    if opened.mode.startswith(("I", "F")):  # Grey of more than 8 bits, which Pillow's own conversion would clip.
        grey = np.asarray(opened).clip(0, 1) * 65535 if opened.mode == "F" else np.asarray(opened)
        return pyvips.Image.new_from_array(grey.astype(np.uint16), interpretation="grey16")
    mode = "RGBA" if opened.has_transparency_data else "RGB"
    pixels = (opened if opened.mode == mode else opened.convert(mode)).tobytes()
    image = pyvips.Image.new_from_memory(pixels, opened.width, opened.height, len(mode), "uchar")
    return image.copy(interpretation="srgb")


def _with_profile(image: pyvips.Image, profile: bytes | None) -> pyvips.Image:
    if profile:
        image = image.copy()
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", bytes(profile))
    return image
