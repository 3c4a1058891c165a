"""The trunk's fused residual, norm and cast against plain PyTorch. test_triton.py runs this file in the interpreter."""

import os
import sys

import pytest
import torch

from jtp_dist.kernels import trunk_norm
from jtp_dist.kernels.trunk_norm import add_and_norm, choose_add_and_norm, compare

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
GPU = torch.cuda.is_available() and not INTERPRETED
WAYS = ["chunks-cpu"] + ["triton-cpu"] * INTERPRETED + ["triton-cuda"] * GPU
CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("patches", "width"), [(1, 128), (7, 1152)])
@pytest.mark.parametrize("way", WAYS)
def test_the_sum_and_its_norm_equal_those_in_float64(way, patches, width, dtype, monkeypatch):
    kind, device = way.split("-")
    tested = trunk_norm.add_and_norm_by_chunks
    if kind == "triton":
        from jtp_dist.kernels.trunk_norm_triton import add_and_norm_in_one_launch as tested
    monkeypatch.setattr(trunk_norm, "_NUMBERS_FOR_A_THREAD", 3 * width)
    torch.manual_seed(0)
    x = torch.randn(patches, width, device=device) + 20
    update = torch.randn_like(x).to(dtype)
    weight, bias = torch.randn(2, width, device=device)
    total = x.double() + update.double()
    wanted = (total - total.mean(1, keepdim=True)) / (total.var(1, correction=0, keepdim=True) + 0.5).sqrt()
    found = tested(x, update, weight, bias, 0.5, dtype)
    torch.testing.assert_close(x, total.float())
    torch.testing.assert_close(found, (wanted * weight + bias).to(dtype), atol=5e-5, rtol=2 * torch.finfo(dtype).eps)
    compare(tested, x.device, dtype, width)


def forgets_the_sum(x, *arguments):
    return add_and_norm(x.clone(), *arguments)


def rounds_the_features(x, update, weight, bias, eps, dtype):
    return add_and_norm(x, update, weight, bias, eps, update.dtype).to(dtype)


@pytest.mark.parametrize("wrong", [forgets_the_sum, rounds_the_features])
def test_the_start_up_comparison_notices_a_wrong_result(wrong):
    with pytest.raises(AssertionError):
        compare(wrong, CPU, torch.bfloat16, 64)


def test_falling_back_to_pytorch_is_announced(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "jtp_dist.kernels.trunk_norm_triton", None)
    assert choose_add_and_norm(torch.device("cuda"), torch.bfloat16, 64) is add_and_norm
    assert "Triton does not work on cuda" in caplog.text
