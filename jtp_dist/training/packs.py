"""Share tags into packs that fit a rank's memory, and train them. A failure belongs to one tag."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from jtp_dist.errors import Damaged, Stopped
from jtp_dist.features.passes import Passes
from jtp_dist.features.scorer import LEAST_BUDGET, Scorer
from jtp_dist.features.store import FeatureStore
from jtp_dist.model.base import BaseChanged
from jtp_dist.runtime import gpu
from jtp_dist.runtime.compute import free_memory, is_out_of_memory
from jtp_dist.training.batches import SolveBatches
from jtp_dist.training.detector import detector_bytes
from jtp_dist.training.fit import fit
from jtp_dist.training.steps.loop import Watch
from jtp_dist.training.steps.stepper import Stepper
from jtp_dist.training.task import TagTask
from jtp_dist.training.whitening import Whitenings
from jtp_dist.workspace.checkpoints import RESULT

log = logging.getLogger(__name__)

# Shares of the budget. Features may take what is left.
_VECTORS_SHARE = 0.5
_SOLVES_SHARE = 0.25


@dataclass(frozen=True)
class PackTrainer:
    """A pack is the tags that share their passes over the images."""

    scorer: Scorer
    store: FeatureStore
    budget: int  # Bytes on the device for the tags' vectors, their solves, and features.
    whitenings: Whitenings = field(default_factory=Whitenings)

    def train(self, tasks: Sequence[TagTask], watch: Watch) -> dict[str, str]:
        """Train the tags that have no result yet, and return why any failed."""
        waiting = [task for task in tasks if not ((result := task.saved(RESULT)) and result.record.final)]
        return {name: why for pack in self._packs(waiting) for name, why in self._train(pack, watch).items()}

    def _packs(self, tasks: Sequence[TagTask]) -> Iterator[list[TagTask]]:
        ordered = sorted(tasks, key=lambda task: task.tag.precision)
        for _, alike in itertools.groupby(ordered, lambda task: task.tag.precision):
            pack: list[TagTask] = []
            used = 0
            for task in alike:
                needed = self._vector_bytes(task)
                if pack and used + needed > _VECTORS_SHARE * self.budget:
                    yield pack
                    pack = []
                    used = 0
                pack.append(task)
                used += needed
            yield pack

    def _vector_bytes(self, task: TagTask) -> int:
        """The most that a tag holds between passes: first for its detector, and then its pooled vectors."""
        layout = self.scorer.layout(task.tag.precision)
        queries = 1 + sum(recipe.solve and not recipe.starts_even for recipe in task.recipes)
        pooled = queries * task.most_drawn * layout.sizes.pooled * layout.dtype.itemsize
        return max(pooled, detector_bytes(task, layout)) if task.solves else pooled

    def _train(self, pack: Sequence[TagTask], watch: Watch) -> dict[str, str]:
        """A pack that fails is tried in halves, and a tag that runs out of memory with half the budget."""
        try:
            return self._fit(pack, watch)
        except (Stopped, Damaged, BaseChanged, OSError):
            raise
        except Exception as error:
            gpu.require_working(self.scorer.device)
            out_of_memory = is_out_of_memory(error)
            reason = f"{type(error).__name__}: {error}"
            log.debug("a pack failed", exc_info=True)
        free_memory()  # Only outside the `except` block are the traceback, and the features that it holds, gone.
        name = pack[0].tag.name
        if len(pack) > 1:
            cause = "out of memory" if out_of_memory else reason
            log.warning("%s in a pack of %d tags; going on with half of it", cause, len(pack))
            half = len(pack) // 2
            return self.train(pack[:half], watch) | self.train(pack[half:], watch)
        if not out_of_memory:
            return {name: reason}
        if self.budget <= LEAST_BUDGET:
            cure = "Lower batch and raise accumulate" if pack[0].takes_steps else "Lower max_positives"
            return {name: f"out of memory, even with its features streamed. {cure}."}
        log.warning("out of memory on %s; going on with a budget of %d MiB", name, self.budget >> 21)
        return replace(self, budget=self.budget // 2).train(pack, watch)

    def _fit(self, pack: Sequence[TagTask], watch: Watch) -> dict[str, str]:
        scorer = self.scorer
        scorer.base.check_unchanged()
        precision = pack[0].tag.precision
        for_solves = int(_SOLVES_SHARE * self.budget)
        for_features = self.budget - for_solves - sum(map(self._vector_bytes, pack))
        passes = Passes(self.store.read, scorer.layout(precision), for_features)
        stepper = Stepper(scorer, self.store, precision, self.budget, watch)
        return fit(
            pack, scorer.pool(precision), passes, SolveBatches(scorer.device, for_solves), self.whitenings, stepper
        )
