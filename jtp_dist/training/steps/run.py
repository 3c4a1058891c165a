"""One tag in training: its candidates' states, their histories, and the checkpoints that hold them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.features.loader import FeatureLoader
from jtp_dist.model.architecture import Architecture
from jtp_dist.model.pool import Pool
from jtp_dist.training.steps import optim
from jtp_dist.training.steps.optim import LOSS_SUM, SERVED, OptimizerState
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import CandidateHistory, Checkpoint, Epoch

_RUNNERS = 256
_STORED_PARTS = ("weights", "tallies")  # What checkpoints call the fields of an OptimizerState.


@dataclass
class TagRun:
    task: TagTask
    architecture: Architecture
    candidates: list[CandidateHistory]
    state: OptimizerState
    best: OptimizerState  # Each candidate's state at its best epoch.
    last_scores: np.ndarray  # A logit for each training image, by which hard negatives are drawn.
    epoch: int = 0  # Finished epochs.
    step: int = 0  # Steps into the next epoch.
    seconds: float = 0.0
    unsaved: bool = False  # Whether it has changed since its last checkpoint.

    @classmethod
    def begin(
        cls, task: TagTask, architecture: Architecture, candidates: list[CandidateHistory], state: OptimizerState
    ) -> "TagRun":
        best = OptimizerState(*(part.clone() for part in state))
        return cls(task, architecture, candidates, state, best, np.zeros(len(task.train.images), np.float32))

    @classmethod
    def resume(cls, task: TagTask, saved: Checkpoint, pool: Pool) -> "TagRun":
        state, best = (
            OptimizerState(
                *(torch.from_numpy(saved.arrays[f"{name}.{part}"]).to(pool.device) for part in _STORED_PARTS)
            )
            for name in ("state", "best")
        )
        record = saved.record
        # Format 1 has no scores, and needs none, since it drew no negatives.
        scores = saved.arrays.get("train.last_scores", np.zeros(len(task.train.images), np.float32))
        return cls(
            task, pool.architecture, record.candidates, state, best, scores, record.epoch, record.step, record.seconds
        )

    @property
    def active(self) -> list[int]:
        return [number for number, candidate in enumerate(self.candidates) if not candidate.stopped]

    def best_head(self, number: int, pool: Pool) -> Tensor:
        """A candidate at its best epoch, as it is exported."""
        weights = self.best.weights[number, SERVED]
        best = self.candidates[number].best
        # Only a query that is trained goes through JTP-3's norm. A resumed head that no epoch beat stays as it was.
        as_loaded = best and best.epoch == 0 and not self.task.recipes[number].solve
        return weights.bfloat16().float() if as_loaded else pool.exported(weights)

    def hard_negatives(self) -> np.ndarray:
        """Half of this epoch's negatives, drawn by their last scores, as places in the training images.

        Each is the winner of its own race among a few hundred, so a score's rounding can change only a close race.
        """
        task = self.task
        negatives = np.flatnonzero(task.train.labels == 0)
        if task.epoch_counts.negative == len(negatives):
            return negatives[:0]
        generator = task.generator(4, self.epoch)
        runners = generator.choice(negatives, (task.epoch_counts.negative // 2, _RUNNERS))
        keys = generator.gumbel(size=runners.shape) - np.logaddexp(0, -self.last_scores[runners])
        return np.take_along_axis(runners, keys.argmax(1)[:, None], 1)[:, 0]

    def order(self) -> np.ndarray:
        """This epoch's remaining steps, as places in the training images: [steps, accumulate, batch]."""
        task = self.task
        places = np.arange(len(task.train.images))
        if task.epoch_counts != task.train.counts:
            hard = self.hard_negatives()
            negatives = task.generator(5, self.epoch).permutation(places[task.train.labels == 0])
            at_random = negatives[: task.epoch_counts.negative - len(hard)]
            places = np.concatenate([places[task.train.labels == 1], hard, at_random])
        shuffled = places[task.generator(1, self.epoch).permutation(len(places))]
        steps = shuffled[: task.epoch_steps * task.step_images].reshape(task.epoch_steps, -1, task.tag.batch)
        return steps[self.step :]

    def coefficients(self, number: int, count: int) -> np.ndarray:
        """The optimizer's coefficients for this candidate's next `count` steps."""
        candidate, recipe = self.candidates[number], self.task.recipes[number]
        total = self.task.last_epoch(recipe) * self.task.epoch_steps
        gain = self.architecture.zero_query_gain if recipe.starts_even else 1
        scaled = recipe.model_copy(update={"lr": recipe.lr * candidate.lr_scale})
        return optim.coefficients(scaled, candidate.steps, count, total, gain)

    def validate_starts(self, pool: Pool, features: FeatureLoader) -> None:
        """A solved or resumed head is a result before any step. Other starts must take one epoch."""
        for number in self.active:
            solved = self.task.recipes[number].solve
            if solved or (number == 0 and self.task.tag.resume and self.task.recipes[0].init_from_file):
                weights = self.state.weights[number, SERVED]
                head = pool.exported(weights) if solved or self.epoch else weights.bfloat16().float()
                logits = features.logits(pool, head[None], self.task.epoch_validation.images)
                self.record_validation(number, logits[:, 0].cpu().numpy(), None)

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
        candidate, labels = self.candidates[number], self.task.epoch_validation.labels
        if not np.isfinite([*logits, train_loss or 0]).all():
            candidate.stopped = candidate.diverged = True
            return
        threshold, cti = metrics.best_cti(logits, labels, self.task.tag.validation_thresholds)
        loss = float(metrics.losses(logits, labels).mean())
        candidate.history.append(
            Epoch(epoch=self.epoch, train_loss=train_loss, loss=loss, cti=cti, threshold=threshold)
        )
        assert candidate.best
        if candidate.best.epoch == self.epoch:
            self.best.of(number).copy_(self.state.of(number))
        recipe = self.task.recipes[number]
        stale = self.epoch - candidate.best.epoch
        candidate.stopped = self.epoch >= self.task.last_epoch(recipe) or 0 < recipe.patience <= stale

    def checkpoint(self, pool: Pool) -> Checkpoint:
        """All candidates as they are now. The checkpoint's `head` is that of the lowest last validation loss."""
        last = [
            candidate.history[-1].loss if candidate.history and not candidate.diverged else np.inf
            for candidate in self.candidates
        ]
        chosen = int(np.argmin(last))
        arrays = {
            "head": pool.exported(self.state.weights[chosen, SERVED]).cpu().numpy(),
            "train.last_scores": self.last_scores,
        }
        record = self.task.record(
            pool.architecture.name,
            self.candidates,
            chosen,
            final=False,
            epoch=self.epoch,
            step=self.step,
            steps=self.candidates[chosen].steps,
            seconds=round(self.seconds, 3),
        )
        return Checkpoint(record, arrays | state_arrays("state", self.state) | state_arrays("best", self.best))


def state_arrays(name: str, state: OptimizerState) -> dict[str, np.ndarray]:
    return {f"{name}.{part}": tensor.cpu().numpy() for part, tensor in zip(_STORED_PARTS, state, strict=True)}
