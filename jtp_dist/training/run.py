"""One tag in training: its candidates' states, their histories, and the checkpoints that hold them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from jtp_dist import metrics
from jtp_dist.manifest.settings import Recipe, Tag
from jtp_dist.model.pool import Pool
from jtp_dist.storage.documents import digest
from jtp_dist.training.optim import LOSS_SUM, SERVED, OptimizerState
from jtp_dist.workspace.checkpoints import CandidateHistory, Checkpoint, CheckpointRecord, Epoch, LabelledImages

_STORED_PARTS = ("weights", "tallies")  # What checkpoints call the fields of an OptimizerState.


@dataclass(frozen=True, kw_only=True)
class TagTask:
    """A tag to train, with the images that the cache has for it."""

    tag: Tag
    key: str
    base: str
    recipes: list[Recipe]
    start_files: dict[str, str]  # The planned hash of each init_from_file.
    folder: Path
    train: LabelledImages
    validation: LabelledImages
    test: LabelledImages
    whole: bool  # False if an image is lacking for another reason than rejection.

    @property
    def images(self) -> list[str]:
        return self.train.images + self.validation.images + self.test.images

    @property
    def step_images(self) -> int:
        return self.tag.batch * self.tag.accumulate

    @property
    def epoch_steps(self) -> int:
        return len(self.train.images) // self.step_images

    def saved(self, name: str) -> Checkpoint | None:
        """A checkpoint of this task, if it is whole and was trained on the same images."""
        checkpoint = Checkpoint.read_if_intact(self.folder / name)
        return checkpoint if checkpoint and checkpoint.record.images == digest(self.images) else None

    def generator(self, *purpose: int) -> np.random.Generator:
        """Randomness comes from the seed, the tag and the purpose alone."""
        return np.random.default_rng([self.tag.seed, int(digest(self.tag.name), 16), *purpose])


@dataclass
class TagRun:
    task: TagTask
    candidates: list[CandidateHistory]
    state: OptimizerState
    best: OptimizerState  # Each candidate's state at its best epoch.
    best_logits: np.ndarray  # And its validation logits there: [candidates, images].
    epoch: int = 0
    step: int = 0
    seconds: float = 0.0

    @classmethod
    def begin(cls, task: TagTask, candidates: list[CandidateHistory], state: OptimizerState, epoch: int) -> "TagRun":
        logits = np.zeros((len(candidates), len(task.validation.images)), np.float32)
        return cls(task, candidates, state, OptimizerState(*(part.clone() for part in state)), logits, epoch)

    @classmethod
    def resume(cls, task: TagTask, saved: Checkpoint, device: torch.device) -> "TagRun":
        state, best = (
            OptimizerState(*(torch.from_numpy(saved.arrays[f"{name}.{part}"]).to(device) for part in _STORED_PARTS))
            for name in ("state", "best")
        )
        record = saved.record
        return cls(
            task, record.candidates, state, best, saved.arrays["best.logits"], record.epoch, record.step, record.seconds
        )

    @property
    def active(self) -> list[int]:
        return [number for number, candidate in enumerate(self.candidates) if not candidate.stopped]

    def order(self) -> np.ndarray:
        """This epoch's remaining steps, as places in the training images: [steps, accumulate, batch]."""
        task = self.task
        shuffled = task.generator(1, self.epoch).permutation(len(task.train.images))
        return shuffled[: task.epoch_steps * task.step_images].reshape(task.epoch_steps, -1, task.tag.batch)[
            self.step :
        ]

    def end_epoch(self, logits: np.ndarray) -> None:
        """`logits` are the active candidates', on the validation images: [images, candidates]."""
        train_losses = (self.state.counters[:, LOSS_SUM] / self.task.epoch_steps).tolist()
        self.state.counters[:, LOSS_SUM] = 0
        self.epoch, self.step = self.epoch + 1, 0
        for number, column in zip(self.active, logits.T, strict=True):
            self.note(number, column, train_losses[number])

    def note(self, number: int, logits: np.ndarray, train_loss: float | None) -> None:
        """Enter a candidate's validation, keep its state if it is the best so far, and stop it if it is time."""
        candidate, labels = self.candidates[number], self.task.validation.labels
        if not np.isfinite([*logits, train_loss or 0]).all():
            candidate.stopped = candidate.diverged = True
            return
        threshold, cti = metrics.best_threshold(logits, labels, self.task.tag.validation_thresholds)
        loss = float(metrics.losses(logits, labels).mean())
        candidate.history.append(
            Epoch(epoch=self.epoch, train_loss=train_loss, loss=loss, cti=cti, threshold=threshold)
        )
        assert candidate.best
        if candidate.best.epoch == self.epoch:
            self.best_logits[number] = logits
            for best, now in zip(self.best, self.state, strict=True):
                best[number] = now[number]
        stale = self.epoch - candidate.best.epoch
        candidate.stopped = self.epoch >= candidate.recipe.max_epochs or 0 < candidate.recipe.patience <= stale

    def record(self, pool: Pool, chosen: int) -> CheckpointRecord:
        task = self.task
        return CheckpointRecord(
            tag=task.tag.name,
            key=task.key,
            base=task.base,
            architecture=pool.architecture.name,
            seed=task.tag.seed,
            images=digest(task.images),
            final=False,
            epoch=self.epoch,
            step=self.step,
            candidates=self.candidates,
            chosen=chosen,
            steps=self.candidates[chosen].steps,
            seconds=round(self.seconds, 3),
        )

    def checkpoint(self, pool: Pool) -> Checkpoint:
        """All candidates as they are now. It serves the one with the lowest last loss."""
        last = [
            candidate.history[-1].loss if candidate.history and not candidate.diverged else np.inf
            for candidate in self.candidates
        ]
        chosen = int(np.argmin(last))
        arrays = {
            "head": pool.exported(self.state.weights[chosen, SERVED]).cpu().numpy(),
            "best.logits": self.best_logits,
        }
        return Checkpoint(
            self.record(pool, chosen), arrays | state_arrays("state", self.state) | state_arrays("best", self.best)
        )


def state_arrays(name: str, state: OptimizerState) -> dict[str, np.ndarray]:
    return {f"{name}.{part}": tensor.cpu().numpy() for part, tensor in zip(_STORED_PARTS, state, strict=True)}
