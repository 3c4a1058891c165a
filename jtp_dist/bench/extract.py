"""Extraction, from files to shards, beside decoding and batches that are padded to the longest allowed."""

import itertools
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from jtp_dist.bench import baselines, timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result, type_name
from jtp_dist.data.hashes import hash_bytes
from jtp_dist.data.images import decoder
from jtp_dist.data.images.decoder import Preprocessing, Rejected
from jtp_dist.data.images.grid import grid
from jtp_dist.features.extraction import Extractor, ImageFile, Unavailable
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.model.architecture import Sizes
from jtp_dist.model.base import PATCH_NUMBERS
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import machine
from jtp_dist.runtime.compute import choose_device, choose_dtype

# Heights and widths like those of Debian's openclipart-png: many icons and some pages, 430 patches in the mean.
_SHAPES = (
    (100, 100), (744, 1052), (60, 60), (280, 197), (438, 438), (100, 100), (1123, 794), (133, 133),
    (260, 411), (160, 160), (529, 794), (100, 100), (400, 480), (60, 60), (533, 533), (352, 336),
)  # fmt: skip
_ROUNDS = 3
_PLAIN_BATCH = {"cpu": 4, "cuda": 32}


def extract(options: BenchOptions) -> Iterator[Result]:
    return (_measure(options, base) for base in options.bases)


def _measure(options: BenchOptions, base_name: str) -> Result:
    device, base = choose_device(options.device), workload.base(options, base_name)
    dtype, plain_dtype = choose_dtype(device), timing.fastest_type(device, options.quick)
    preprocessing = Preprocessing(64 if options.quick else 1024, base.background, base.resize)
    shapes = _SHAPES[:4] if options.quick else _SHAPES * (32 if device.type == "cuda" else 1)
    folder = options.folder / f"extract-{base_name}"
    folder.mkdir(exist_ok=True)
    files = [_draw(folder / f"{number}.png", shape, number) for number, shape in enumerate(shapes)]
    extractor = Extractor(Trunk.load(base, device, dtype), preprocessing, machine.cores())
    plain = baselines.PlainTrunk(base, device, plain_dtype)

    def refuse(file: ImageFile, error: Rejected | Unavailable) -> None:
        raise error

    def write(some: list[ImageFile]) -> None:
        with ShardWriter(folder / "cache") as writer:
            extractor.write(some, writer, refuse, lambda _: None)

    def write_plainly(some: list[ImageFile]) -> None:
        size = _PLAIN_BATCH[device.type]
        with ThreadPoolExecutor(machine.cores()) as threads:
            decoded = threads.map(lambda file: decoder.decode(file.path.read_bytes(), preprocessing), some)
            for at in range(0, len(some), size):
                batch = plain(list(itertools.islice(decoded, size)), preprocessing.max_seqlen)
                for file, features in zip(some[at : at + size], batch, strict=True):
                    save_file({"features": features.bfloat16().cpu()}, file.path.with_suffix(".safetensors"))

    write(files[:2])
    write_plainly(files[:1])
    limit = timing.Limit(device, dtype, options.quick)
    works = [lambda: write_plainly(files), lambda: write(files), limit.sample]
    theirs, ours, _ = timing.alternate(works, device, 1 if options.quick else _ROUNDS)

    store = FeatureStore(folder / "cache")
    difference = max(
        timing.require_same(
            f"the output for {file.path.name}",
            torch.from_numpy(store.read(str(file.hash)).features).view(torch.bfloat16),
            load_file(file.path.with_suffix(".safetensors"))["features"],
            torch.bfloat16,
        )
        for file in files
    )
    lengths = [rows * columns for rows, columns in (grid(*shape, preprocessing.max_seqlen) for shape in shapes)]
    operations, numbers = _work(base.sizes, lengths)
    return options.result(
        "extract",
        base=base_name,
        ratio=timing.ratio(ours, theirs),
        unit="images/s",
        rate=Rate.of(len(files), ours),
        baseline_rate=Rate.of(len(files), theirs),
        baseline_type=type_name(plain_dtype),
        share_of_limit=limit.share(operations, numbers * dtype.itemsize, ours),
        sizes={"images": len(files), "mean_patches": statistics.mean(lengths)} | vars(base.sizes),
        extra={"feature_difference": difference} | limit.figures(),
    )


def _draw(path: Path, shape: tuple[int, int], seed: int) -> ImageFile:
    """Smooth colours with transparency."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 4), np.uint8)
    Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC).save(path, compress_level=1)
    return ImageFile(path, hash_bytes(path.read_bytes()))


def _work(sizes: Sizes, lengths: list[int]) -> tuple[int, int]:
    """Floating-point operations in products, and the numbers that must pass through memory: weights and features."""
    weights = sizes.width * (PATCH_NUMBERS + sizes.blocks * (4 * sizes.width + 2 * sizes.mlp) + sizes.pooled)
    attention = 2 * sizes.blocks * sizes.width * sum(length**2 for length in lengths)
    return 2 * (weights * sum(lengths) + attention), weights + sizes.width * sum(lengths)
