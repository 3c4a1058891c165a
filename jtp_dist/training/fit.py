"""Train a pack of tags: detect, screen, pool, solve and choose. docs/quality.md explains the method.

The images are the outer loop, so the pack reads the library sample once to screen it, and once more to pool what was
drawn. Beyond that a tag costs only its own images. A head does not depend on the other tags of its pack.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.passes import Passes
from jtp_dist.features.scorer import own_logits
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import phases
from jtp_dist.training.batches import SolveBatches
from jtp_dist.training.candidates import Candidate, TagFit
from jtp_dist.training.choice import choose, results_of
from jtp_dist.training.detector import detect
from jtp_dist.training.hidden_positives import hidden_chances
from jtp_dist.training.pooled import Queries, near_copies, pooled_vectors
from jtp_dist.training.screen import SEARCH, Draw, Search, needs_screen, screen
from jtp_dist.training.solved_head import Problem, SolvedHead, library_loss, solve_heads
from jtp_dist.training.starts import start
from jtp_dist.training.steps.stepper import Stepper
from jtp_dist.training.task import TagTask
from jtp_dist.training.whitening import Whitenings
from jtp_dist.workspace.checkpoints import RESULT, Epoch


def fit(
    tasks: Sequence[TagTask],
    pool: Pool,
    passes: Passes,
    batches: SolveBatches,
    whitenings: Whitenings,
    stepper: Stepper,
) -> dict[str, str]:
    """Write each tag's result. Returns why any tag failed."""
    began = time.monotonic()
    failures = {}

    fits = []
    for task, search in zip(tasks, _search(tasks, pool, passes, batches), strict=True):
        try:
            fits.append(start(task, search, pool, passes, stepper.logits))
        except InputError as error:
            failures[task.tag.name] = str(error)

    solving = [tag for tag in fits if tag.task.solves]
    for tag, whitening in zip(
        solving, whitenings.of([tag.task for tag in solving], pool, passes, batches), strict=True
    ):
        tag.whitening = whitening

    stepper.improve([tag for tag in fits if tag.task.takes_steps], passes)

    vectors = _pool(fits, pool, passes)
    with phases.timed("solves"):
        sizes = [len(own.even) for own in vectors]
        for solves in batches.map(_solve, vectors, sizes, pool.base.sizes.pooled):
            while solves:  # Each holds its tag's vectors, which the next pass has no room for.
                _serve(solves.pop(), pool)
    del vectors
    _validate_unsolved(fits, pool, passes)

    chosen = []
    share = (time.monotonic() - began) / len(tasks)
    for tag in fits:
        tag.seconds += share
        try:
            chosen.append((tag, choose(tag)))
        except InputError as error:
            failures[tag.task.tag.name] = str(error)
    for (tag, _), result in zip(chosen, results_of(chosen, pool, passes), strict=True):
        with phases.timed("saving"):
            result.write(tag.task.folder / RESULT)
            (tag.task.folder / SEARCH).unlink(missing_ok=True)
    return failures


def _search(tasks: Sequence[TagTask], pool: Pool, passes: Passes, batches: SolveBatches) -> list[Search]:
    """Detect and screen. What they find is saved, so that a pack which is stopped later need not do either again."""
    found = {task.tag.name: Search.saved(task, pool.device) for task in tasks}
    new = [task for task in tasks if not found[task.tag.name] and (task.needs_detector or needs_screen(task))]
    detectors = detect(new, pool, passes, batches)
    draws = screen(new, [detector.scores for detector in detectors], passes)
    for task, detector, draw in zip(new, detectors, draws, strict=True):
        search = found[task.tag.name] = Search(draw, detector.query if task.needs_detector else None)
        search.save()
    return [found[task.tag.name] or Search(Draw.of_all(task), None) for task in tasks]


@dataclass(frozen=True)
class _Vectors:
    """A tag's drawn images, pooled."""

    tag: TagFit
    even: Tensor  # [images, pooled]
    own: dict[int, Tensor]  # The same under each solved candidate's query, by its number, unless that query is even.


def _pool(fits: Sequence[TagFit], pool: Pool, passes: Passes) -> list[_Vectors]:
    """Pool the drawn images under the queries of all solved candidates."""
    requests: list[tuple[TagFit, list[int], Queries]] = []
    for tag in (tag for tag in fits if tag.solved):
        images = tag.draw.images.images
        sharpenings = {number: own.sharpening for number, own in tag.solved.items() if own.sharpening is not None}
        if tag.detector_query is not None and sharpenings:
            shared = Queries(images, tag.detector_query.flatten(), torch.stack(list(sharpenings.values())))
        else:
            shared = Queries.of(images, None, pool)
        requests.append((tag, list(sharpenings), shared))
        for number, candidate in tag.solved.items():
            if not candidate.is_even and number not in sharpenings:
                requests.append((tag, [number], Queries.of(images, candidate.head[0], pool)))
    found: dict[str, _Vectors] = {}
    pooled = pooled_vectors([queries for *_, queries in requests], pool, passes)
    for (tag, numbers, _), (even, *own) in zip(requests, pooled, strict=True):
        found.setdefault(tag.task.tag.name, _Vectors(tag, even, {})).own.update(zip(numbers, own, strict=True))
    return list(found.values())


@dataclass
class _Solve:
    candidate: Candidate
    problem: Problem
    solved: SolvedHead
    # Of the first solve. A second one is meant to tag unlabelled images, which the loss would count against it.
    first_loss: float | None = None


def _solve(batch: list[_Vectors]) -> list[list[_Solve]]:
    """Solve each tag under the even query, and then under its own queries, whose optimism the even solve measures.

    Where labels are missing, the tag's best candidate is solved once more, without the negatives that it doubts.
    """
    evenly = [
        Problem(own.tag.draw, own.even, near_copies(own.even, own.tag.draw.trained), own.tag.whitening) for own in batch
    ]
    by_tag: list[list[_Solve]] = [[] for _ in batch]
    waiting = []
    for solves, vectors, even, unbiased in zip(by_tag, batch, evenly, solve_heads(evenly), strict=True):
        for number, candidate in vectors.tag.solved.items():
            recipe = vectors.tag.task.recipes[number]
            solves.append(solve := _Solve(candidate, even, unbiased))
            if recipe.penalty or not candidate.is_even:
                saw_labels = candidate.history.steps > 0 or recipe.start_sees_labels
                x = vectors.own.get(number, vectors.even)
                solve.problem = replace(even, x=x, unbiased=unbiased if saw_labels else None, penalty=recipe.penalty)
                waiting.append(solve)
    _solve_again(waiting)

    doubting = []
    for best in (min(solves, key=lambda own: own.solved.loss(own.problem.draw)) for solves in by_tag):
        draw = best.problem.draw
        if (hidden := hidden_chances(draw, best.solved.held_out_logits(draw.task.odds))) is not None:
            best.problem, best.first_loss = replace(best.problem, hidden=hidden), best.solved.loss(draw)
            doubting.append(best)
    _solve_again(doubting)
    return by_tag


def _solve_again(solves: Sequence[_Solve]) -> None:
    for solve, solved in zip(solves, solve_heads([solve.problem for solve in solves]), strict=True):
        solve.solved = solved


def _serve(solve: _Solve, pool: Pool) -> None:
    """Give the candidate its solved output weights as they are exported, and their scores."""
    candidate, problem, solved = solve.candidate, solve.problem, solve.solved
    draw = problem.draw
    lift = candidate.history.lift = solved.lift(draw)
    outputs = solved.outputs(pool.architecture, draw.task.odds * math.exp(lift)).bfloat16().float()
    served = pool.architecture.logit(problem.x.float() @ outputs.T).cpu().numpy()
    candidate.head = torch.cat([candidate.head[:1], outputs])
    candidate.state = {}
    candidate.validation = served[draw.trained :] - lift
    candidate.held_out = (served + solved.slope * (solved.held_out - solved.scores)).astype(np.float32)
    loss = candidate.history.solved_loss = solve.first_loss or library_loss(draw, candidate.held_out - lift)
    if not candidate.history.history:
        scored = draw.spread(candidate.held_out)
        threshold, cti = metrics.best_cti(scored.logits, scored.labels, draw.task.tag.validation_thresholds)
        candidate.history.history.append(Epoch(epoch=0, train_loss=None, loss=loss, cti=cti, threshold=threshold))


def _validate_unsolved(fits: Sequence[TagFit], pool: Pool, passes: Passes) -> None:
    """Score the heads that only steps have trained, where there is a choice to make."""
    unsolved = [
        (candidate, tag.draw.validation.images)
        for tag in fits
        for candidate in tag.usable.values()
        if candidate.held_out is None and len(tag.usable) > 1
    ]
    found = own_logits([(candidate.head, images) for candidate, images in unsolved], pool, passes)
    for (candidate, _), logits in zip(unsolved, found, strict=True):
        candidate.validation = logits
