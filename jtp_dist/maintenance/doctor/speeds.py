"""Short measurements of what extraction waits for: decoding, the trunk and the cache's disk."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.features.extraction import ImageFile, Unavailable
from jtp_dist.images.decoder import Preprocessing, Rejected
from jtp_dist.model.trunk import Trunk
from jtp_dist.storage import files

log = logging.getLogger(__name__)

LEAST_SECONDS = 1.0  # Of a measurement of the trunk.
DISK_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**21  # About one image's features.


def time_decoding(sample: Sequence[ImageFile], preprocessing: Preprocessing) -> tuple[list[np.ndarray], float]:
    """Return the images that can be decoded, and the seconds that one takes a core, with its reading."""
    images = []
    seconds = []
    for file in sample:
        began = time.perf_counter()
        try:
            images.append(file.decode(preprocessing))
        except (Rejected, Unavailable) as error:
            log.warning("%s: %s", file.path, error)
        else:
            seconds.append(time.perf_counter() - began)
    if not images:
        raise InputError("none of the sampled images can be read. Check the sources' files and their rights.")
    return images, float(np.mean(seconds))


def time_trunk(trunk: Trunk, batch: Sequence[np.ndarray]) -> float:
    """Return the seconds for one image. The trunk must have run before, since its first call loads kernels."""
    began = time.perf_counter()
    images = 0
    while time.perf_counter() - began < LEAST_SECONDS or not images:
        trunk.key_scale(trunk(batch).bfloat16())[-1, -1].item()  # Waits for a GPU.
        images += len(batch)
    return (time.perf_counter() - began) / images


def time_disk(folder: Path) -> tuple[float, float]:
    """Return the bytes a second at which one file is written through to the disk, and read back from it."""
    chunk = os.urandom(_CHUNK_BYTES)  # Some disks compress.
    with files.draft(folder) as path, path.open("w+b") as file:
        began = time.perf_counter()
        while file.tell() < DISK_BYTES:
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
        written = time.perf_counter()
        with suppress(AttributeError):  # macOS cannot drop a file from the page cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        while file.read(_CHUNK_BYTES):
            pass
        return size / (written - began), size / (time.perf_counter() - written)
