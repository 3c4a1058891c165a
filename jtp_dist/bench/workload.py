"""What the benchmarks work on: bases of the published sizes, features and tags, all random."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jtp_dist.bench.result import BenchOptions
from jtp_dist.features.passes import in_parallel
from jtp_dist.features.samples import FULL
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import download_sample
from jtp_dist.manifest.settings import Recipe, Tag
from jtp_dist.model.architecture import EPS, Sizes
from jtp_dist.model.base import Base
from jtp_dist.model.bases import hydra35, jtp3
from jtp_dist.model.synthetic import DEMO, random_base
from jtp_dist.model.weights import Weights
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import LabelledImages

# The trunk's 27 blocks are all alike.
_JTP3 = Sizes(width=1152, blocks=3, mlp=4304, attention_heads=32, head_size=64, hidden=6144, tags=7504)
_BASES = {
    "jtp3": (jtp3.ARCHITECTURE, _JTP3),
    "hydra35": (hydra35.ARCHITECTURE, replace(_JTP3, hidden=5120, tags=8886)),
}
_DISTINCT_PATCHES = 4096
_TAG_SHARE = 1 / 32  # Of an image's patches, which show one of its tags.


def base(options: BenchOptions, name: str) -> Base:
    path = options.folder / f"{name}.safetensors"
    if not path.exists():
        architecture, sizes = _BASES[name]
        path.write_bytes(random_base(architecture, DEMO if options.quick else sizes, f"random {name}"))
    return Base.open(path)


def image_names(count: int) -> list[str]:
    return [f"{number:032x}" for number in range(count)]


def store(
    folder: Path, base: Base, lengths: Sequence[int], shown: Mapping[str, Sequence[int]] | None = None, bits: int = FULL
) -> FeatureStore:
    """Shards of images of these lengths. `shown` names them in place of `image_names`, each with its tags by number.

    Patches are drawn from one set, since a true key scale for each would take longer than the benchmark.
    """
    shown = shown or dict.fromkeys(image_names(len(lengths)), ())
    generator = torch.Generator().manual_seed(0)
    tags = 1 + max((tag for own in shown.values() for tag in own), default=-1)
    x = torch.randn(_DISTINCT_PATCHES + tags, base.sizes.width, generator=generator)
    x = (x + x[0] / 2).bfloat16()  # Real features share a mean too.
    keys, _ = Weights(base, torch.device("cpu")).keys_and_values(torch.float32)
    scale = (torch.einsum("nw,hdw->nhd", x.float(), keys).square().mean(2) + EPS).rsqrt()
    folder.mkdir(parents=True, exist_ok=True)

    def patches_of(own: Sequence[int], length: int) -> Tensor:
        rows = torch.randint(_DISTINCT_PATCHES, (length,), generator=generator)
        for tag, places in zip(own, rows.split(math.ceil(length * _TAG_SHARE)), strict=False):
            places.fill_(_DISTINCT_PATCHES + tag)
        return rows

    drawn = starmap(patches_of, zip(shown.values(), lengths, strict=True))
    samples = in_parallel(lambda rows: download_sample(x[rows], scale[rows], bits), drawn, x.device)
    with ShardWriter(folder, bits) as writer:
        for image, sample in zip(shown, samples, strict=True):
            writer.add(image, sample, blank=False)
    return FeatureStore(folder, bits=bits)


def task(
    folder: Path,
    name: str,
    train: Sequence[str],
    validation: Sequence[str],
    candidates: Sequence[dict[str, Any]] = ({},),
    **settings: Any,
) -> TagTask:
    """A tag of which every second image is positive. Each candidate overrides some of `settings`."""

    def split(images: Sequence[str]) -> LabelledImages:
        return LabelledImages(list(images), np.arange(len(images), dtype=np.uint8) % 2, np.zeros(0, np.float32))

    tag = Tag(name=name, **{"library_negatives": 0} | settings)
    written = tag.model_dump(include=set(Recipe.model_fields))
    (folder / name).mkdir(parents=True, exist_ok=True)
    return TagTask(
        tag=tag,
        key=name,
        base="random",
        recipes=[Recipe(**written | changes) for changes in candidates],
        start_files={},
        folder=folder / name,
        train=split(train),
        validation=split(validation),
        test=split([]),
        complete=True,
    )
