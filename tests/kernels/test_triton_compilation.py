"""The Triton kernels, compiled for real GPUs at the published sizes. This needs no GPU."""

import os
import re
import subprocess
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter replaces the compiler"),
]

WIDTH, HEADS, LONGEST = 1152, 32, 1024
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # For one block. sm86 and sm89 have less than sm80.
SPILLED_BYTES = 64  # For each thread. Tiles that are too large for the registers spill thousands.
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int64: "*i64"}
SCALARS = {int: "i32", float: "fp32"}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def launch(function, *arguments):
    """The kernel that this call launches, and its arguments by name."""
    with mock.patch.object(triton.JITFunction, "run", autospec=True) as run:
        function(*arguments)
    kernel, *positional = run.call_args.args
    given = dict(zip(kernel.arg_names, positional, strict=False)) | run.call_args.kwargs
    return kernel, given


def compiled_for(capability, kernel, given):
    """Compile as a launch would, where alignment lets the compiler pipeline its loads through shared memory."""
    from triton.backends.compiler import GPUTarget

    signature, constants, aligned = {}, {}, {}
    for parameter in kernel.params:
        value = given[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
            continue
        signature[parameter.name] = POINTERS[value.dtype] if torch.is_tensor(value) else SCALARS[type(value)]
        if not (parameter.do_not_specialize or isinstance(value, float)):
            aligned[parameter.num,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    options = {name: given[name] for name in ("num_warps", "num_stages") if name in given}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def spilled_bytes(compiled, path):
    path.write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("product", ["scores", "scaled_scores", "pool"])
@pytest.mark.parametrize(
    ("capability", "stored", "computed", "rows"),
    [  # Every tile for the H100, and the narrowest and the widest for older GPUs.
        *((90, BF16, BF16, rows) for rows in (16, 32, 64, 128)),
        *((90, BF16, FP32, rows) for rows in (16, 32, 64)),
        *((80, BF16, BF16, rows) for rows in (16, 128)),
        *((75, FP32, FP32, rows) for rows in (16, 64)),
        (80, FP16, FP16, 32),
    ],
    ids=str,
)
def test_the_pools_kernels_compile_and_fit_in_registers(product, capability, stored, computed, rows, tmp_path):
    from jtp_dist.kernels.pool_attention_triton import TritonRagged

    ragged = TritonRagged(torch.empty(LONGEST, WIDTH, dtype=stored), *torch.tensor([[0], [LONGEST]]), LONGEST)
    operand = torch.empty(1, rows, LONGEST if product == "pool" else WIDTH, dtype=computed)
    key_scale = [torch.empty(LONGEST, min(rows, HEADS))] if product == "scaled_scores" else []
    compiled = compiled_for(capability, *launch(getattr(ragged, product), operand, *key_scale))
    assert compiled.metadata.shared <= SHARED_MEMORY[capability]
    assert spilled_bytes(compiled, tmp_path / "kernel.cubin") <= SPILLED_BYTES
    # Tensor cores in half precision, and never TF32 in float32.
    assert ("mma" in compiled.asm["ptx"]) == (computed != FP32)


@pytest.mark.parametrize(
    ("capability", "update", "output"),
    [(90, BF16, BF16), (90, BF16, FP32), (80, FP32, FP32), (75, FP16, FP16)],
    ids=str,
)
def test_the_trunks_norm_compiles_and_fits_in_registers(capability, update, output, tmp_path):
    from jtp_dist.kernels.trunk_norm_triton import add_and_norm_in_one_launch

    x = torch.empty(3, WIDTH)
    compiled = compiled_for(capability, *launch(add_and_norm_in_one_launch, x, x.to(update), x[0], x[1], 1e-6, output))
    assert spilled_bytes(compiled, tmp_path / "kernel.cubin") == 0
    assert "ld.global.v4" in compiled.asm["ptx"]  # The kernel is bound by memory, so its loads must be wide.
