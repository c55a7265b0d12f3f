"""Static FP8 scaling, in either of the two e4m3 formats."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl

_BLOCK = 4096


@triton.jit
def to_output(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to `dtype`. FP8 saturates; e4m3fnuz stops at 224, as vLLM's doubled scales assume."""
    if dtype == tl.float8e4nv:
        x = tl.clamp(x, -448.0, 448.0)
    elif dtype == tl.float8e4b8:
        x = tl.clamp(x, -224.0, 224.0)
    return x.to(dtype)


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x_ptr: tl.tensor, out_ptr: tl.tensor, inverse_scale: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < tokens.to(tl.int64) * WIDTH
    x = tl.load(x_ptr + index, mask=inside).to(tl.float32)
    tl.store(out_ptr + index, to_output(x * inverse_scale, out_ptr.dtype.element_ty), mask=inside)


def quantize(x: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """`x / scale` in FP8, for a contiguous matrix."""
    out = torch.empty_like(x, dtype=dtype)
    _quantize[(triton.cdiv(x.numel(), _BLOCK),)](x, out, 1 / scale, *x.shape, _BLOCK)
    return out
