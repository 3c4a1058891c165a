import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from jtp_dist.kernels.backends import choose_backend
from jtp_dist.kernels.trunk_norm import add_and_norm
from jtp_dist.runtime import gpu
from jtp_dist.training.steps import cuda_graphs
from tests.faults.harness import Heads
from tests.gpu.fake_cuda import NATIVE_KERNELS, FakeNode, TritonRagged
from tests.support import DEFAULTS, Job

ON_GPU = ("--device", "cuda:1")  # Not the first, which is what a thread gets if it names none.
ON_CPU = ("--device", "cpu")
TAGS = ["red_circle", "stripes"]


@contextmanager
def new_process_on_a_node():
    """A fake node, with torch set as a container may leave it, and nothing remembered of an earlier one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "jtp_dist.kernels.pool_attention_triton", SimpleNamespace(TritonRagged=TritonRagged))
        fused = SimpleNamespace(add_and_norm_in_one_launch=add_and_norm)
        patch.setitem(sys.modules, "jtp_dist.kernels.trunk_norm_triton", fused)
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(True)
        if NATIVE_KERNELS:
            NATIVE_KERNELS.triton.enable()
        gpu._pin_settings.cache_clear()
        try:
            with FakeNode().installed() as node:
                yield node
        finally:
            torch.set_float32_matmul_precision("highest")
            choose_backend.cache_clear()
            cuda_graphs._side_stream.cache_clear()


@pytest.fixture
def node():
    with new_process_on_a_node() as node:
        yield node


@pytest.fixture(scope="session")
def extracted(tmp_path_factory):
    """A job whose features are cached, and the heads that a CPU trains from them. Both devices use float32."""
    root = tmp_path_factory.mktemp("extracted")
    job = Job(root / "cpu", 80, tags=TAGS, defaults=DEFAULTS | {"precision": "fp32"})
    job.run("--no-train", *ON_CPU)
    untrained = job.copy(root / "extracted")
    job.run(*ON_CPU)
    return untrained, Heads.of(job)


@pytest.fixture
def job(extracted, tmp_path):
    untrained, heads = extracted
    job = untrained.copy(tmp_path / "job")
    job.wanted = pytest.approx(heads.logits, rel=2e-3, abs=2e-3)
    return job
