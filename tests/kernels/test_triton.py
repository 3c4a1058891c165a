"""The Triton backend without a GPU: interpreted, compiled ahead of time, and announced when it cannot be used."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jtp_dist.errors import InputError
from jtp_dist.kernels.backends import choose_backend, compare
from jtp_dist.kernels.ragged import TorchRagged

triton = pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # The most that a block gets on sm86 and sm89, which have less than sm80 and sm90.
TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}


@pytest.mark.slow
def test_the_kernels_pass_in_the_interpreter():
    tests = Path(__file__).with_name("test_pool_attention.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", tests]
    child = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout + child.stderr


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter replaces the compiler")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["scores_kernel", "pool_kernel"])
@pytest.mark.parametrize(
    ("stored", "computed", "m"),
    [(torch.bfloat16, torch.bfloat16, 128), (torch.float16, torch.float16, 32), (torch.bfloat16, torch.float32, 32)],
    ids=str,
)
def test_the_kernels_compile_for_the_published_sizes(capability, name, stored, computed, m):
    from triton.backends.compiler import GPUTarget

    from jtp_dist.kernels import pool_attention_triton

    kernel, sizes = getattr(pool_attention_triton, name), pool_attention_triton.tiles(1152, m, computed)
    pointers = [TYPES[stored], "*i64", "*i64", TYPES[computed], "*fp32"]
    signature = {argument: "constexpr" if argument in sizes else "i32" for argument in kernel.arg_names}
    signature |= dict(zip(kernel.arg_names, pointers, strict=False))
    # As at a launch, where alignment lets the compiler pipeline its loads through shared memory.
    aligned = {(kernel.arg_names.index(n),): [["tt.divisibility", 16]] for n in ("x", "out", "longest", "m")}
    source = triton.compiler.ASTSource(kernel, signature, sizes, aligned | {(3,): [["tt.divisibility", 16]]})
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY
    # Tensor cores in half precision, and never TF32 in float32.
    assert ("mma" in compiled.asm["ptx"]) == (computed != torch.float32)


def test_the_start_up_comparison_notices_a_wrong_result():
    class Wrong(TorchRagged):
        def pool(self, p):
            return super().pool(p) * 1.01

    with pytest.raises(AssertionError):
        compare(Wrong, torch.device("cpu"), torch.float32, 64, 4)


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
