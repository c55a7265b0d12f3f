"""The memory-bound steps between a layer's products, each in one pass over its rows."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl

from harness.kernels.fp8 import to_output


@triton.jit
def _add_norm(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor, epsilon: tl.tensor,
    inverse_scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(residual_ptr + at, mask=inside, other=0.0).to(tl.float32)
    if x_ptr is not None:
        x += tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual_ptr + at, x, mask=inside)
    weight = tl.load(weight_ptr + column, mask=inside).to(tl.float32)
    factor = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * inverse_scale
    tl.store(out_ptr + at, to_output(x * factor * weight, out_ptr.dtype.element_ty), mask=inside)


def add_norm(
    x: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    scale: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Add `x` to `residual` in place, and return the sum's RMSNorm divided by `scale`, in `dtype`."""
    rows, width = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    block = triton.next_power_of_2(width)
    warps = min(16, max(1, block // 512))
    _add_norm[(rows,)](x, residual, weight, out, epsilon, 1 / scale, width, block, num_warps=warps)
    return out


@triton.jit
def silu_mul(gate: tl.tensor, up: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        # One special-function instruction in place of an exponential and a division.
        half = 0.5 * gate
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [half], tl.float32, True, 1)
        return (half * tanh + half) * up
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _swiglu(
    x_ptr: tl.tensor, out_ptr: tl.tensor, inverse_scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(x_ptr + row * 2 * WIDTH + column, mask=inside).to(tl.float32)
    up = tl.load(x_ptr + (row * 2 + 1) * WIDTH + column, mask=inside).to(tl.float32)
    out = to_output(silu_mul(gate, up * inverse_scale, False), out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * WIDTH + column, out, mask=inside)


def swiglu(gate_up: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """`silu(gate) * up / scale` in `dtype`, after a product that is not fused with it."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width), dtype=dtype)
    _swiglu[(rows, triton.cdiv(width, 2048))](gate_up, out, 1 / scale, width, 2048)
    return out


@triton.jit
def _rotate(
    at: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    first = tl.load(at, mask=mask).to(tl.float32)
    second = tl.load(at + HALF, mask=mask).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _rope_and_cache(
    qkv_ptr: tl.tensor, positions_ptr: tl.tensor, angles_ptr: tl.tensor, slots_ptr: tl.tensor,
    cache_ptr: tl.tensor, inverse_k_scale: tl.tensor, inverse_v_scale: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, Q_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = DIM // 2
    FP8: tl.constexpr = cache_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, HALF)[None, :]
    angles = angles_ptr + tl.load(positions_ptr + row) * DIM + channel
    slot = tl.load(slots_ptr + row)
    cos = tl.load(angles).to(tl.float32)
    sin = tl.load(angles + HALF).to(tl.float32)
    base = qkv_ptr + row * ((HEADS + 2 * KV_HEADS) * DIM) + channel
    head = tl.arange(0, Q_BLOCK)[:, None]
    kv_head = tl.arange(0, KV_BLOCK)[:, None]
    # Rows that pad a CUDA graph have a negative slot.
    kept = (kv_head < KV_HEADS) & (slot >= 0)

    q_at = base + head * DIM
    q_first, q_second = _rotate(q_at, head < HEADS, cos, sin, HALF)
    k_first, k_second = _rotate(base + (HEADS + kv_head) * DIM, kept, cos, sin, HALF)
    v_at = base + (HEADS + KV_HEADS + kv_head) * DIM
    v_first = tl.load(v_at, mask=kept).to(tl.float32)
    v_second = tl.load(v_at + HALF, mask=kept).to(tl.float32)

    tl.store(q_at, q_first, mask=head < HEADS)
    tl.store(q_at + HALF, q_second, mask=head < HEADS)
    entry = cache_ptr + ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * (2 * DIM) + channel
    tl.store(entry, to_output(k_first * inverse_k_scale, FP8), mask=kept)
    tl.store(entry + HALF, to_output(k_second * inverse_k_scale, FP8), mask=kept)
    tl.store(entry + DIM, to_output(v_first * inverse_v_scale, FP8), mask=kept)
    tl.store(entry + DIM + HALF, to_output(v_second * inverse_v_scale, FP8), mask=kept)


def rope_and_cache(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    angles: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    """Rotate Q in place, and write rotated K and V to the cache in FP8.

    `angles` is [position, cosines then sines]; `cache` is as in `decode_attention`.
    """
    _, kv_heads, page, width = cache.shape
    dim = width // 2
    heads = qkv.shape[1] // dim - 2 * kv_heads
    _rope_and_cache[(slots.shape[0],)](
        qkv, positions, angles, slots, cache, 1 / k_scale, 1 / v_scale,
        heads, kv_heads, triton.next_power_of_2(heads), triton.next_power_of_2(kv_heads), dim, page,
    )  # fmt: skip
