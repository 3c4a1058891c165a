"""Image files to features: decoding runs ahead of the trunk, and shards are written behind it."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from jtp_dist.data.hashes import hash_bytes
from jtp_dist.data.images import decoder
from jtp_dist.data.images.decoder import Preprocessing, Rejected
from jtp_dist.data.images.grid import PATCH
from jtp_dist.data.images.reading import read_picture
from jtp_dist.errors import InputError, Stopped
from jtp_dist.features.shards import Sample, ShardWriter
from jtp_dist.manifest.settings import CacheSettings
from jtp_dist.model.base import Base
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import compute, stop
from jtp_dist.runtime.compute import is_out_of_memory
from jtp_dist.runtime.world import LocalRank

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

# Patches in a batch. A CPU's products are at full rate early, and larger activations fall out of its cache.
BATCH_PATCHES = {"cpu": 2048, "cuda": 32768}
_MOST_DECODERS = 16


class Unavailable(Exception):
    """The file is not what was planned: changed, gone or unreadable. The image itself may be sound."""


@dataclass(frozen=True)
class ImageFile:
    path: Path
    hash: str | None = None  # What its bytes must hash to, if that is known.
    hashes_folder: Path | None = field(default=None, compare=False)  # The workspace's, which has the tars' indexes.

    def read(self) -> bytes:
        try:
            content = read_picture(self.path, self.hashes_folder)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
            raise Unavailable(f"could not be read ({error.strerror})") from None
        if self.hash and hash_bytes(content) != self.hash:
            raise Unavailable("has changed since it was planned")
        return content


@dataclass(frozen=True)
class Decoded:
    file: ImageFile
    pixels: np.ndarray
    blank: bool

    @property
    def patches(self) -> int:
        return self.pixels.size // (3 * PATCH * PATCH)


def prefetch(work: Callable[[T], R], items: Iterable[T], workers: int, depth: int) -> Iterator[R]:
    """Like `map`, but in threads, and at most `depth` items ahead of the consumer."""
    if workers == 0:
        yield from map(work, items)
        return
    threads = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(threads.submit(work, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


class Extractor:
    def __init__(self, trunk: Trunk, preprocessing: Preprocessing, workers: int, batch: int | None = None) -> None:
        """`batch` counts images. Without it, a batch is filled with patches."""
        self._trunk, self._preprocessing, self._workers = trunk, preprocessing, workers
        self._most_patches = batch * preprocessing.max_seqlen if batch else BATCH_PATCHES[trunk.device.type]
        self._most_images = batch or self._most_patches

    @classmethod
    def load(cls, base: Base, max_seqlen: int, settings: CacheSettings, local: LocalRank) -> "Extractor":
        """Load the trunk onto this rank's device."""
        device, cores = compute.take_device(local)
        dtype = compute.choose_dtype(device)
        log.debug("loading the trunk on %s in %s, with %d threads", device, dtype, torch.get_num_threads())
        trunk = Trunk.load(base, device, dtype)
        base.check_unchanged()
        workers = min(cores, _MOST_DECODERS) if settings.workers < 0 else settings.workers
        return cls(trunk, Preprocessing(max_seqlen, base.background, base.resize), workers, settings.batch)

    def features(
        self, wanted: Iterable[ImageFile], failed: Callable[[ImageFile, Rejected | Unavailable], None]
    ) -> Iterator[tuple[list[Decoded], Tensor, Tensor]]:
        """Batches of images, with their bf16 features and key scales end to end, on the device."""
        batch: list[Decoded] = []
        depth = 2 * (self._workers + self._most_patches // self._preprocessing.max_seqlen)
        for file, decoded in prefetch(self._decode, wanted, self._workers, depth):
            stop.check()
            if not isinstance(decoded, Decoded):
                failed(file, decoded)
                continue
            patches = decoded.patches + sum(image.patches for image in batch)
            if batch and (patches > self._most_patches or len(batch) >= self._most_images):
                yield from self._run(batch)
                batch = []
            batch.append(decoded)
        if batch:
            yield from self._run(batch)

    def write(
        self,
        wanted: Iterable[ImageFile],
        writer: ShardWriter,
        failed: Callable[[ImageFile, Rejected | Unavailable], None],
        done: Callable[[int], None],
    ) -> None:
        def store(batch: list[Decoded], features: Tensor, key_scale: Tensor, copied: torch.cuda.Event | None) -> None:
            if copied:
                copied.synchronize()
            if not np.isfinite(key_scale.numpy()).all():
                raise InputError(
                    f"the base gives features that are not finite, on {batch[0].file.path}. Check its file."
                )
            lengths = [image.patches for image in batch]
            for image, x, scale in zip(batch, features.split(lengths), key_scale.split(lengths), strict=True):
                assert image.file.hash
                writer.add(image.file.hash, Sample(x.view(torch.uint16).numpy(), scale.numpy()), image.blank)
            done(len(batch))

        # From a GPU these copies land in pinned memory, and only the writing thread waits for them.
        copies = (
            (batch, features.to("cpu", non_blocking=True), scale.to("cpu", non_blocking=True), self._record_event())
            for batch, features, scale in self.features(wanted, failed)
        )
        for _ in prefetch(lambda copy: store(*copy), copies, workers=1, depth=2):
            pass

    def _record_event(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self._trunk.device.type == "cuda" else None

    def _decode(self, file: ImageFile) -> tuple[ImageFile, Decoded | Rejected | Unavailable]:
        try:
            pixels = decoder.decode(file.read(), self._preprocessing)
        except (Rejected, Unavailable) as error:
            return file, error
        return file, Decoded(file, pixels, decoder.is_blank(pixels))

    def _run(self, batch: list[Decoded]) -> Iterator[tuple[list[Decoded], Tensor, Tensor]]:
        try:
            features = self._trunk([image.pixels for image in batch]).bfloat16()
            key_scale = self._trunk.key_scale(features)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise Stopped("out of memory on one image. Lower cache.max_seqlen, or run fewer ranks.") from error
        else:
            yield batch, features, key_scale
            return
        # Only outside the `except` block are the traceback, and the activations that it holds, gone.
        half = len(batch) // 2
        self._most_patches = sum(image.patches for image in batch) // 2
        log.warning("out of memory on %d images at once; going on with half as many", len(batch))
        yield from self._run(batch[:half])
        yield from self._run(batch[half:])
