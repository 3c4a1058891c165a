import itertools

import numpy as np
import pytest
import torch

from jtp_dist.errors import Stopped
from jtp_dist.runtime import stop
from jtp_dist.training.steps import loop
from jtp_dist.training.steps.optim import SERVED
from jtp_dist.workspace.checkpoints import LAST, RESULT, Checkpoint


def train(library, tasks):
    assert library.trainer().train(tasks, lambda _: True) == {}
    return [task.saved(LAST) for task in tasks]


def before_step(monkeypatch, action):
    """Call `action` with the step's number, from 1, and its number of tags."""
    step, numbers = loop.step, itertools.count(1)

    def watched(pool, features, state, spans, targets, table):
        action(next(numbers), targets.shape[1])
        step(pool, features, state, spans, targets, table)

    monkeypatch.setattr(loop, "step", watched)


def test_a_head_in_a_pack_equals_the_head_alone(each_library, each_attention, tmp_path):
    """Tags of unequal sizes, whose candidates stop at different epochs."""
    candidates = [{"max_epochs": 1}, {"optimizer": "adamw", "lr": 3e-3}]

    def task(folder, number, own):
        return each_library.task(
            tmp_path / folder, f"tag{number}", 5 * number, 8 + 4 * number, candidates=own, max_epochs=2
        )

    each = [candidates, candidates, [{}]]
    packed = train(each_library, [task("pack", number, own) for number, own in enumerate(each)])
    for number, own in enumerate(each):
        for place, candidate in enumerate(own):
            (alone,) = train(each_library, [task(f"alone{place}", number, [candidate])])
            found, wanted = packed[number].arrays["state.weights"][place], alone.arrays["state.weights"][0]
            np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("optimizer", "precision", "ema_decay"),
    list(itertools.product(["schedulefree", "adamw"], ["fp32", "bf16", "fp16"], [None, 0.9])),
)
def test_a_resumed_run_equals_an_uninterrupted_one(library, optimizer, precision, ema_decay, tmp_path, monkeypatch):
    def tasks(folder):
        settings = {"optimizer": optimizer, "precision": precision, "ema_decay": ema_decay}
        return [library.task(tmp_path / folder, f"tag{count}", count=count, **settings) for count in (8, 12)]

    wanted, taken = train(library, tasks("whole")), []

    def interrupt(number, _):
        taken.append(number)
        if number in (1, 3, 5):  # Inside an epoch, at its end, and when one tag's epoch is over.
            stop.request("a test")

    before_step(monkeypatch, interrupt)
    for place in ((0, 1), (0, 3), (1, 2)):
        with monkeypatch.context() as request, pytest.raises(Stopped):
            request.setattr(stop, "_reason", None)
            train(library, tasks("cut"))
        record = tasks("cut")[1].saved(LAST).record
        assert (record.epoch, record.step) == place
    for found, whole in zip(train(library, tasks("cut")), wanted, strict=True):
        np.testing.assert_equal(found.arrays, whole.arrays)
        assert found.record.candidates == whole.record.candidates
    assert len(taken) == 9


def test_a_run_killed_between_checkpoints_resumes_exactly(each_library, tmp_path, monkeypatch):
    def kill(number, _):
        if number == 9:
            raise KeyboardInterrupt

    (wanted,), task = train(each_library, [each_library.task(tmp_path / "whole")]), each_library.task(tmp_path / "cut")
    before_step(monkeypatch, kill)
    with pytest.raises(KeyboardInterrupt):
        train(each_library, [task])
    assert task.saved(LAST).record.epoch == 1
    np.testing.assert_equal(train(each_library, [task])[0].arrays, wanted.arrays)


def test_checkpoints_come_at_the_interval_and_serve_the_averaged_weights(libraries, tmp_path):
    task = libraries["hydra35"].task(tmp_path, max_epochs=5, patience=0, checkpoint_interval=2, ema_decay=0.9)
    train(libraries["hydra35"], [task])
    saved = [Checkpoint.read(path) for path in sorted(task.folder.glob("epoch-*"))]
    assert [checkpoint.record.epoch for checkpoint in saved] == [2, 4]
    served = torch.from_numpy(saved[0].arrays["state.weights"][0, SERVED])
    assert np.array_equal(saved[0].head, served.bfloat16().float())


def test_patience_stops_a_head_that_no_longer_improves(library, tmp_path):
    task = library.task(tmp_path, lr=0.01, max_epochs=50, patience=2)  # The labels are noise.
    (last,) = train(library, [task])
    assert last.record.epoch == task.saved(RESULT).record.epoch + 2 < 50


def test_a_pack_is_halved_after_running_out_of_memory(library, tmp_path, monkeypatch, caplog):
    def tasks(folder):
        return [library.task(tmp_path / folder, f"tag{number}", number, 8, max_epochs=2) for number in range(4)]

    def exhaust(number, tags):
        if number > 2 and tags > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    wanted = train(library, tasks("whole"))
    before_step(monkeypatch, exhaust)
    for found, whole in zip(train(library, tasks("halved")), wanted, strict=True):
        np.testing.assert_allclose(found.arrays["state.weights"], whole.arrays["state.weights"], atol=2e-5)
    assert caplog.text.count("out of memory in a pack of 4 tags") == len(caplog.records) == 1
