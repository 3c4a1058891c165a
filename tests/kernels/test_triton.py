"""The Triton backend without a GPU: interpreted, checked at the start, and announced when it cannot be used."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jtp_dist.errors import InputError
from jtp_dist.kernels.backends import choose_backend, compare
from jtp_dist.kernels.ragged import TorchRagged

pytest.importorskip("triton")


@pytest.mark.slow
def test_the_kernels_pass_in_the_interpreter():
    tests = Path(__file__).with_name("test_pool_attention.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", tests]
    child = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout + child.stderr


class WrongInWideTiles(TorchRagged):
    def pool(self, p):
        return super().pool(p) * (1.05 if p.shape[1] > 128 else 1)


class RoundsFloat32(TorchRagged):
    def scores(self, w):
        return super().scores(w.half().to(w.dtype))  # As TF32 does.


class Unmasked(TorchRagged):
    def scaled_scores(self, w, key_scale):
        return super().scaled_scores(w, key_scale).nan_to_num(neginf=0)


@pytest.mark.parametrize("wrong", [WrongInWideTiles, RoundsFloat32, Unmasked])
def test_the_start_up_comparison_notices_a_wrong_result(wrong):
    with pytest.raises(AssertionError):
        compare(wrong, torch.device("cpu"), torch.bfloat16, 64, 32)


@pytest.fixture
def broken_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jtp_dist.kernels.pool_attention_triton", None)
    yield
    choose_backend.cache_clear()


def test_falling_back_to_pytorch_is_announced(broken_triton, caplog):
    assert choose_backend("auto", torch.device("cuda"), torch.bfloat16, 64, 4) is TorchRagged
    assert "Triton does not work on cuda" in caplog.text


def test_triton_that_was_asked_for_is_never_replaced(broken_triton):
    with pytest.raises(InputError, match="Set it to auto"):
        choose_backend("triton", torch.device("cuda"), torch.bfloat16, 64, 4)
