"""The products of few rows against PyTorch's, at sizes that fill no tile evenly."""

import pytest
import torch
from support.triton_interpreter import speed_up_interpreter
from torch.nn.functional import gelu, linear, silu

KINDS = [(None, False), (None, True), ("silu", False), ("gelu_tanh", False)]


def check(rows, columns, depth, activation, in_parts, device, dtype, tolerance):
    from etude.model.kernels.norm import add_norm
    from etude.model.kernels.skinny_gemm import skinny_linear

    torch.manual_seed(rows)
    inputs = torch.randn(rows, depth, device=device, dtype=dtype)
    weight = torch.randn(columns * (2 if activation else 1), depth, device=device, dtype=dtype) / depth**0.5
    found, wanted = (
        skinny_linear(inputs, weight, activation, in_parts),
        linear(inputs.double(), weight.double()),
    )
    if activation:
        gate, up = wanted.chunk(2, 1)
        wanted = (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")) * up
    if in_parts:
        residual = torch.randn(rows, columns, device=device, dtype=dtype)
        found, wanted = add_norm(found, residual, residual[0], 1e-6)[1], wanted + residual
    assert found.dtype == dtype
    assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(("activation", "in_parts"), KINDS)
@pytest.mark.parametrize("rows", [3, 70])
def test_in_the_interpreter(rows, activation, in_parts):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")
    speed_up_interpreter()
    check(rows, 40, 296, activation, in_parts, "cpu", torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "in_parts"), KINDS)
@pytest.mark.parametrize(("columns", "depth"), [(2048, 6144), (6144, 2048), (584, 1544), (12288, 4096)])
def test_at_real_shapes(columns, depth, activation, in_parts):
    from etude.model.kernels.launch import gpu_generation

    if gpu_generation(torch.device("cuda")) != 9:
        pytest.skip("only Hopper uses these kernels")
    for rows in (1, 32, 96):
        check(rows, columns, depth, activation, in_parts, "cuda", torch.bfloat16, 0.005)
