"""Extraction, from files to shards, beside batches that are padded to the longest allowed; and its decoding alone."""

import io
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyvips
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from jtp_dist.bench import baselines, timing, workload
from jtp_dist.bench.result import BenchOptions, Rate, Result, type_name
from jtp_dist.errors import JtpDistError
from jtp_dist.features.extraction import Extractor, ImageFile, Unavailable
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import upload_sample
from jtp_dist.images import decoder, linear_light
from jtp_dist.images.decoder import Preprocessing, Rejected
from jtp_dist.images.grid import PATCH, grid
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.manifest.settings import CacheSettings
from jtp_dist.model.architecture import Sizes
from jtp_dist.model.base import PATCH_NUMBERS, Base
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import machine
from jtp_dist.runtime.compute import choose_device, choose_trunk_dtype

# Heights and widths like those of Debian's openclipart-png: many icons and some pages, 440 patches in the mean.
_SHAPES = ((100, 100), (744, 1052), (60, 60), (280, 197), (438, 438), (133, 133), (533, 533), (352, 336))
_FORMATS = ("jpeg", "png")
_SETTINGS = {"jtp3": ("black", "lanczos"), "hydra35": ("white", "mks2013-linear")}
_PHOTO_SHAPES = ((1728, 2304), (2450, 1633), (2000, 2000), (1500, 2667))  # Heights and widths.
_QUICK_PHOTO_SHAPES = ((300, 400),)
_DETAIL = ((6, 0.65), (60, 0.25), (700, 0.1))  # The cells across a layer of noise, and that layer's share.
_DECODING_ROUNDS = 5
_ROUNDS = 3
_PUBLISHED_BLOCKS = 27
_EXTRACTED_PHOTOS = 2  # One batch on a CPU, which takes seconds for each.
_IMAGES_ON_A_GPU = 256
_PLAIN_BATCH = {"cpu": 4, "cuda": 32}


def extract(options: BenchOptions) -> Iterator[Result]:
    """Small images with transparency, and then 4-megapixel files of each format."""
    shapes = _SHAPES[:4] if options.quick else _SHAPES
    sets = {"extract": [_draw(shape, seed) for seed, shape in enumerate(shapes)]}
    sets |= {f"extract-{format}": _photos(format, options.quick)[:_EXTRACTED_PHOTOS] for format in _FORMATS}
    with options.scratch() as folder:
        # The bases' trunks have the same sizes, so one file serves all. Only their preprocessing differs.
        base = workload.base(options, options.bases[0])
        if not options.quick:
            base = _at_the_published_depth(base, folder / "base.safetensors")
        for name, contents in sets.items():
            for base_name in options.bases:
                yield _measure(options, name, base_name, base, contents)


def _at_the_published_depth(base: Base, path: Path) -> Base:
    """Repeat a base's blocks, so that decoding and writing weigh as much beside the trunk as in a real job."""
    tensors = load_file(base.path)
    for block in range(base.sizes.blocks, _PUBLISHED_BLOCKS):
        prefix = f"blocks.{block % base.sizes.blocks}."
        for name in [name for name in tensors if name.startswith(prefix)]:
            tensors[f"blocks.{block}.{name.removeprefix(prefix)}"] = tensors[name].clone()
    save_file(tensors, path, safe_open(base.path, "pt").metadata())
    return Base.open(path)


def _measure(options: BenchOptions, name: str, base_name: str, base: Base, contents: list[bytes]) -> Result:
    device = choose_device(options.device)
    bits = CacheSettings().bits
    dtype = choose_trunk_dtype(device)
    plain_dtype = timing.fastest_type(device, options.quick)
    preprocessing = Preprocessing(64 if options.quick else 1024, *_SETTINGS[base_name])
    if device.type == "cuda" and not options.quick:  # Decoders ignore the bytes after a file's end.
        contents = [contents[number % len(contents)] + bytes(number) for number in range(_IMAGES_ON_A_GPU)]
    folder = options.folder / f"{name}-{base_name}"
    folder.mkdir(exist_ok=True)
    files = [ImageFile(folder / str(number), hash_bytes(content)) for number, content in enumerate(contents)]
    for file, content in zip(files, contents, strict=True):
        file.path.write_bytes(content)
    extractor = Extractor(Trunk.load(base, device, dtype), preprocessing, machine.cores())
    plain = baselines.PlainTrunk(base, device, plain_dtype)

    def refuse(file: ImageFile, error: Rejected | Unavailable) -> None:
        raise error

    def write(some: list[ImageFile]) -> None:
        with ShardWriter(folder / "cache", bits) as writer:
            extractor.write(some, writer, refuse, lambda _: None)

    def write_plainly(some: list[ImageFile]) -> None:
        size = _PLAIN_BATCH[device.type]
        with ThreadPoolExecutor(machine.cores()) as threads:
            decoded = threads.map(lambda file: _decode_plainly(file.path.read_bytes(), preprocessing), some)
            for at in range(0, len(some), size):
                batch = plain(list(itertools.islice(decoded, size)), preprocessing.max_seqlen)
                for file, features in zip(some[at : at + size], batch, strict=True):
                    save_file({"features": features.bfloat16().cpu()}, file.path.with_suffix(".safetensors"))

    write(files[:2])
    write_plainly(files[:1])
    limit = timing.Limit(device, dtype, options.quick)
    works = [lambda: write_plainly(files), lambda: write(files), limit.sample]
    theirs, ours, _ = timing.alternate(works, device, 1 if options.quick else _ROUNDS)

    store = FeatureStore(folder / "cache", bits=bits)
    difference = max(
        timing.require_same(
            f"the output for {file.path.name}",
            upload_sample(store.read(str(file.hash)), device)[0],
            load_file(file.path.with_suffix(".safetensors"))["features"],
            torch.bfloat16,
        )
        for file in files
    )
    lengths = [math.prod(grid(*decoder.measure(content), preprocessing.max_seqlen)) for content in contents]
    operations, numbers = _work(base.sizes, lengths)
    return options.result(
        name,
        base=base_name,
        ratio=timing.ratio(ours, theirs),
        unit="images/s",
        rate=Rate.of(len(files), ours),
        baseline_rate=Rate.of(len(files), theirs),
        type=type_name(dtype),
        baseline_type=type_name(plain_dtype),
        share_of_limit=limit.share(operations, numbers * dtype.itemsize, ours),
        sizes={"images": len(files), "mean_patches": statistics.mean(lengths), "bits": bits} | vars(base.sizes),
        extra={"feature_difference": difference} | limit.figures(),
    )


def _draw(shape: tuple[int, int], seed: int) -> bytes:
    """A PNG of smooth colours with transparency."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 4), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC).save(file, "png", compress_level=1)
    return file.getvalue()


def _work(sizes: Sizes, lengths: list[int]) -> tuple[int, int]:
    """Floating-point operations in products, and the numbers that must pass through memory: weights and features."""
    weights = sizes.width * (PATCH_NUMBERS + sizes.blocks * (4 * sizes.width + 2 * sizes.mlp) + sizes.pooled)
    attention = 2 * sizes.blocks * sizes.width * sum(length**2 for length in lengths)
    return 2 * (weights * sum(lengths) + attention), weights + sizes.width * sum(lengths)


def decode(options: BenchOptions) -> Iterator[Result]:
    """Decoding 4-megapixel files to the trunk's pixels on one core, beside libvips alone, as the clients use it."""
    for format in _FORMATS:
        contents = _photos(format, options.quick)
        for base in options.bases:
            yield _measure_decoding(options, base, format, contents)


def _photos(format: str, quick: bool) -> list[bytes]:
    """Draw files with detail at three scales. They compress as photos do: to about 0.8 MB as JPEG, and 6 MB as PNG."""
    contents = []
    for seed, shape in enumerate(_QUICK_PHOTO_SHAPES if quick else _PHOTO_SHAPES):
        random = np.random.default_rng(seed)
        pixels = np.zeros((*shape, 3), np.float32)
        for cells, share in _DETAIL:
            noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
            pixels += np.float32(share) * np.asarray(noise.resize(shape[::-1], Image.Resampling.BICUBIC))
        file = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(file, format, quality=90, compress_level=1)
        contents.append(file.getvalue())
    return contents


def _decode_plainly(content: bytes, preprocessing: Preprocessing) -> np.ndarray:
    """Decode an upright sRGB file without a profile. The clients' ICC transform would change nothing here."""
    image = pyvips.Image.new_from_buffer(content, "", access="sequential")
    height, width = (PATCH * side for side in grid(image.height, image.width, preprocessing.max_seqlen))
    if image.hasalpha():
        image = image.flatten(background=decoder.BACKGROUNDS[preprocessing.background])
    if (height, width) == (image.height, image.width):
        return image.numpy()
    if preprocessing.resize == "mks2013-linear":
        return linear_light.stretch_with_libvips(image, height, width)
    gap = linear_light.REDUCING_GAP
    return image.resize(width / image.width, vscale=height / image.height, kernel="lanczos3", gap=gap).numpy()


def _measure_decoding(options: BenchOptions, base: str, format: str, contents: list[bytes]) -> Result:
    preprocessing = Preprocessing(64 if options.quick else 1024, *_SETTINGS[base])
    for content in contents:
        if not np.array_equal(decoder.decode(content, preprocessing), _decode_plainly(content, preprocessing)):
            raise JtpDistError(f"bench: a {format} file's pixels differ from the baseline's. Please report this.")

    def core_seconds(way: Callable[[bytes, Preprocessing], np.ndarray]) -> float:
        began = time.process_time()
        for content in contents:
            way(content, preprocessing)
        return time.process_time() - began

    rounds = [
        (core_seconds(decoder.decode), core_seconds(_decode_plainly))
        for _ in range(1 if options.quick else _DECODING_ROUNDS)
    ]
    ours, theirs = map(list, zip(*rounds, strict=True))
    return options.result(
        f"decode-{format}",
        base=base,
        ratio=timing.ratio(ours, theirs),
        unit="images/core-second",
        rate=Rate.of(len(contents), ours),
        baseline_rate=Rate.of(len(contents), theirs),
        threads=1,
        sizes={"images": len(contents), "mean_bytes": sum(map(len, contents)) // len(contents)},
    )
