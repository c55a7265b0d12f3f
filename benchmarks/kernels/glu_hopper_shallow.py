"""The fused GEMM and GLU on Hopper, for a depth so small that Y and the result are most of the traffic.

A program keeps 256 rows of X in registers for its whole life, and streams the weights and Y past
them. Two groups of warps take half of the rows each, so one multiplies while the other stores.
The result leaves from the buffer in which its Y came.

A launch is short, so its start counts. A program may begin before the kernel ahead of it has ended,
and asks L2 for its first tiles of Y meanwhile. It reads and writes nothing until that kernel ends.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from harness.kernels import device
from harness.kernels.rings import SWIZZLE_BYTES, Copied, Shared, barriers, copied, meet, ring

# What a group's registers hold of X.
DEPTH = 256

_ROWS = gl.constexpr(128)
_COLUMNS = gl.constexpr(64)
_WEIGHT_SLOTS = gl.constexpr(3)
# X comes through the same ring first, and fills it once.
_Y_SLOTS = gl.constexpr(DEPTH // 64)
# Prefetching the later turns too is slower.
_PREFETCHED_TURNS = gl.constexpr(3)


@gluon.jit
def _let_next_kernel_begin() -> None:
    gl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents;", "=r", [], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def _wait_for_earlier_kernels() -> None:
    gl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _first_column(turn: gl.tensor) -> gl.tensor:
    return (gl.program_id(0) + turn * gl.num_programs(0)) * _COLUMNS


@gluon.jit
def _turns(N: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.cdiv(N, _COLUMNS) - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _prefetch(y_ptr: gl.tensor, rows: gl.tensor, turn: gl.tensor, N: gl.constexpr) -> None:
    """A turn's tiles of Y lie side by side, so a band's programs ask L2 for them by whole rows."""
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    within = gl.program_id(0) + lane * gl.num_programs(0)
    row = gl.program_id(1) * 2 * _ROWS + within
    width = gl.num_programs(0) * _COLUMNS
    first = turn * width
    is_wanted = (within < 2 * _ROWS) & (row < rows)
    size_bytes = gl.where(is_wanted, 2 * gl.minimum(width, N - first), 0)
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [y_ptr + row.to(gl.int64) * N + first, size_bytes],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def _fetch_weights(
    source: Copied, weights: Shared, filled: Shared, emptied: Shared, y_ptr: gl.tensor,
    rows: gl.tensor, N: gl.constexpr,
) -> None:  # fmt: skip
    for turn in range(_PREFETCHED_TURNS):
        _prefetch(y_ptr, rows, turn, N)
    _wait_for_earlier_kernels()
    for turn in range(_turns(N)):
        slot = turn % _WEIGHT_SLOTS
        mbarrier.wait(emptied.index(slot), turn // _WEIGHT_SLOTS % 2 ^ 1)
        mbarrier.expect(filled.index(slot), source.block_type.nbytes)
        at = [_first_column(turn), 0]
        tma.async_copy_global_to_shared(source, at, filled.index(slot), weights.index(slot))


@gluon.jit
def _fetch(
    source: Copied, row: gl.tensor, column: gl.tensor, into: Shared, filled: Shared, wanted: gl.tensor,
) -> None:  # fmt: skip
    mbarrier.expect(filled, source.block_type.nbytes, wanted)
    tma.async_copy_global_to_shared(source, [row, column], filled, into, wanted)


@gluon.jit
def _multiply(
    sources: gl.tuple, weights: gl.tuple, ys: Shared, filled: Shared, GROUP: gl.constexpr,
    N: gl.constexpr,
) -> None:  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _COLUMNS, 16])
    x_desc, bias_ptr, y_desc, out_desc = sources
    weight_ring, weights_filled, weights_emptied = weights
    row = (2 * gl.program_id(1) + GROUP) * _ROWS
    turns = _turns(N)
    _wait_for_earlier_kernels()
    for piece in gl.static_range(_Y_SLOTS):
        _fetch(x_desc, row, piece * _COLUMNS, ys.index(piece), filled.index(piece), True)
    x: gl.tuple = ()
    for piece in gl.static_range(_Y_SLOTS):
        mbarrier.wait(filled.index(piece), 0)
        x += (ys.index(piece).load(gl.DotOperandLayout(0, MMA, 2)),)
        hopper.fence_async_shared()
        meet()
        if piece < _Y_SLOTS - 1:
            _fetch(
                y_desc,
                row,
                _first_column(piece),
                ys.index(piece),
                filled.index(piece),
                piece < turns,
            )

    for turn in range(turns):
        first = _first_column(turn)
        column = first + gl.arange(0, _COLUMNS, gl.SliceLayout(0, MMA))
        bias = gl.load(bias_ptr + column, mask=column < N)
        mbarrier.wait(weights_filled.index(turn % _WEIGHT_SLOTS), turn // _WEIGHT_SLOTS % 2)
        total = gl.zeros([_ROWS, _COLUMNS], gl.float32, MMA)
        for piece in gl.static_range(_Y_SLOTS):
            w = weight_ring.index(turn % _WEIGHT_SLOTS).slice(piece * _COLUMNS, _COLUMNS, dim=1)
            total = hopper.warpgroup_mma(
                x[piece], w.permute((1, 0)), total, use_acc=piece > 0, is_async=True
            )
        # Past this, the last result has left its buffer.
        tma.store_wait(0)
        ahead = turn + _Y_SLOTS - 1
        free = ahead % _Y_SLOTS
        _fetch(y_desc, row, _first_column(ahead), ys.index(free), filled.index(free), ahead < turns)
        product = hopper.warpgroup_mma_wait(0, [total])
        mbarrier.arrive(weights_emptied.index(turn % _WEIGHT_SLOTS))

        mbarrier.wait(filled.index(turn % _Y_SLOTS), turn // _Y_SLOTS % 2 ^ 1)
        y = ys.index(turn % _Y_SLOTS)
        product += bias.to(gl.float32)[None, :]
        y.store((product + product * y.load(MMA).to(gl.float32)).to(y.dtype))
        hopper.fence_async_shared()
        meet()
        tma.async_copy_shared_to_global(out_desc, [row, first], y)
    tma.store_wait(0)


@gluon.jit
def _glu(
    x_desc: Copied, w_desc: Copied, bias_ptr: gl.tensor, y_desc: Copied, out_desc: Copied,
    y_ptr: gl.tensor, rows: gl.tensor, N: gl.constexpr,
) -> None:  # fmt: skip
    _let_next_kernel_begin()
    sources = (x_desc, bias_ptr, y_desc, out_desc)
    weights = (
        ring(w_desc, _WEIGHT_SLOTS, _COLUMNS),
        barriers(_WEIGHT_SLOTS, 1),
        barriers(_WEIGHT_SLOTS, 2),
    )
    upper = ring(y_desc, _Y_SLOTS, _ROWS)
    lower = ring(y_desc, _Y_SLOTS, _ROWS)
    upper_filled = barriers(_Y_SLOTS, 1)
    lower_filled = barriers(_Y_SLOTS, 1)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (sources, weights, upper, upper_filled, 0, N)),
            (_multiply, (sources, weights, lower, lower_filled, 1, N)),
            (_fetch_weights, (w_desc, weights[0], weights[1], weights[2], y_ptr, rows, N)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def shallow_glu(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, y: torch.Tensor
) -> torch.Tensor:
    """As `hopper_glu`, for a depth of `DEPTH`."""
    out = torch.empty_like(y)
    bands = triton.cdiv(len(x), 2 * _ROWS.value)
    tile = [_ROWS.value, _COLUMNS.value]
    _glu[(max(1, device.processors(x.device) // bands), bands)](
        copied(x, tile, SWIZZLE_BYTES),
        copied(weight, [_COLUMNS.value, DEPTH], SWIZZLE_BYTES),
        bias,
        copied(y, tile, SWIZZLE_BYTES),
        copied(out, tile, SWIZZLE_BYTES),
        y,
        len(y),
        len(weight),
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
    )
    return out
