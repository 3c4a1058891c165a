"""Each backend's outputs and gradients against plain PyTorch.

Triton runs on the GPU if there is one. Otherwise test_triton.py runs this file again under Triton's interpreter,
which must be chosen before Triton is imported.
"""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from jtp_dist.kernels import backends, pool_attention_cpu
from jtp_dist.kernels.backends import choose_backend
from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.kernels.ragged import Ragged, TorchRagged

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
GPU = torch.cuda.is_available() and not INTERPRETED
BACKENDS = ["torch-cpu", "by_image-cpu"] + ["triton-cpu"] * INTERPRETED + ["torch-cuda", "triton-cuda"] * GPU
# Out of order, overlapping, of one patch, and on both sides of a tile's edge. No size is a multiple of a tile's.
STARTS, LENGTHS = [130, 0, 1, 66], [96, 1, 65, 64]
WIDTH, HEADS, LONGEST = 72, 3, 96
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def make(backend, dtype):
    kind, device = backend.split("-")
    torch.manual_seed(0)
    x, scale = torch.randn(226, WIDTH).to(device, dtype), torch.rand(226, HEADS).add(0.5).to(device)
    ragged = TorchRagged
    if kind == "triton":
        from jtp_dist.kernels.pool_attention_triton import TritonRagged as ragged
    spans = torch.tensor([STARTS, LENGTHS], device=device)
    batch = (pool_attention_cpu.BatchByImage if kind == "by_image" else Batch)(ragged(x, *spans, LONGEST), scale)
    rows = [slice(start, start + length) for start, length in zip(STARTS, LENGTHS, strict=True)]
    return batch, [(x[own].double(), scale[own].double()) for own in rows]


def assert_near(found, wanted, dtype):
    assert (found.double() - wanted).norm() <= TOLERANCES[dtype] * wanted.norm()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("groups", "candidates"), [(1, 1), (2, 2), (4, 23)])
def test_outputs_and_gradients_equal_plain_attention(backend, dtype, groups, candidates):
    if backend == "triton-cpu" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot multiply in bf16")
    batch, images = make(backend, dtype)
    u = torch.randn(groups, candidates, HEADS, WIDTH).div(WIDTH**0.5).to(batch.ragged.x).requires_grad_()
    plain = u.detach().double().requires_grad_()
    wanted = torch.stack(
        [
            (plain[number * groups // len(images)] @ x.T * scale.T).softmax(2) @ x
            for number, (x, scale) in enumerate(images)
        ]
    )
    found, gradient = batch.attend(u), torch.randn_like(wanted).to(dtype)
    assert_near(found, wanted, dtype)
    assert_near(*torch.autograd.grad([found, wanted], [u, plain], [gradient, gradient.double()]), dtype)


def test_features_in_bf16_can_be_attended_in_float32(backend):
    batch, images = make(backend, torch.bfloat16)
    u = torch.randn(1, 1, HEADS, WIDTH, device=batch.ragged.x.device) / WIDTH**0.5
    wanted = torch.stack([(u[0].double() @ x.T * scale.T).softmax(2) @ x for x, scale in images])
    assert_near(batch.attend(u), wanted, torch.float32)


def test_a_mean_covers_the_images_own_patches(backend):
    batch, images = make(backend, torch.float32)
    assert_near(batch.mean(), torch.stack([x.mean(0, keepdim=True) for x, _ in images]), torch.float32)
    assert_near(batch.mean(scaled=True), torch.stack([s.T @ x / len(x) for x, s in images]), torch.float32)


def test_a_backend_that_was_asked_for_is_chosen(backend):
    kind, device = backend.split("-")
    chosen = choose_backend("triton" if kind == "triton" else "torch", torch.device(device), torch.float32, 72, HEADS)
    assert chosen.__name__ == ("TritonRagged" if kind == "triton" else "TorchRagged")


class LoopRagged(Ragged):
    """A correct backend that rounds otherwise than TorchRagged, and leaves other numbers past an image's length."""

    def images(self):
        return [
            self.x[start : start + length].double() for start, length in zip(self.starts, self.lengths, strict=True)
        ]

    def scores(self, w):
        scores = self.x.new_full((len(self.starts), w.shape[1], self.longest), 7, dtype=torch.float32)
        for number, x in enumerate(self.images()):
            scores[number, :, : len(x)] = w[number * len(w) // len(scores)].double() @ x.T
        return scores

    def pool(self, p):
        return torch.stack([own[:, : len(x)].double() @ x for own, x in zip(p, self.images(), strict=True)]).float()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_start_up_comparison_accepts_a_working_backend(dtype, monkeypatch):
    monkeypatch.setitem(sys.modules, "jtp_dist.kernels.pool_attention_triton", SimpleNamespace(TritonRagged=LoopRagged))
    monkeypatch.setattr(backends, "compare", compare := mock.Mock(wraps=backends.compare))
    arguments = torch.device("cpu"), dtype, WIDTH, HEADS
    assert choose_backend.__wrapped__("triton", *arguments) is LoopRagged  # Past the cache, which other tests use.
    compare.assert_called_once_with(LoopRagged, *arguments)


@pytest.mark.parametrize("threads", [1, 3, 4, 16])
def test_any_number_of_threads_gives_the_same_attention(threads, monkeypatch):
    u = torch.randn(2, 1, HEADS, WIDTH) / WIDTH**0.5
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    found, wanted = (make(backend, torch.float32)[0].attend(u) for backend in ("by_image-cpu", "torch-cpu"))
    torch.testing.assert_close(found, wanted)
