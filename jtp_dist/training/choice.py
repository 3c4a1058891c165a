"""Choose one of a tag's candidates, and make its result: the head, scored as it is served."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.passes import Passes
from jtp_dist.features.scorer import own_logits
from jtp_dist.missing_labels.stored import with_ceilings
from jtp_dist.model.pool import Pool
from jtp_dist.training.candidates import Candidate, TagFit
from jtp_dist.training.pooled import Queries, near_copies, pooled_vectors
from jtp_dist.workspace.checkpoints import ANSWERS, BUILT_IN_LOGITS, Checkpoint

_CONVINCING = 0.95
_PAIRS_NAMED = 3


def choose(fit: TagFit) -> int:
    """The favourite, unless a paired bootstrap on validation says that the one with the lowest loss there is better.

    The favourite is the solved head with the lowest left-out loss, which counts all of the tag's images.
    Without a solved head it is the recipe as written.
    """
    task = fit.task
    usable = fit.usable
    if not usable:
        raise InputError("its loss was not finite after the first epoch. Lower lr, or set grad_clip.")
    solved = {number: own.history.solved_loss for number, own in usable.items() if own.history.solved_loss is not None}
    favourite = min(solved, key=solved.__getitem__, default=min(usable))
    if not task.can_validate or len(usable) == 1:
        return favourite
    fair = fit.draw.fair[~fit.draw.trains]
    images = fit.draw.validation.where(fair)
    weights = images.weights
    # Validation is richer in positives than the library, which would favour a head that no solve has shifted.
    if 0 < len(solved) < len(usable):
        weights = metrics.class_weights(images.labels, task.odds, 1, weights)
    losses = {number: weights * metrics.losses(own.validation[fair], images.labels) for number, own in usable.items()}
    lowest = min(losses, key=lambda number: losses[number].mean())
    if lowest == favourite:
        return favourite
    sure = metrics.share_of_resamples_above_zero(losses[favourite] - losses[lowest], task.tag.seed) >= _CONVINCING
    return lowest if sure else favourite


def results_of(chosen: Sequence[tuple[TagFit, int]], pool: Pool, passes: Passes) -> list[Checkpoint]:
    """Each tag's result, from the number of its chosen candidate. One pass scores all the heads."""
    winners = [(fit, fit.candidates[number]) for fit, number in chosen]
    held_out = own_logits(
        [(own.head, fit.draw.validation.images + fit.task.test.images) for fit, own in winners], pool, passes
    )
    built_in = _built_in_logits(winners, pool, passes)
    copies = _copies_in_training(winners, pool, passes)
    results = []
    for (fit, number), logits in zip(chosen, held_out, strict=True):
        task = fit.task
        history = fit.candidates[number].history
        assert history.best
        later_epochs = history.history[-1].epoch - history.best.epoch + history.diverged
        pairs = copies.get(task.tag.name, [])
        record = task.record(
            pool.architecture.name,
            [candidate.history for candidate in fit.candidates],
            number,
            final=task.complete and fit.finished,
            epoch=history.best.epoch,
            steps=max(0, history.steps - later_epochs * task.epoch_steps),
            seconds=round(fit.seconds, 3),
            library=task.library,
            incomplete=task.incomplete,
            unfair=[image for image in task.validation.images + task.test.images if image in task.unfair],
            near_duplicates=len(pairs),
            near_duplicate_pairs=pairs[:_PAIRS_NAMED],
        )
        arrays = _arrays(fit, fit.candidates[number], logits, built_in.get(task.tag.name))
        results.append(with_ceilings(Checkpoint(record, arrays)))
    return results


def _arrays(fit: TagFit, winner: Candidate, logits: np.ndarray, built_in: np.ndarray | None) -> dict[str, np.ndarray]:
    """`logits` are on the drawn validation images and then the test images, and `built_in` on all drawn images."""
    task = fit.task
    draw = fit.draw
    validates = np.arange(len(task.fair)) >= len(task.train.images)
    on_validation, on_test = np.split(logits, [len(draw.validation.images)])
    scored = draw.spread(np.concatenate([np.zeros(draw.trained, np.float32), on_validation]))
    has_held_out = validates | (winner.held_out is not None)
    calibrates = task.fair & has_held_out
    test = replace(task.test, logits=on_test)
    calibration = scored if winner.held_out is None else draw.spread(winner.held_out)
    arrays = {"head": winner.head.cpu().numpy()} | winner.state
    arrays |= task.train.arrays("train")
    arrays |= scored.where(validates).arrays("validation")
    arrays |= test.arrays("test")
    arrays |= calibration.where(calibrates).arrays("calibration")
    answered = calibration.where(has_held_out & calibration.among(task.answered)), test.where(test.among(task.answered))
    answers = answered[0] + answered[1]
    arrays |= replace(answers, logits=np.concatenate([own.logits for own in answered])).arrays(ANSWERS)
    if task.incomplete:
        fair = {"calibration": calibration.where(calibrates), "test": test.where(~test.among(task.unfair))}
        for name, own in fair.items():
            arrays[f"{name}.unsure"] = ((own.labels == 0) & ~own.among(task.sure)).astype(np.uint8)
    if built_in is not None:
        arrays[BUILT_IN_LOGITS] = draw.spread(built_in).logits[calibrates]
    return arrays


def _built_in_logits(winners: Sequence[tuple[TagFit, Candidate]], pool: Pool, passes: Passes) -> dict[str, np.ndarray]:
    """The logits of the base's own heads on the drawn images, for the tags that it has."""
    labels = pool.base.labels
    draws = {fit.task.tag.name: fit.draw for fit, _ in winners if fit.task.tag.name in labels}
    heads = [pool.weights.built_in_heads[labels.index(name)].float() for name in draws]
    requests = [(head, draw.images.images) for head, draw in zip(heads, draws.values(), strict=True)]
    return dict(zip(draws, own_logits(requests, pool, passes), strict=True))


def _copies_in_training(
    winners: Sequence[tuple[TagFit, Candidate]], pool: Pool, passes: Passes
) -> dict[str, list[tuple[str, str]]]:
    """Each tag's held-out images that have a near-copy among its training images, with that copy."""
    searched = []
    for fit, winner in winners:
        # A solved head's left-out scores already leave out a validation image's near-copies.
        held_out = fit.task.test if winner.held_out is not None else fit.draw.validation + fit.task.test
        if held_out.images:
            searched.append((fit, fit.draw.images.images[: fit.draw.trained] + held_out.images))
    pairs = {}
    vectors = pooled_vectors([Queries.of(images, None, pool) for _, images in searched], pool, passes)
    for (fit, images), (even,) in zip(searched, vectors, strict=True):
        trained = fit.draw.trained
        nearest = zip(images[trained:], near_copies(even, trained)[trained:, 0].tolist(), strict=True)
        pairs[fit.task.tag.name] = [(image, images[copy]) for image, copy in nearest if copy >= 0]
    return pairs
