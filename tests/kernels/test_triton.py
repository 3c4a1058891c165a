"""The Triton backend without a GPU: interpreted, checked at the start, and announced when it cannot be used."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version

from jtp_dist.errors import InputError
from jtp_dist.kernels.backends import choose_backend, compare
from jtp_dist.kernels.ragged import TorchRagged

triton = pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.skipif(
    Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"),
    reason="before Triton 3.7, the interpreter needs a NumPy before 2.4",
)
def test_the_kernels_pass_in_the_interpreter():
    tests = [Path(__file__).with_name(name) for name in ("test_pool_attention.py", "test_trunk_norm.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", *tests]
    child = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout + child.stderr


class WrongInWideTiles(TorchRagged):
    def pool(self, p):
        return super().pool(p) * (1.05 if p.shape[1] > 128 else 1)


class WrongInNarrowTiles(TorchRagged):
    def scores(self, w):
        return super().scores(w) * (1.05 if w.shape[1] <= 16 else 1)


class OneMatrixForAll(TorchRagged):
    def scores(self, w):
        return super().scores(w[:1])


class RoundsFloat32(TorchRagged):
    def scores(self, w):
        return super().scores(w.half().to(w.dtype))  # As TF32 does.


class Unmasked(TorchRagged):
    def scaled_scores(self, w, key_scale):
        return super().scaled_scores(w, key_scale).nan_to_num(neginf=0)


@pytest.mark.parametrize("wrong", [WrongInWideTiles, WrongInNarrowTiles, OneMatrixForAll, RoundsFloat32, Unmasked])
def test_the_start_up_comparison_notices_a_wrong_result(wrong):
    with pytest.raises(AssertionError):
        compare(wrong, torch.device("cpu"), torch.bfloat16, 64, 32)


@pytest.mark.parametrize("heads", [8, 12, 32])
def test_the_start_up_comparison_launches_every_tile_that_a_job_can(heads):
    from jtp_dist.kernels.pool_attention_triton import tiles

    def tile(product, rows, dtype):
        return product, dtype, tiles(64, rows, dtype)["M"]

    class Recording(TorchRagged):
        def scores(self, w):
            checked.add(tile("scores", w.shape[1], w.dtype))
            return super().scores(w)

        def scaled_scores(self, w, key_scale):
            checked.add(tile("scaled_scores", w.shape[1], w.dtype))
            return TorchRagged(self.x, self.starts, self.lengths, self.longest).scaled_scores(w, key_scale)

        def pool(self, p):
            checked.add(tile("pool", p.shape[1], p.dtype))
            return super().pool(p)

    checked = set()
    compare(Recording, torch.device("cpu"), torch.bfloat16, 64, heads)
    assert checked == {
        tile(product, rows, dtype)
        for product, step in (("scores", 1), ("scaled_scores", heads), ("pool", 1))
        for rows in range(step, 1000, step)
        for dtype in (torch.bfloat16, torch.float32)
    }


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
