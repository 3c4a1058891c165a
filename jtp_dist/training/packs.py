"""Share a part's tags into packs that fit its memory, and train them. A failure belongs to one tag."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from jtp_dist.errors import Damaged, Stopped
from jtp_dist.features.loader import FeatureLayout, FeatureLoader
from jtp_dist.features.store import FeatureStore
from jtp_dist.kernels.backends import choose_backend
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.model.base import Base, BaseChanged
from jtp_dist.model.pool import Pool
from jtp_dist.model.weights import Weights
from jtp_dist.runtime import gpu, phases
from jtp_dist.runtime.compute import choose_dtype, free_memory, is_out_of_memory, memory_share, take_device
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.pooled import PooledVectors
from jtp_dist.training.steps.cuda_graphs import Step
from jtp_dist.training.steps.loop import make_step, train_pack
from jtp_dist.training.steps.run import TagRun
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import RESULT

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 32
_BUDGET_SHARE = 0.6  # Of a rank's memory, after its fixed needs. Steps and the page cache use the rest.
_FIXED_BYTES = 1500 * 2**20  # torch itself, and the published pool in two types.
_LEAST_BUDGET = 64 * 2**20


def memory_budget(settings: TrainSettings, local: LocalRank, device: torch.device) -> int:
    """Bytes of features that this rank may hold."""
    if settings.memory:
        return settings.memory // local.local_ranks
    return max(int((memory_share(local, device) - _FIXED_BYTES) * _BUDGET_SHARE), _LEAST_BUDGET)


@dataclass(frozen=True)
class _Loaded:
    """The last group's features, and the step on them, which on a GPU has recorded its graphs."""

    features: FeatureLoader
    take_step: Step


@dataclass
class PackTrainer:
    """One process's device with the pool on it. A pack is the tags that step together."""

    base: Base
    store: FeatureStore
    device: torch.device
    max_seqlen: int
    settings: TrainSettings
    budget: int  # Bytes of features on the device.
    following: Sequence[str] = ()  # The next group's images, which the disk may read meanwhile.
    _pools: dict[torch.dtype, Pool] = field(default_factory=dict)
    _loaded: _Loaded | None = None

    @classmethod
    def on(
        cls, local: LocalRank, base: Base, store: FeatureStore, max_seqlen: int, settings: TrainSettings
    ) -> "PackTrainer":
        """A trainer with this rank's device and its share of the memory."""
        device, _ = take_device(local)
        return cls(base, store, device, max_seqlen, settings, memory_budget(settings, local, device))

    def pool(self, precision: str = "auto") -> Pool:
        dtype = choose_dtype(self.device, precision)
        if dtype not in self._pools:
            with phases.timed("loading"):
                self._pools[dtype] = Pool(Weights(self.base, self.device), dtype)
        return self._pools[dtype]

    def layout(self, precision: str = "auto") -> FeatureLayout:
        dtype = choose_dtype(self.device, precision)
        sizes = self.base.sizes
        backend = choose_backend(self.settings.backend, self.device, dtype, sizes.width, sizes.attention_heads)
        return FeatureLayout(sizes=sizes, max_seqlen=self.max_seqlen, device=self.device, dtype=dtype, backend=backend)

    def features(self, images: Sequence[str], precision: str = "auto", at_once: int = 0) -> FeatureLoader:
        """Load these images' features. `at_once` is the most images in one step."""
        self._loaded = None  # The budget has room for one set of features.
        layout = self.layout(precision)
        return FeatureLoader(self.store.read, self._patches(images), layout, self.budget, max(at_once, _SCORED_AT_ONCE))

    def _patches(self, images: Sequence[str]) -> dict[str, int]:
        distinct = list(dict.fromkeys(images))
        return dict(zip(distinct, self.store.patches(distinct).tolist(), strict=True))

    def logits(self, head: np.ndarray, images: Sequence[str]) -> np.ndarray:
        """Score one head on cached images, in float32 as the published scores are."""
        heads = torch.from_numpy(head)[None].to(self.device)
        features = self._loaded.features if self._loaded else None
        if features is None or features.layout != self.layout() or not all(image in features for image in images):
            del features
            features = self.features(images)
        return features.logits(self.pool().float32, heads, images)[:, 0].cpu().numpy()

    def groups(self, tasks: Sequence[TagTask]) -> Iterator[list[TagTask]]:
        """Share tags of one shape into groups whose features are loaded once, so that they share the library sample.

        A group has as many tags as fit the budget. Tags that exceed it by themselves stream, a pack at a time.
        """

        def shape(task: TagTask) -> tuple[str, int, int]:
            return task.tag.precision, task.tag.batch, task.tag.accumulate

        def patches(images: Iterable[str]) -> int:
            return int(self.store.patches(list(images)).sum())

        ordered = sorted(tasks, key=lambda task: (shape(task), -task.epoch_steps, task.tag.name))
        for (precision, *_), alike in itertools.groupby(ordered, shape):
            room = self.budget // self.layout(precision).patch_bytes
            streamed: list[TagTask] = []
            group: list[TagTask] = []
            loaded: set[str] = set()
            used = 0
            for task in alike:
                if (alone := patches(task.images)) > room:
                    streamed.append(task)
                    continue
                used += patches(set(task.images) - loaded)
                if used > room:
                    yield group
                    group, loaded, used = [], set(), alone
                group.append(task)
                loaded.update(task.images)
            yield from filter(None, [group, *self._packs(streamed)])

    def _packs(self, group: Sequence[TagTask]) -> list[list[TagTask]]:
        return [list(group[at : at + self.settings.pack]) for at in range(0, len(group), self.settings.pack)]

    def train(self, group: Sequence[TagTask], watch: Callable[[TagRun], bool]) -> dict[str, str]:
        """Train the tags that have no result yet, and return why any failed. A group that fails is tried in halves."""
        group = [task for task in group if not ((result := task.saved(RESULT)) and result.record.final)]
        if not group:
            return {}
        try:
            return self._train(group, watch)
        except (Stopped, Damaged, BaseChanged, OSError):
            raise
        except Exception as error:
            gpu.require_working(self.device)
            out_of_memory = is_out_of_memory(error)
            reason = f"{type(error).__name__}: {error}"
            log.debug("a pack failed", exc_info=True)
        free_memory()  # Only outside the `except` block are the traceback, and the features that it holds, gone.
        name = group[0].tag.name
        if len(group) > 1:
            cause = "out of memory" if out_of_memory else reason
            log.warning("%s in a pack of %d tags; going on with half of it", cause, len(group))
            half = len(group) // 2
            return self.train(group[:half], watch) | self.train(group[half:], watch)
        if not out_of_memory:
            return {name: reason}
        if self.budget <= _LEAST_BUDGET:
            return {name: "out of memory, even with its features streamed. Lower batch and raise accumulate."}
        budget = self.budget
        self.budget //= 2
        log.warning("out of memory on %s; going on with %d MiB of features at a time", name, self.budget >> 20)
        try:
            return self.train(group, watch)
        finally:
            self.budget = budget  # The next tag may well fit.
            self._loaded = None

    def _train(self, group: Sequence[TagTask], watch: Callable[[TagRun], bool]) -> dict[str, str]:
        packs = self._packs(group)
        first = group[0]
        images = [image for task in group for image in task.images]
        loaded = self._load(images, first.tag.precision, len(packs[0]) * first.step_images)
        features = loaded.features
        if not features.resident:
            names = ", ".join(task.tag.name for task in group)
            log.info("%s streams its features, which exceed the budget of %d MiB", names, self.budget >> 20)
        elif self.device.type == "cuda":  # On a CPU, the page cache would have no room for them.
            ahead = [image for image in self.following if image not in features]
            threading.Thread(target=self.store.read_ahead, args=(ahead,), daemon=True).start()
        vectors = PooledVectors(self.pool(first.tag.precision), features)
        failures: dict[str, str] = {}
        for pack in packs:
            self.base.check_unchanged()
            failures |= train_pack(pack, vectors, loaded.take_step, watch)
        self._loaded = loaded
        return failures

    def _load(self, images: Sequence[str], precision: str, at_once: int) -> _Loaded:
        """Reuse the last group's buffer if these images fit. It is kept again only if this group succeeds."""
        loaded = self._loaded
        self._loaded = None
        patches = self._patches(images)
        if loaded and loaded.features.can_reload(patches, self.layout(precision)):
            loaded.features.reload(patches, max(at_once, _SCORED_AT_ONCE))
            return loaded
        del loaded
        features = self.features(images, precision, at_once)
        return _Loaded(features, make_step(self.pool(precision), features))
