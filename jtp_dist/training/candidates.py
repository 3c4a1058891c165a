"""One tag's candidates on their way from a start to a result."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from jtp_dist.training.head_files import LoadedHead
from jtp_dist.training.screen import Draw
from jtp_dist.training.task import TagTask
from jtp_dist.workspace.checkpoints import CandidateHistory


@dataclass
class Candidate:
    history: CandidateHistory
    head: Tensor  # [rows, pooled]
    is_even: bool = False  # Whether its query is still zero.
    sharpening: Tensor | None = None  # [heads], while its query is still this multiple of the detector's.
    state: dict[str, np.ndarray] = field(default_factory=dict)  # The optimizer's, while it matches `head`.
    validation: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # Its logits on the drawn ones.
    held_out: np.ndarray | None = None  # For a solved head, its left-out logits on all drawn images.


@dataclass
class TagFit:
    draw: Draw
    detector_query: Tensor | None  # [heads, head size]
    candidates: list[Candidate]  # One for each of the task's recipes.
    whitening: Tensor = field(default_factory=lambda: torch.zeros(0))  # For its solves, if it has any.
    resumed: LoadedHead | None = None  # What its first candidate goes on from, with `resume`.
    finished: bool = True  # False if its steps were cut short.
    seconds: float = 0.0  # Its share of the pack's time, with that of its steps in earlier runs.

    @property
    def task(self) -> TagTask:
        return self.draw.task

    @property
    def usable(self) -> dict[int, Candidate]:
        """Those that can be exported, by number: candidates with a validated epoch, and solved ones that need none."""
        task = self.task
        return {
            number: candidate
            for number, (candidate, recipe) in enumerate(zip(self.candidates, task.recipes, strict=True))
            if candidate.history.history or (recipe.solve and (task.can_validate or not recipe.start_sees_labels))
        }

    @property
    def solved(self) -> dict[int, Candidate]:
        return {number: candidate for number, candidate in self.usable.items() if self.task.recipes[number].solve}
