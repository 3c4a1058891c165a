"""doctor's checks, in the order in which a job would meet their faults."""

import logging
import math
import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from jtp_dist.errors import InputError, explained
from jtp_dist.features.costs import cache_bytes
from jtp_dist.features.extraction import BATCH_PATCHES, ImageFile
from jtp_dist.features.scorer import Scorer
from jtp_dist.images.decoder import Preprocessing
from jtp_dist.images.grid import PATCH
from jtp_dist.kernels.agreement import relative_error
from jtp_dist.kernels.backends import choose_backend
from jtp_dist.maintenance.doctor import speeds
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.locate import choose_base
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import compute, gpu, logs, machine, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources import read_source
from jtp_dist.training.rehearsal import rehearse
from jtp_dist.workspace.library import open_workspace
from jtp_dist.workspace.releases import last_base

log = logging.getLogger(__name__)

DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_SAMPLED_IMAGES = 24
# bf16 is 5% off on a SigLIP of 12 blocks, so this only tells a broken trunk from a working one.
_TRUNK_TOLERANCE = 0.25
_GIB = 2**30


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
        sizes = self._base.sizes
        precisions = {tag.precision for tag in (*manifest.tags, *manifest.rules)}
        scorer = Scorer(self._base, manifest.cache.max_seqlen, self._local, manifest.train)
        rehearse(scorer, manifest.cache.bits, precisions)
        ways = []
        for dtype in dict.fromkeys(compute.choose_dtype(self._device, name) for name in sorted(precisions)):
            backend = choose_backend(manifest.train.backend, self._device, dtype, sizes.width, sizes.attention_heads)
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
        self._images, seconds = speeds.time_decoding(sample, preprocessing)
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
        seconds = speeds.time_trunk(trunk, [self._images[n % len(self._images)] for n in range(max(count, 1))])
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
        writing, reading = speeds.time_disk(folder)
        image_bytes = cache_bytes(self._patches, self._base.sizes, self._manifest.cache.bits) / len(self._patches)
        self.rates["disk"] = writing / image_bytes
        return (
            f"{folder} writes {writing / 1e6:,.0f} MB/s and reads {reading / 1e6:,.0f} MB/s, and has room for the "
            f"features of {shutil.disk_usage(folder).free / image_bytes:,.0f} more images."
        )


def _name(dtype: torch.dtype) -> str:
    return next(name for name, known in compute.DTYPES.items() if known == dtype)
