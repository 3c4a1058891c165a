"""Share a part's tags into packs that fit its memory, and train them. A failure belongs to one tag."""

import gc
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from jtp_dist.errors import Damaged, InputError, Stopped
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.model.base import Base
from jtp_dist.runtime import machine
from jtp_dist.runtime.compute import choose_dtype, is_out_of_memory
from jtp_dist.training import choice, loop
from jtp_dist.training.frozen import FrozenWeights
from jtp_dist.training.loader import FeatureLoader
from jtp_dist.training.run import TagRun, TagTask
from jtp_dist.training.starts import Starter
from jtp_dist.workspace.checkpoints import LAST, RESULT

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 32
_BUDGET_SHARE = 0.6  # Of a rank's memory, after its fixed needs. Steps and the page cache use the rest.
_FIXED_BYTES = 1500 * 2**20  # torch itself, and the published pool in two types.
_LEAST_BUDGET = 64 * 2**20


def memory_budget(settings: TrainSettings, device: torch.device, local_ranks: int) -> int:
    """Bytes of features that this rank may hold."""
    if settings.memory:
        return settings.memory // local_ranks
    if device.type == "cuda":
        share = torch.cuda.get_device_properties(device).total_memory / -(-local_ranks // torch.cuda.device_count())
    else:
        share = machine.memory() / local_ranks
    return max(int((share - _FIXED_BYTES) * _BUDGET_SHARE), _LEAST_BUDGET)


@dataclass
class PackTrainer:
    base: Base
    store: FeatureStore
    device: torch.device
    max_seqlen: int
    settings: TrainSettings
    budget: int

    def __post_init__(self) -> None:
        self._frozen: dict[torch.dtype, FrozenWeights] = {}

    def frozen(self, precision: str = "auto") -> FrozenWeights:
        dtype = choose_dtype(self.device, precision)
        if dtype not in self._frozen:
            self._frozen[dtype] = FrozenWeights(self.base, self.device, dtype, self.max_seqlen, self.settings.backend)
        return self._frozen[dtype]

    def features(self, images: Sequence[str], frozen: FrozenWeights, at_once: int = 0) -> FeatureLoader:
        patches = {image: self.store.slot(image).patches for image in images}
        return FeatureLoader(self.store.read, patches, frozen.layout, self.budget, max(at_once, _SCORED_AT_ONCE))

    def packs(self, tasks: Sequence[TagTask]) -> Iterator[list[TagTask]]:
        """Tags of one shape and like size, as many as fit the budget. A tag that exceeds it streams, by itself."""

        def shape(task: TagTask) -> tuple[str, int, int]:
            return task.tag.precision, task.tag.batch, task.tag.accumulate

        ordered = sorted(tasks, key=lambda task: (shape(task), -task.epoch_steps, task.tag.name))
        for (precision, *_), alike in itertools.groupby(ordered, shape):
            room = self.budget // self.frozen(precision).layout.patch_bytes
            pack, images = list[TagTask](), set[str]()
            for task in alike:
                images.update(task.images)
                if pack and (len(pack) == self.settings.pack or sum(self.store.slot(i).patches for i in images) > room):
                    yield pack
                    pack, images = [], set(task.images)
                pack.append(task)
            yield pack

    def train(self, pack: Sequence[TagTask], watch: Callable[[TagRun], bool]) -> dict[str, str]:
        """Write each tag's result, and return why others failed. `watch` sees each epoch, and ends it all by False."""
        pack = [task for task in pack if not ((result := task.saved(RESULT)) and result.record.final)]
        if not pack:
            return {}
        try:
            return self._train(pack, watch)
        except (Stopped, Damaged, OSError):
            raise
        except Exception as error:
            short, reason = is_out_of_memory(error), f"{type(error).__name__}: {error}"
            log.debug("a pack failed", exc_info=True)
        gc.collect()  # Out here the traceback, and the features that it held, can go.
        if len(pack) > 1:
            log.warning(
                "%s in a pack of %d tags; going on with half of it", "out of memory" if short else reason, len(pack)
            )
            half = len(pack) // 2
            return self.train(pack[:half], watch) | self.train(pack[half:], watch)
        if not short:
            return {pack[0].tag.name: reason}
        if self.budget <= _LEAST_BUDGET:
            return {
                pack[0].tag.name: "out of memory, even with its features streamed. Lower batch and raise accumulate."
            }
        self.budget //= 2
        log.warning(
            "out of memory on %s; going on with %d MiB of features at a time", pack[0].tag.name, self.budget >> 20
        )
        return self.train(pack, watch)

    def _train(self, pack: Sequence[TagTask], watch: Callable[[TagRun], bool]) -> dict[str, str]:
        frozen, began = self.frozen(pack[0].tag.precision), time.monotonic()
        features = self.features([image for task in pack for image in task.images], frozen, pack[0].step_images)
        if not features.resident:
            log.info("%s streams its features, which exceed the budget of %d MiB", pack[0].tag.name, self.budget >> 20)
        runs, failures = [], {}
        for task in pack:
            try:
                saved = task.saved(LAST)
                runs.append(TagRun.resume(task, saved, self.device) if saved else Starter(task, frozen, features).run())
            except InputError as error:
                failures[task.tag.name] = str(error)
        for run in runs:
            run.seconds += (time.monotonic() - began) / len(runs)
        loop.train(runs, frozen.pool, features, watch)
        for run in runs:
            try:
                choice.result(run, frozen, features).write(run.task.folder / RESULT)
            except InputError as error:
                failures[run.task.tag.name] = str(error)
        return failures
