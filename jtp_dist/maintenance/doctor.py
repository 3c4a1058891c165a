"""Whether this machine can run a job, and how fast. The checks come in the order in which a job would meet faults."""

import logging
import math
import os
import re
import shutil
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image

from jtp_dist.errors import InputError, explained
from jtp_dist.features.costs import cache_bytes
from jtp_dist.features.extraction import BATCH_PATCHES, ImageFile, Unavailable
from jtp_dist.features.scorer import Scorer
from jtp_dist.images.decoder import Preprocessing, Rejected
from jtp_dist.images.grid import PATCH
from jtp_dist.kernels.agreement import relative_error
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.model.architecture import Sizes
from jtp_dist.model.bases import hydra35
from jtp_dist.model.locate import choose_base
from jtp_dist.model.synthetic import random_base
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import compute, gpu, logs, machine, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources import read_source
from jtp_dist.sources.tree import TreeSource
from jtp_dist.storage import files
from jtp_dist.training.rehearsal import rehearse
from jtp_dist.workspace.library import open_workspace
from jtp_dist.workspace.releases import last_base

log = logging.getLogger(__name__)

DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_SAMPLED_IMAGES = 24
# bf16 is 5% off on a SigLIP of 12 blocks, so this only tells a broken trunk from a working one.
_TRUNK_TOLERANCE = 0.25
_GIB = 2**30
LEAST_SECONDS = 1.0  # Of a measurement of the trunk.
DISK_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**21  # About one image's features.

# Hydra 3.5's, which asks more of decoding and of the pool than JTP-3. The blocks are all alike, so one stands for all.
TRIAL_SIZES = Sizes(width=1152, blocks=1, mlp=4304, attention_heads=32, head_size=64, hidden=5120, tags=4)
PUBLISHED_BLOCKS = 27
TRIAL_IMAGE = (2304, 1728)  # 4 megapixels.


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "failed", "skipped"]
    text: str
    warnings: list[str] = field(default_factory=list)


class Examination:
    """Each check leaves on the object what later checks need of it."""

    def __init__(self, manifest: Manifest, device: str, blocks: int | None = None) -> None:
        """With `blocks`, the trunk's speed is given for so many blocks, whatever the base has."""
        self._manifest = manifest
        self._local = LocalRank(device)
        self._blocks = blocks
        self.rates: dict[str, float] = {}  # The images a second that each step of extraction allows this node.
        self.source_images = 0

    def findings(self) -> Iterator[Finding]:
        checks: dict[str, tuple[Callable[[], str], set[str]]] = {  # Each with the checks that it builds on.
            "device": (self._check_device, set()),
            "compiler": (self._check_compiler, {"device"}),
            "workspace": (self._check_workspace, set()),
            "base": (self._check_base, {"workspace"}),
            "training": (self._check_training, {"device", "base"}),
            "decoding": (self._check_decoding, {"base"}),
            "trunk": (self._check_trunk, {"device", "decoding"}),
            "disk": (self._check_disk, {"decoding"}),
        }
        passed: set[str] = set()
        for name, (check, needs) in checks.items():
            stop.check()
            if not needs <= passed:
                yield Finding(name, "skipped", f"It needs: {', '.join(sorted(needs - passed))}.")
                continue
            with logs.collected() as warnings:
                try:
                    text = check()
                    passed.add(name)
                except Exception as error:
                    stop.check()
                    text = str(explained(error))
            yield Finding(name, "failed" if name not in passed else "warning" if warnings else "ok", text, warnings)

    @property
    def cores_for_each_gpu(self) -> int | None:
        """The cores that decode these images as fast as one GPU takes them. Call this after every check has passed."""
        if self._device.type == "cpu":
            return None
        return math.ceil(machine.cores() * self.rates["trunk"] / self.rates["decoding"] / len(self._devices))

    def _check_device(self) -> str:
        self._device, cores = compute.take_device(self._local)
        host = f"{cores} cores and {machine.memory() / _GIB:.0f} GiB of memory, with torch {torch.__version__}"
        self._devices = [self._device]
        if self._device.type == "cpu":
            return f"The CPU: {host}."
        if not self._local.device.startswith("cuda:"):
            self._devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
        for device in reversed(self._devices):  # The first is then the current one again.
            gpu.prepare(device)
            share = gpu.memory_share(device, ranks=1)
            if share < (total := torch.cuda.get_device_properties(device).total_memory):
                log.warning("other programs leave only %.0f of %.0f GiB on %s", share / _GIB, total / _GIB, device)
        driver = re.search(r"\d+\.\d+(\.\d+)?", DRIVER_VERSION.read_text()) if DRIVER_VERSION.exists() else None
        return (
            f"{len(self._devices)} × {torch.cuda.get_device_name(self._device)} of {total / _GIB:.0f} GiB, with driver "
            f"{driver[0] if driver else 'unknown'}. The node has {host} for CUDA {torch.version.cuda}."
        )

    def _check_compiler(self) -> str:
        if self._device.type == "cpu":
            return "None is needed."
        compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which(os.environ.get("CC", "clang"))
        header = Path(sysconfig.get_path("include"), "Python.h")
        if compiler and header.exists():
            return f"Triton builds its launchers with {compiler} and {header}."
        log.warning("Triton cannot build its launchers. On Debian and Ubuntu, install gcc and python3-dev")
        return (
            f"{header} is missing." if compiler else "There is no gcc or clang on the PATH, and CC names no compiler."
        )

    def _check_workspace(self) -> str:
        self._workspace = open_workspace(self._manifest)
        return f"{self._workspace.root} is writable, and has file locks and symbolic links."

    def _check_base(self) -> str:
        self._base = choose_base(self._manifest.model, self._workspace.root, last_base(self._workspace))
        return f"{self._base.title}, at up to {self._manifest.cache.max_seqlen:,} patches."

    def _check_training(self) -> str:
        manifest = self._manifest
        precisions = {tag.precision for tag in (*manifest.tags, *manifest.rules)}
        scorer = Scorer(self._base, manifest.cache.max_seqlen, self._local, manifest.train)
        rehearse(scorer, manifest.cache.bits, precisions)
        ways = []
        backends = {layout.dtype: layout.backend for layout in map(scorer.layout, sorted(precisions))}
        for dtype, backend in backends.items():
            kernels = "Triton's kernels, which agree with PyTorch's" if "Triton" in backend.__name__ else "PyTorch"
            ways.append(f"in {_name(dtype)} with {kernels}")
        return f"A trial tag was stepped, solved and saved, {' and '.join(ways)}."

    def _check_decoding(self) -> str:
        manifest = self._manifest
        names = [tag.name for tag in manifest.tags]
        listings = [
            read_source(source, names, self._workspace.demo, hashes_folder=self._workspace.hashes)
            for source in manifest.sources
        ]
        paths = [(listing.root, entry.path) for listing in listings for entry in listing.entries]
        self.source_images = len(paths)
        chosen = np.random.default_rng(0).permutation(len(paths))[:_SAMPLED_IMAGES]
        sample = [ImageFile(Path(*paths[number]), hashes_folder=self._workspace.hashes) for number in chosen]
        preprocessing = Preprocessing(manifest.cache.max_seqlen, self._base.background, self._base.resize)
        self._images, seconds = time_decoding(sample, preprocessing)
        self._patches = np.array([image.size // (3 * PATCH**2) for image in self._images])
        self.rates["decoding"] = machine.cores() / seconds
        return f"An image takes a core {1000 * seconds:,.0f} ms, in a sample of {len(self._images)}."

    def _check_trunk(self) -> str:
        dtype = compute.choose_trunk_dtype(self._device)
        trunk = Trunk.load(self._base, self._device, dtype)
        largest = [self._images[self._patches.argmax()]]
        features = trunk(largest)
        if not features.isfinite().all():
            raise InputError(f"the base gives features that are not finite in {_name(dtype)}. Check its file.")
        count = self._manifest.cache.batch or BATCH_PATCHES[self._device.type] // int(self._patches.mean())
        seconds = time_trunk(trunk, [self._images[n % len(self._images)] for n in range(max(count, 1))])
        seconds *= (self._blocks or self._base.sizes.blocks) / self._base.sizes.blocks
        self.rates["trunk"] = len(self._devices) / seconds
        text = f"An image takes {1000 * seconds:,.1f} ms on {self._device}, in {_name(dtype)}."
        if dtype == torch.float32:
            return text
        error = relative_error(features, Trunk.load(self._base, self._device, torch.float32)(largest))
        if error > _TRUNK_TOLERANCE:
            log.warning("the trunk's features in %s are far from those in float32", _name(dtype))
        return f"{text} Its features are {error:.2%} off those in float32."

    def _check_disk(self) -> str:
        folder = self._workspace.cache
        writing, reading = time_disk(folder)
        image_bytes = cache_bytes(self._patches, self._base.sizes, self._manifest.cache.bits) / len(self._patches)
        self.rates["disk"] = writing / image_bytes
        return (
            f"{folder} writes {writing / 1e6:,.0f} MB/s and reads {reading / 1e6:,.0f} MB/s, and has room for the "
            f"features of {shutil.disk_usage(folder).free / image_bytes:,.0f} more images."
        )


def _name(dtype: torch.dtype) -> str:
    return next(name for name, known in compute.DTYPES.items() if known == dtype)


def time_decoding(sample: Sequence[ImageFile], preprocessing: Preprocessing) -> tuple[list[np.ndarray], float]:
    """Return the images that can be decoded, and the seconds that one takes a core, with its reading."""
    images = []
    seconds = []
    for file in sample:
        began = time.perf_counter()
        try:
            images.append(file.decode(preprocessing).pixels)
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


def trial_manifest(folder: Path) -> Manifest:
    """The job to examine without a manifest. This writes a random base, a JPEG and a PNG into `folder`."""
    base = folder / "base.safetensors"
    base.write_bytes(random_base(hydra35.ARCHITECTURE, TRIAL_SIZES, "random weights at Hydra 3.5's sizes"))
    images = folder / "images" / "trial"
    images.mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 256, (TRIAL_IMAGE[1] // 16, TRIAL_IMAGE[0] // 16, 3), np.uint8)
    image = Image.fromarray(noise).resize(TRIAL_IMAGE)
    image.save(images / "0.jpg", quality=90)
    image.save(images / "1.png", compress_level=1)
    source = TreeSource.model_validate({"path": images.parent})
    return Manifest(model=str(base), workspace=folder / "workspace", sources=(source,), tags=(Tag(name="trial"),))
