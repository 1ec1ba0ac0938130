"""Products of a decoding pass's few rows with a weight, whose time is that of reading the weight.

Unlike cuBLAS's kernels, these start while the one before is ending, and need no kernel after them for an
activation or to add up a split product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from etude.model.architecture import Activation
from etude.model.kernels.glu import gated
from etude.model.kernels.launch import (
    HOPPER_MULTIPROCESSORS,
    early_launch,
    follow_previous_kernel,
    gpu_generation,
)

_MOST_ROWS = 128
_MOST_INPUTS = 128 * 2048  # past this many rows times their width, arithmetic counts, and cuBLAS is faster
_MOST_SPLITS = 4


class _Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    splits: int
    stages: int


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    follow_previous_kernel()
    first_row, first_column, split = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS, tl.program_id(2)
    share = tl.cdiv(depth, DEPTH * tl.num_programs(2)) * DEPTH
    total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(split * share, tl.minimum(depth, (split + 1) * share), DEPTH):
        block = inputs.load([first_row, start])
        total = tl.dot(block, tl.trans(weight.load([first_column, start])), total)
        if ACTIVATION is not None:
            up = tl.dot(block, tl.trans(weight.load([columns + first_column, start])), up)
    if ACTIVATION is not None:
        total = gated(total, up, ACTIVATION == "gelu_tanh")
    row, column = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + (split * rows + row) * columns + column, total, (row < rows) & (column < columns))


def is_skinny(inputs: Tensor) -> bool:
    """For a layer's input. The tiles were chosen on Hopper, and their speed elsewhere is not known."""
    is_tuned = gpu_generation(inputs.device) == 9 and inputs.itemsize == 2
    is_small = len(inputs) <= _MOST_ROWS and inputs.numel() <= _MOST_INPUTS
    return is_tuned and is_small and not torch.is_grad_enabled()


def are_bare(*modules: torch.nn.Module) -> bool:
    """Whether each is a product with no bias, adapter or quantization, whose rows TMA can copy."""
    return all(type(m) is torch.nn.Linear and m.bias is None and m.in_features % 8 == 0 for m in modules)


def _choose_tiles(rows: int, columns: int, depth: int, is_gated: bool, in_parts: bool) -> _Tiles:
    """About one program for each multiprocessor, with as much of the weight on its way as fits."""
    height = min(64, max(16, triton.next_power_of_2(rows)))
    row_tiles = triton.cdiv(rows, height)
    if is_gated:
        return _Tiles(height, 64 if columns >= 4096 else 32, 64 if height == 64 else 128, 1, 4)
    width = 32 * row_tiles if columns >= 2048 else 32
    while width < 128 and row_tiles * triton.cdiv(columns, width) > HOPPER_MULTIPROCESSORS:
        width *= 2
    spare = HOPPER_MULTIPROCESSORS // (row_tiles * triton.cdiv(columns, width))
    step = min(256 if depth >= 2048 else 128, 2**14 // triton.next_power_of_2(height + width))
    return _Tiles(height, width, step, min(_MOST_SPLITS, max(1, spare)) if in_parts else 1, 6)


def skinny_linear(
    inputs: Tensor, weight: Tensor, activation: Activation | None = None, in_parts: bool = False
) -> Tensor:
    """With `activation`, the weight is a gate's and then an up projection's, and the result is `glu`'s.

    With `in_parts`, the result may be float32 parts along a first dimension, for `add_norm` to add up.
    """
    (rows, depth), columns = inputs.shape, len(weight) // (2 if activation else 1)
    tiles = _choose_tiles(rows, columns, depth, bool(activation), in_parts)
    out = inputs.new_empty(tiles.splits, rows, columns, dtype=torch.float32 if tiles.splits > 1 else None)
    _multiply[triton.cdiv(rows, tiles.rows), triton.cdiv(columns, tiles.columns), tiles.splits](
        TensorDescriptor.from_tensor(inputs.contiguous(), [tiles.rows, tiles.depth]),
        TensorDescriptor.from_tensor(weight, [tiles.columns, tiles.depth]),
        *(out, rows, columns, depth, activation, tiles.rows, tiles.columns, tiles.depth),
        num_stages=tiles.stages,
        **early_launch(out),
    )
    return out.squeeze(0)
