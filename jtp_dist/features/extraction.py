"""Image files to features: decoding runs ahead of the trunk, and shards are written behind it."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from jtp_dist.errors import RESUMABLE, InputError, Stopped
from jtp_dist.features.samples import Sample
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.upload import download_sample
from jtp_dist.images import decoder, memory
from jtp_dist.images.decoder import DoesNotFit, Preprocessing, Rejected
from jtp_dist.images.grid import PATCH
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.manifest.settings import CacheSettings
from jtp_dist.model.base import Base
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import compute, phases, stop
from jtp_dist.runtime.compute import is_out_of_memory
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources.reading import Location, locate
from jtp_dist.sources.tars import UnreadableTar

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

# Patches in a batch. A CPU's products are at full rate early, and larger activations fall out of its cache.
BATCH_PATCHES = {"cpu": 2048, "cuda": 32768}
# Batches that may wait for the writer. An H100 fills eight in under a second, and they pin about 600 MB.
_QUEUED_BATCHES = {"cpu": 2, "cuda": 8}


class Unavailable(Exception):
    """The file is not what was planned: changed, gone or unreadable. The next run tries it again."""


class Oversized(Unavailable):
    """The image is too large for today's memory. That may last, so its tags are not trained again for its sake."""


@dataclass(frozen=True)
class ImageFile:
    path: Path
    hash: str | None = None  # What its bytes must hash to, if that is known.
    hashes_folder: Path | None = field(default=None, compare=False)  # The workspace's, which has the tars' indexes.

    def read(self) -> bytes:
        with _unreadable_as_unavailable():
            return self._read(locate(self.path, self.hashes_folder))

    @phases.timed("decoding")
    def decode(self, preprocessing: Preprocessing) -> "Decoded":
        """Read and decode the image, within the memory budget. Raises Rejected or Unavailable."""
        try:
            with _unreadable_as_unavailable():
                location = locate(self.path, self.hashes_folder)
                with memory.for_files.admit(location.size):
                    content = self._read(location)
                    pixels = decoder.decode(content, preprocessing)
                    return Decoded(self, pixels, decoder.is_blank(content, pixels))
        except DoesNotFit as error:
            log.warning("%s %s. It is left out of this run. Shrink it, or allow more memory", self.path, error)
            raise Oversized(str(error)) from None
        except MemoryError as error:
            raise Stopped(
                f"out of memory at {self.path}. Lower cache.workers, or run fewer ranks. {RESUMABLE}"
            ) from error

    def _read(self, location: Location) -> bytes:
        content = location.read()
        if self.hash and hash_bytes(content) != self.hash:
            raise Unavailable("has changed since it was planned")
        return content


@contextmanager
def _unreadable_as_unavailable() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise Unavailable(f"could not be read ({error.strerror})") from None
    except UnreadableTar as error:
        raise Unavailable(f"could not be read ({error})") from None


@dataclass(frozen=True)
class Decoded:
    file: ImageFile
    pixels: np.ndarray
    blank: bool

    @property
    def patches(self) -> int:
        return self.pixels.size // (3 * PATCH * PATCH)


@dataclass(frozen=True)
class _Downloaded:
    """A batch on its way to the host. `samples` and `finite` are filled once `copied` has happened."""

    batch: list[Decoded]
    samples: list[Sample]
    finite: Tensor
    copied: torch.cuda.Event | None


def prefetch(
    work: Callable[[T], R], items: Iterable[T], workers: int, depth: int, device: torch.device | None = None
) -> Iterator[R]:
    """Like `map`, but in threads, and at most `depth` items ahead of the consumer. Work on a GPU needs its `device`."""
    if workers == 0:
        yield from map(work, items)
        return
    threads = ThreadPoolExecutor(workers, initializer=partial(compute.enter_device, device) if device else None)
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
        self._trunk = trunk
        self._preprocessing = preprocessing
        self._workers = workers
        self._most_patches = batch * preprocessing.max_seqlen if batch else BATCH_PATCHES[trunk.device.type]
        self._most_images = batch or self._most_patches

    @classmethod
    def load(cls, base: Base, max_seqlen: int, settings: CacheSettings, local: LocalRank) -> "Extractor":
        """Load the trunk onto this rank's device."""
        device, cores = compute.take_device(local)
        dtype = compute.choose_trunk_dtype(device)
        log.debug("loading the trunk on %s in %s, with %d threads", device, dtype, torch.get_num_threads())
        trunk = Trunk.load(base, device, dtype)
        base.check_unchanged()
        workers = cores if settings.workers < 0 else settings.workers
        memory.plan_for(workers, local.local_ranks)
        return cls(trunk, Preprocessing(max_seqlen, base.background, base.resize), workers, settings.batch)

    def features(
        self, wanted: Iterable[ImageFile], failed: Callable[[ImageFile, Rejected | Unavailable], None]
    ) -> Iterator[tuple[list[Decoded], Tensor, Tensor]]:
        """Batches of images, with their bf16 features and key scales end to end, on the device."""
        batch: list[Decoded] = []
        # Images come in order, so the others must get well ahead while a huge one is decoded.
        depth = 4 * (self._workers + self._most_patches // self._preprocessing.max_seqlen)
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
        device = self._trunk.device

        def download(batch: list[Decoded], features: Tensor, key_scale: Tensor) -> _Downloaded:
            """From a GPU these copies land in pinned memory, and only the writing thread waits for them."""
            lengths = [image.patches for image in batch]
            with phases.timed("writing"):
                pairs = zip(features.split(lengths), key_scale.split(lengths), strict=True)
                samples = [download_sample(*pair, writer.bits) for pair in pairs]
                finite = key_scale.isfinite().all().to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
            return _Downloaded(batch, samples, finite, copied)

        def store(downloaded: _Downloaded) -> None:
            if downloaded.copied:
                with phases.timed("trunk"):
                    downloaded.copied.synchronize()
            if not downloaded.finite:
                path = downloaded.batch[0].file.path
                raise InputError(f"the base gives features that are not finite, on {path}. Check its file.")
            for image, sample in zip(downloaded.batch, downloaded.samples, strict=True):
                assert image.file.hash
                writer.add(image.file.hash, sample, image.blank)
            done(len(downloaded.batch))

        batches = starmap(download, self.features(wanted, failed))
        for _ in prefetch(store, batches, workers=1, depth=_QUEUED_BATCHES[device.type], device=device):
            pass

    def _decode(self, file: ImageFile) -> tuple[ImageFile, Decoded | Rejected | Unavailable]:
        try:
            return file, file.decode(self._preprocessing)
        except (Rejected, Unavailable) as error:
            return file, error

    def _run(self, batch: list[Decoded]) -> Iterator[tuple[list[Decoded], Tensor, Tensor]]:
        try:
            with phases.timed("trunk"):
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
