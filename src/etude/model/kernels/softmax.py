"""What both attention kernels share: their scores, and a running softmax in base 2."""

import math

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))


def with_packed_heads(heads: Tensor) -> Tensor:
    """The kernels take any distance between tokens, but none between a token's heads."""
    is_packed = heads.stride(2) == 1 and (heads.shape[1] == 1 or heads.stride(1) == heads.shape[2])
    return heads if is_packed else heads.contiguous()


@triton.jit
def cap(products: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    """The result is still to be scaled."""
    if SOFTCAP is not None:
        products = (2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP / scale)
    return products


@triton.jit
def scores(products: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    return cap(products, scale, SOFTCAP) * (scale * LOG2_E)


@triton.jit
def through_cap(d_scores: tl.tensor, capped: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        tanh = capped / (SOFTCAP * LOG2_E)
        d_scores *= 1 - tanh * tanh
    return d_scores


@triton.jit
def begin(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # The peak starts finite, so that a block with no visible key adds zeros and not NaNs.
    return (
        tl.full([ROWS], -1e30, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, WIDTH], tl.float32),
    )


@triton.jit
def begin_with_sink(
    sink: tl.tensor, counts: tl.tensor, peak: tl.tensor, mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(counts, mass + sink.to(tl.float32) * LOG2_E, peak), tl.where(counts, mass + 1, mass)


@triton.jit
def absorb(
    products: tl.tensor, scale: float, values: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """It scales the products itself, since that and subtracting the peak are then one instruction."""
    higher = tl.maximum(peak, tl.max(products, 1) * (scale * LOG2_E))
    weights = tl.exp2(products * (scale * LOG2_E) - higher[:, None])
    shrink = tl.exp2(peak - higher)
    total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None])
    return higher, mass * shrink + tl.sum(weights, 1), total


@triton.jit
def finish(peak: tl.tensor, mass: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The weighted mean of the values and the log of the weights' sum. A row that saw no key is zero."""
    mass = tl.maximum(mass, 1e-30)
    return total / mass[:, None], peak + tl.log2(mass)
