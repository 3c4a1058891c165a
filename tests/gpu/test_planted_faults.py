"""Faults that a CPU forgives and a GPU does not, each planted in a small job. The fake node must show every one."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from jtp_dist.runtime import gpu
from jtp_dist.training.steps import cuda_graphs, optim
from tests.faults.harness import Heads
from tests.gpu.conftest import ON_GPU
from tests.gpu.fake_cuda import NATIVE_KERNELS

pytestmark = pytest.mark.slow

IN_A_STEP = {
    "on the same device": lambda x: x + torch.ones(x.shape[-1]),
    "to numpy": lambda x: x.numpy(),
    "for generator": lambda x: torch.randn(1, device=x.device, generator=torch.Generator()),
    "capturing: aten._local_scalar_dense": lambda x: bool(x.isfinite().all()),
    "capturing: an index from the host": lambda x: x[np.array([0])],
    "capturing: a copy": lambda x: torch.tensor([1.0], device=x.device),
}
ONE_STEP = ("--tags", "stripes", "--set", "defaults.max_steps=1")


@pytest.mark.parametrize("message", IN_A_STEP)
def test_a_fault_in_a_step_is_raised(job, node, monkeypatch, message):
    monkeypatch.setattr(optim, "update", lambda state, *_, **__: IN_A_STEP[message](state.weights))
    job.cli("run", *ONE_STEP, *ON_GPU)
    assert message in node.faults[0]


def test_a_graph_that_keeps_its_first_inputs_gives_other_heads(job, node, monkeypatch):
    replay = cuda_graphs._Graph.replay
    monkeypatch.setattr(cuda_graphs._Graph, "replay", lambda self, state, _: replay(self, state, self._static[2:]))
    job.run(*ON_GPU)
    assert Heads.of(job).logits != job.wanted


def test_a_setting_that_is_left_unpinned_is_raised(node):
    x = torch.ones(1, 1, 1, device="cuda", dtype=torch.bfloat16)
    calls = {
        "TF32": lambda: x.float()[0] @ x.float()[0],
        "cuDNN": lambda: torch.nn.functional.scaled_dot_product_attention(x[None], x[None], x[None]),
    }
    if NATIVE_KERNELS:
        calls["C compiler"] = lambda: torch.bmm(x, x)
    for message, call in calls.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    gpu.prepare(x.device)
    assert [call().item() for call in calls.values()] == [1] * len(calls)


def extract_one_image(job, monkeypatch):
    monkeypatch.setattr("jtp_dist.training.rehearsal.rehearse", lambda *_: None)
    job.add(100, ["stripes"])
    job.cli("run", "--no-train", *ON_GPU)


def test_features_that_are_written_before_they_arrive_are_garbage(job, node, monkeypatch):
    monkeypatch.setattr(node, "_record_event", lambda: SimpleNamespace(synchronize=lambda: None))
    extract_one_image(job, monkeypatch)
    assert any(b"\xff" * 256 in shard.read_bytes() for shard in job.workspace.rglob("shard.tar"))


def test_a_thread_that_names_no_gpu_takes_memory_on_the_first(job, node, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    extract_one_image(job, monkeypatch)
    assert node.used == {0, 1}
