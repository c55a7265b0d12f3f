"""The fused GEMM and GLU in Gluon, for Hopper alone. Triton's interpreter cannot run it, so `glu.py` is its check.

Each program streams tiles for its whole life. The next tile's operands and Y arrive while this one is multiplied, and
the result leaves from the buffer in which its Y came.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from harness.kernels import device
from harness.kernels.rings import SWIZZLE_BYTES, Copied, Shared, barriers, copied, meet, ring

# Five stages of operands and two of Y fill the shared memory.
_TILE, _DEPTH, _STAGES, _Y_STAGES = (gl.constexpr(value) for value in (128, 64, 5, 2))


@gluon.jit
def _corner(turn: gl.tensor, M_TILES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    tile = gl.program_id(0) + turn * gl.num_programs(0)
    return tile % M_TILES * _TILE, tile // M_TILES * _TILE


@gluon.jit
def _fetch_y(
    y_desc: Copied, y_ring: Shared, arrivals: Shared, turn: gl.tensor, M_TILES: gl.constexpr, N: gl.constexpr,
) -> None:  # fmt: skip
    row, first = _corner(turn, M_TILES)
    slot = turn % _Y_STAGES
    mbarrier.expect(arrivals.index(slot), y_desc.block_type.nbytes, first < N)
    tma.async_copy_global_to_shared(
        y_desc, [row, first], arrivals.index(slot), y_ring.index(slot), first < N
    )


@gluon.jit
def _fetch_operands(
    x_desc: Copied, x_ring: Shared, w_desc: Copied, w_ring: Shared, arrivals: Shared, step: gl.tensor,
    M_TILES: gl.constexpr, N: gl.constexpr, STEPS: gl.constexpr,
) -> None:  # fmt: skip
    row, first = _corner(step // STEPS, M_TILES)
    k, slot = step % STEPS * _DEPTH, step % _STAGES
    arrival = arrivals.index(slot)
    mbarrier.expect(arrival, x_desc.block_type.nbytes + w_desc.block_type.nbytes, first < N)
    tma.async_copy_global_to_shared(x_desc, [row, k], arrival, x_ring.index(slot), first < N)
    tma.async_copy_global_to_shared(w_desc, [first, k], arrival, w_ring.index(slot), first < N)


@gluon.jit
def _glu(
    x_desc: Copied, w_desc: Copied, bias_ptr: gl.tensor, y_desc: Copied, out_desc: Copied, M_TILES: gl.constexpr,
    N: gl.constexpr, STEPS: gl.constexpr,
) -> None:  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, _TILE, 16])
    x_ring = ring(x_desc, _STAGES, _TILE)
    w_ring = ring(w_desc, _STAGES, _TILE)
    y_ring = ring(y_desc, _Y_STAGES, _TILE)
    arrivals = barriers(_STAGES, 1)
    y_arrivals = barriers(_Y_STAGES, 1)
    for early in gl.static_range(_STAGES - 1):
        _fetch_operands(x_desc, x_ring, w_desc, w_ring, arrivals, early, M_TILES, N, STEPS)
    for early in gl.static_range(_Y_STAGES - 1):
        _fetch_y(y_desc, y_ring, y_arrivals, early, M_TILES, N)
    for turn in range(gl.cdiv(M_TILES * gl.cdiv(N, _TILE) - gl.program_id(0), gl.num_programs(0))):
        row, first = _corner(turn, M_TILES)
        column = first + gl.arange(0, _TILE, gl.SliceLayout(0, MMA))
        bias = gl.load(bias_ptr + column, mask=column < N)
        total = gl.zeros([_TILE, _TILE], gl.float32, MMA)
        for k in gl.static_range(STEPS):
            step = turn * STEPS + k
            slot = step % _STAGES
            mbarrier.wait(arrivals.index(slot), step // _STAGES % 2)
            x, w = x_ring.index(slot), w_ring.index(slot).permute((1, 0))
            total = hopper.warpgroup_mma_wait(
                1, [hopper.warpgroup_mma(x, w, total, use_acc=k > 0, is_async=True)]
            )
            if k == 0:
                tma.store_wait(0)
            # Past this, no warp reads the step before's operands, and the last result has left its buffer.
            meet()
            _fetch_operands(
                x_desc, x_ring, w_desc, w_ring, arrivals, step + _STAGES - 1, M_TILES, N, STEPS
            )
            if k == 0:
                _fetch_y(y_desc, y_ring, y_arrivals, turn + _Y_STAGES - 1, M_TILES, N)
        mbarrier.wait(y_arrivals.index(turn % _Y_STAGES), turn // _Y_STAGES % 2)
        product, y = hopper.warpgroup_mma_wait(0, [total]), y_ring.index(turn % _Y_STAGES)
        product += bias.to(gl.float32)[None, :]
        y.store((product + product * y.load(MMA).to(gl.float32)).to(y.dtype))
        hopper.fence_async_shared()
        meet()
        tma.async_copy_shared_to_global(out_desc, [row, first], y)
    tma.store_wait(0)


def hopper_glu(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, y: torch.Tensor
) -> torch.Tensor:
    """`p + p * y` with `p = x @ weight.T + bias`, all in float16."""
    out = torch.empty_like(y)
    operand = [_TILE.value, _DEPTH.value]
    tile = [_TILE.value, _TILE.value]
    _glu[(device.processors(x.device),)](
        copied(x, operand, SWIZZLE_BYTES),
        copied(weight, operand, SWIZZLE_BYTES),
        bias,
        copied(y, tile, SWIZZLE_BYTES),
        copied(out, tile, SWIZZLE_BYTES),
        triton.cdiv(len(x), _TILE.value),
        len(weight),
        triton.cdiv(x.shape[1], _DEPTH.value),
        num_warps=8,
    )
    return out
