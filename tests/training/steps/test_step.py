import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jtp_dist.bench import baselines
from jtp_dist.training.steps import loop
from jtp_dist.training.steps.optim import LOSS_SUM, SERVED, OptimizerState

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def begin(library, tasks, device="cpu", budget=2**30):
    """The tasks' runs before their first step, with what steps them."""
    pool = library.scorer(device).pool(precision := tasks[0].tag.precision)
    features = library.features(precision, len(tasks) * tasks[0].step_images, budget, device)
    return library.started(tasks, device), loop.make_step(pool, features), features


def after_an_epoch(library, tasks, device="cpu"):
    runs, *rest = begin(library, tasks, device)
    loop.train_epoch(runs, *rest)
    return [run.state for run in runs]


def test_an_epoch_equals_the_straightforward_trainers(each_library, each_attention, tmp_path):
    task = each_library.task(tmp_path, count=27)
    (run,), take_step, features = begin(each_library, [task])
    pool = baselines.PlainPool(each_library.base, torch.device("cpu"), torch.float32)
    plain = baselines.PlainScheduleFree(run.state.weights[0, SERVED], task.recipes[0])
    for places in run.order()[:, 0]:
        x, valid = baselines.pad(next(features.batches(places)).images(), 64)
        baselines.plain_step(pool, plain, x, valid, torch.from_numpy(task.train.labels[places]).float())
    loop.train_epoch([run], take_step, features)
    assert run.step == 6
    torch.testing.assert_close(run.state.weights[0, SERVED], plain.x)


def test_accumulating_equals_one_larger_batch(each_library, tmp_path):
    (whole,) = after_an_epoch(each_library, [each_library.task(tmp_path, batch=6)])
    (parts,) = after_an_epoch(each_library, [each_library.task(tmp_path, batch=2, accumulate=3)])
    assert whole.counters[0, LOSS_SUM] > 0
    torch.testing.assert_close(parts, whole)


def test_a_scaled_loss_in_fp16_gives_the_step_of_float32(library, tmp_path):
    (half,), (full,) = (after_an_epoch(library, [library.task(tmp_path, precision=p)]) for p in ("fp16", "fp32"))
    assert (half.weights - full.weights).norm(dim=(2, 3)).le(0.02 * full.weights.norm(dim=(2, 3))).all()


class Waits(TorchDispatchMode):
    """Counts the operations that, on a GPU, make the host wait: it needs their values, or their result's shape."""

    TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

    def __init__(self):
        super().__init__()
        self.found, self.operations = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operations += 1
        download = operator is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu")
        if download or any(tag in operator.tags for tag in self.TAGS):
            self.found.append(operator)
            return torch.zeros(args[0].shape) if download else 0.0
        return operator(*args, **(kwargs or {}))


def waits_in_an_epoch(library, folder, budget=2**30, **settings):
    """On the meta device no value exists, so any reading that slipped past the count would raise."""
    tasks = [library.task(folder, f"tag{count}", count=count, **settings) for count in (8, 16)]
    runs, *_ = begin(library, tasks)
    for run in runs:
        run.state = OptimizerState(*(part.to("meta") for part in run.state))
    pool = library.scorer("meta").pool(precision := tasks[0].tag.precision)
    features = library.features(precision, 0, budget, "meta")
    take_step = loop.make_step(pool, features)
    with Waits() as waits:
        loop.train_epoch(runs, take_step, features)
    assert waits.operations > 100 and [run.step for run in runs] == [task.epoch_steps for task in tasks]
    return waits.found


@pytest.mark.parametrize(
    ("name", "settings"),
    [("jtp3", {"budget": 1}), ("hydra35", {"precision": "fp16", "accumulate": 2, "grad_clip": 1, "ema_decay": 0.9})],
)
def test_an_epoch_never_waits_for_the_device(libraries, name, settings, tmp_path):
    assert waits_in_an_epoch(libraries[name], tmp_path, **settings) == []


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist])
def test_a_wait_inside_a_step_would_be_counted(library, read, tmp_path, monkeypatch):
    monkeypatch.setattr("jtp_dist.training.steps.optim.update", lambda state, gradient, *_, **__: read(gradient.sum()))
    assert len(waits_in_an_epoch(library, tmp_path)) == 4


@needs_gpu
def test_an_epoch_on_a_gpu_never_synchronises(each_library, tmp_path):
    runs, *rest = begin(each_library, [each_library.task(tmp_path, precision="auto")], "cuda")
    loop.train_epoch(runs, *rest)  # Records the graph, which waits once.
    runs[0].step = 0
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.train_epoch(runs, *rest)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_replayed_cuda_graph_steps_as_the_cpu_does(each_library, tmp_path, monkeypatch, caplog):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    tasks = [each_library.task(tmp_path, f"tag{count}", count=count) for count in (12, 24)]
    found, wanted = (after_an_epoch(each_library, tasks, device) for device in ("cuda", "cpu"))
    assert len(replays) >= 6 and not caplog.records
    for own, plain in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own.weights.cpu(), plain.weights, atol=1e-4)
