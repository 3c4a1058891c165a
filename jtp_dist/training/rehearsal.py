"""Train a tiny tag on random features, so that a node which cannot train says so before hours of extraction.

The tag takes the job's own path: its base, kernels, CUDA graph, solves and checkpoints. On the way, the kernels are
compared with plain PyTorch, and the graph with a direct step.
"""

import logging
import socket
import tempfile
from pathlib import Path

import numpy as np
import torch

from jtp_dist.errors import InputError
from jtp_dist.features.samples import Sample
from jtp_dist.features.scorer import Scorer
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.recipes import recipes_of
from jtp_dist.manifest.settings import Precision, Tag
from jtp_dist.model.architecture import EPS
from jtp_dist.model.base import Base
from jtp_dist.model.weights import Weights
from jtp_dist.runtime import phases
from jtp_dist.runtime.compute import free_memory
from jtp_dist.training.packs import PackTrainer
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import LabelledImages

log = logging.getLogger(__name__)

_TRAINED = 32  # Images, for two steps.
_VALIDATED = 16
_PATCHES = 16  # In most images. One has as many as the job allows.


def rehearse(scorer: Scorer, bits: int, precisions: set[Precision]) -> None:
    """Train in each of the tags' precisions. Raise if all fail, and warn if some do, since other tags can go on."""
    with tempfile.TemporaryDirectory(prefix="jtp-dist-") as scratch:
        folder = Path(scratch)
        images = _random_images(folder / "features", scorer.base, scorer.max_seqlen, bits)
        store = FeatureStore(folder / "features", bits=bits)
        trainer = PackTrainer(scorer, store, scorer.budget)
        failures: dict[str, str] = {}
        for precision in sorted(precisions):
            failures |= trainer.train([_task(folder, precision, images)], lambda run: True)
    where = f"{scorer.device} on {socket.gethostname()}"
    free_memory()
    phases.take()  # This was not the job's time.
    for name, reason in failures.items():
        message = f"{where} cannot train a trial tag with precision {name}: {reason.rstrip('.')}."
        if len(failures) == len(precisions):
            raise InputError(f"{message} Try --set train.backend=torch, or see what `jtp-dist doctor` finds.")
        log.warning("%s", message)


def _random_images(folder: Path, base: Base, max_seqlen: int, bits: int) -> LabelledImages:
    """Cache features in which every second image has the tag."""
    count = _TRAINED + _VALIDATED
    images = LabelledImages([f"{number:032x}" for number in range(count)], np.arange(count, dtype=np.uint8) % 2)
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(2, base.sizes.width, generator=generator) / 2
    keys, _ = Weights(base, torch.device("cpu")).keys_and_values(torch.float32)
    folder.mkdir()
    with ShardWriter(folder, bits) as writer:
        for number, (image, label) in enumerate(zip(images.images, images.labels, strict=True)):
            patches = _PATCHES if number else max_seqlen
            x = torch.randn(patches, base.sizes.width, generator=generator) + means[0] + int(label) * means[1]
            key_scale = (torch.einsum("nw,hdw->nhd", x, keys).square().mean(2) + EPS).rsqrt()
            writer.add(image, Sample(x.bfloat16().view(torch.uint16).numpy(), key_scale.numpy()), blank=False)
    return images


def _task(folder: Path, precision: Precision, images: LabelledImages) -> TagTask:
    tag = Tag(name=precision, precision=precision, max_epochs=1)
    places = np.arange(len(images.images))
    (folder / tag.name).mkdir()
    return TagTask(
        tag=tag,
        key=tag.name,
        base="trial",
        recipes=recipes_of(tag),
        start_files={},
        folder=folder / tag.name,
        train=images.where(places < _TRAINED),
        validation=images.where(places >= _TRAINED),
        test=images.where(places < 0),
        complete=True,
    )
