"""One process's device, with the trunk and the pool on it. Only work that needs torch imports this."""

import gc
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from jtp_dist.data.hashes import Hashes
from jtp_dist.data.images.decoder import Preprocessing, Rejected
from jtp_dist.errors import InputError
from jtp_dist.features.extraction import Extractor, ImageFile, Unavailable
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.base import Base
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import compute, machine, progress
from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages.opened_plan import PartProgress
from jtp_dist.storage import files
from jtp_dist.training.loop import score
from jtp_dist.training.packs import PackTrainer, memory_budget
from jtp_dist.workspace.paths import Workspace

log = logging.getLogger(__name__)

_EXTRACTED = "images extracted"
_MOST_DECODERS = 16


def take_device(local: LocalRank) -> tuple[torch.device, int]:
    """This process's device, and its share of the node's cores."""
    cores = max(1, machine.cores() // local.local_ranks)
    compute.share_threads(cores, local.local_ranks)
    return compute.choose_device(local.device, local.local_rank), cores


def load_extractor(manifest: Manifest, base: Base, max_seqlen: int, local: LocalRank) -> Extractor:
    (device, cores), settings = take_device(local), manifest.cache
    dtype = compute.choose_dtype(device)
    log.debug("loading the trunk on %s in %s, with %d threads", device, dtype, torch.get_num_threads())
    workers = min(cores, _MOST_DECODERS) if settings.workers < 0 else settings.workers
    preprocessing = Preprocessing(max_seqlen, base.background, base.resize)
    return Extractor(Trunk.load(base, device, dtype), preprocessing, workers, settings.batch)


def _stamp(path: Path) -> tuple[int, int]:
    status = files.retried(path.stat, path)
    return status.st_size, status.st_mtime_ns


class Worker:
    def __init__(self, manifest: Manifest, base: Base, store: FeatureStore, max_seqlen: int, local: LocalRank) -> None:
        self.store, self._manifest, self._base, self._max_seqlen, self._local = store, manifest, base, max_seqlen, local
        self._stamp = _stamp(base.path)
        self.device, _ = take_device(local)

    def check_base(self) -> None:
        """Weights are read when they are needed, and must be those that the keys were made of."""
        if _stamp(self._base.path) != self._stamp:
            raise InputError(f"the base {self._base.path} changed during the run. Run the manifest again.")

    @cached_property
    def trainer(self) -> PackTrainer:
        settings = self._manifest.train
        budget = memory_budget(settings, self.device, self._local.local_ranks)
        return PackTrainer(self._base, self.store, self.device, self._max_seqlen, settings, budget)

    def extract(self, images: Sequence[str], paths: Mapping[str, str], done: PartProgress) -> None:
        """Cache these images' features, or remember why one is rejected. The trunk is let go afterwards."""
        if not images:
            return
        hashes = Hashes(Workspace.of(self._manifest).hashes)

        def failed(file: ImageFile, error: Rejected | Unavailable) -> None:
            assert file.hash
            progress.advance(_EXTRACTED)
            log.debug("%s: %s", file.path, error)
            if isinstance(error, Rejected):
                self.store.reject(file.hash, str(error))
            else:
                done.lacking[file.hash] = str(error)
                hashes.mark_for_rehash(file.hash)

        progress.expect(_EXTRACTED, len(images))
        extractor = load_extractor(self._manifest, self._base, self._max_seqlen, self._local)
        self.check_base()
        wanted, writer = (ImageFile(Path(paths[image]), image) for image in images), ShardWriter(self.store.folder)
        try:
            with writer:
                extractor.write(wanted, writer, failed, lambda count: progress.advance(_EXTRACTED, count))
        finally:
            done.extracted += writer.published
        del extractor
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        self.store.refresh()

    def logits(self, head: np.ndarray, images: Sequence[str]) -> np.ndarray:
        """One head on cached images, in float32 as the published scores are."""
        frozen = self.trainer.frozen()
        heads = torch.from_numpy(head)[None].to(self.device)
        return score(frozen.float32_pool, self.trainer.features(images, frozen), heads, images)[:, 0].cpu().numpy()
