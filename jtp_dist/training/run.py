"""One tag in training: its candidates' states, their histories, and the checkpoints that hold them."""

from dataclasses import dataclass

import numpy as np
import torch

from jtp_dist import metrics
from jtp_dist.model.pool import Pool
from jtp_dist.storage.documents import digest
from jtp_dist.training import optim
from jtp_dist.training.optim import LOSS_SUM, SERVED, OptimizerState
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import CandidateHistory, Checkpoint, CheckpointRecord, Epoch

_STORED_PARTS = ("weights", "tallies")  # What checkpoints call the fields of an OptimizerState.


@dataclass
class TagRun:
    task: TagTask
    candidates: list[CandidateHistory]
    state: OptimizerState
    best: OptimizerState  # Each candidate's state at its best epoch.
    best_logits: np.ndarray  # And its validation logits there: [candidates, images].
    epoch: int = 0  # Finished epochs.
    step: int = 0  # Steps into the next epoch.
    seconds: float = 0.0
    unsaved: bool = False  # Whether it has changed since its last checkpoint.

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

    def coefficients(self, number: int, count: int) -> np.ndarray:
        """The optimizer's coefficients for this candidate's next `count` steps."""
        recipe = self.task.recipes[number]
        return optim.coefficients(
            recipe, self.candidates[number].steps, count, recipe.max_epochs * self.task.epoch_steps
        )

    def end_epoch(self, logits: np.ndarray) -> None:
        """`logits` are the active candidates', on the validation images: [images, candidates]."""
        train_losses = (self.state.counters[:, LOSS_SUM] / self.task.epoch_steps).tolist()
        self.state.counters[:, LOSS_SUM] = 0
        self.epoch += 1
        self.step = 0
        self.unsaved = True
        for number, column in zip(self.active, logits.T, strict=True):
            self.record_validation(number, column, train_losses[number])

    def record_validation(self, number: int, logits: np.ndarray, train_loss: float | None) -> None:
        """Add to a candidate's history, keep its state if this is its best epoch, and stop it if it is done."""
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
            self.best.of(number).copy_(self.state.of(number))
        recipe = self.task.recipes[number]
        stale = self.epoch - candidate.best.epoch
        candidate.stopped = self.epoch >= recipe.max_epochs or 0 < recipe.patience <= stale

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
        """All candidates as they are now. The checkpoint's `head` is that of the lowest last validation loss."""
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
