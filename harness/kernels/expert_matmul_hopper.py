"""The grouped GEMM of MXFP4 experts on Hopper.

The weights are the left operand, which may come from registers, and the tokens are the columns.
So a tile can be as narrow as its expert's tokens are few. Each program lives for the whole launch:
two warps fetch, and three groups of warps each widen and multiply 64 channels. The groups drift
apart, so one widens while another has the matrix unit.

It is in Gluon, where each wait is ours to place. Triton's own pipeline overwrites a left operand
that the matrix unit is still reading. The interpreter cannot run Gluon, so the check at start-up is
this kernel's test.
"""

# mypy: allow-untyped-decorators

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from harness.kernels import device
from harness.kernels.expert_epilogue import Epilogue, channel_terms, finish, store
from harness.kernels.mxfp4 import PackedWeights, scale_of_each_word, widen
from harness.kernels.rings import SWIZZLE_BYTES, Copied, Shared, advance, barriers, copied, ring
from harness.kernels.routing import Routed
from harness.kernels.warp_groups import row_layout, work_number

TILE_TOKENS = 128
_TILE_TOKENS = gl.constexpr(TILE_TOKENS)
GRAIN_TOKENS = 16

# A tile has one loop for each of these counts of tokens, and takes the narrowest that holds it.
# Gluon's shapes are powers of two, so 96 tokens are two products that share their widened weights.
_WIDTHS = gl.constexpr((0, 16, 32, 48, 64, 80, 96, TILE_TOKENS))
# Groups of four warps. Their 192 channels divide both of gpt-oss's GEMMs.
_GROUPS = gl.constexpr(3)
# A stage is two of the weights' tiles deep.
_STAGE_DEPTH = gl.constexpr(128)
# As many as shared memory holds, by the bytes of an input.
_STAGES = {2: 4, 1: 6}
_COPIED_TOKENS = 32


@dataclass(frozen=True)
class _Shape:
    channels: int
    depth: int
    out_width: int
    out_stride: int
    swiglu: bool
    stages: int


class _Rings(NamedTuple):
    x: Shared
    words: Shared
    scales: Shared
    filled: Shared
    emptied: Shared


class _Work(NamedTuple):
    """One tile of tokens, and a tile of channels for each group."""

    expert: gl.tensor
    first_row: gl.tensor
    rows: gl.tensor
    first_channel_tile: gl.tensor


@gluon.constexpr_function
def _works_a_tile(shape: _Shape) -> int:
    return -(-shape.channels // (64 * int(_GROUPS.value)))


@gluon.jit
def _turns(tile_count_ptr: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    works = gl.load(tile_count_ptr) * _works_a_tile(SHAPE)
    whole_turns = works // gl.num_programs(0)
    return whole_turns + (work_number(whole_turns, gl.num_programs(0)) < works).to(gl.int32)


@gluon.jit
def _work(tiles_ptr: gl.tensor, turn: gl.tensor, SHAPE: gl.constexpr) -> _Work:
    number = work_number(turn, gl.num_programs(0))
    tile_at = tiles_ptr + 3 * (number // _works_a_tile(SHAPE))
    first_channel_tile = number % _works_a_tile(SHAPE) * _GROUPS
    return _Work(gl.load(tile_at), gl.load(tile_at + 1), gl.load(tile_at + 2), first_channel_tile)


@gluon.jit
def _fetch_weights(
    words: Copied, scales: Copied, tiles_ptr: gl.tensor, tile_count_ptr: gl.tensor, rings: _Rings,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """Both sources have four lines for each of the weights' tiles."""
    LINES: gl.constexpr = SHAPE.depth // 16
    BYTES: gl.constexpr = _GROUPS * (words.block_type.nbytes + scales.block_type.nbytes)
    slot = gl.to_tensor(0)
    # Each slot starts empty, and a wait for the phase before the first ends at once.
    phase = gl.to_tensor(1)
    for turn in range(_turns(tile_count_ptr, SHAPE)):
        work = _work(tiles_ptr, turn, SHAPE)
        first_line = (work.expert * ((SHAPE.channels + 63) // 64) + work.first_channel_tile) * LINES
        for line in range(first_line, first_line + LINES, _STAGE_DEPTH // 16):
            mbarrier.wait(rings.emptied.index(slot), phase)
            filled = rings.filled.index(slot)
            mbarrier.expect(filled, BYTES)
            for group in gl.static_range(_GROUPS):
                at = [line + group * LINES, 0]
                own = slot * _GROUPS + group
                tma.async_copy_global_to_shared(words, at, filled, rings.words.index(own))
                tma.async_copy_global_to_shared(scales, at, filled, rings.scales.index(own))
            slot, phase = advance(slot, phase, SHAPE.stages)


@gluon.jit
def _fetch_tokens(
    x: Copied, tiles_ptr: gl.tensor, tile_count_ptr: gl.tensor, rings: _Rings, SHAPE: gl.constexpr
) -> None:
    """A copy may run on into the next tile's rows. Their results are never stored."""
    TOKENS: gl.constexpr = x.block_type.shape[0]
    PANEL_DEPTH: gl.constexpr = x.block_type.shape[1]
    PANELS: gl.constexpr = _STAGE_DEPTH // PANEL_DEPTH
    slot = gl.to_tensor(0)
    phase = gl.to_tensor(1)
    for turn in range(_turns(tile_count_ptr, SHAPE)):
        work = _work(tiles_ptr, turn, SHAPE)
        for copies in gl.static_range(1, rings.x.shape[1] // TOKENS + 1):
            if (work.rows + TOKENS - 1) // TOKENS == copies:
                for depth in range(0, SHAPE.depth, _STAGE_DEPTH):
                    mbarrier.wait(rings.emptied.index(slot), phase)
                    filled = rings.filled.index(slot)
                    mbarrier.expect(filled, copies * PANELS * x.block_type.nbytes)
                    for copy in gl.static_range(copies):
                        for panel in gl.static_range(PANELS):
                            at = [work.first_row + copy * TOKENS, depth + panel * PANEL_DEPTH]
                            into = rings.x.index(slot * PANELS + panel).slice(copy * TOKENS, TOKENS)
                            tma.async_copy_global_to_shared(x, at, filled, into)
                    slot, phase = advance(slot, phase, SHAPE.stages)


@gluon.constexpr_function
def _product_count(width: int) -> int:
    return width.bit_count()


@gluon.constexpr_function
def _product_tokens(width: int, product: int) -> int:
    return [tokens for tokens in (128, 64, 32, 16) if width & tokens][product]


@gluon.constexpr_function
def _product_start(width: int, product: int) -> int:
    return sum(_product_tokens(width, earlier) for earlier in range(product))


@gluon.constexpr_function
def _product_layout(width: int, product: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    instruction = [16, _product_tokens(width, product), 256 // dtype.primitive_bitwidth]
    return gl.NVMMADistributedLayout([3, 0], [4, 1], instruction)


@gluon.jit
def _read(rings: _Rings, own: gl.tensor, STEP: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each thread's words of one tile, and their scales, which four threads share."""
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    THREADS: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 8, 4], [4, 1, 1], [2, 1, 0])
    words = rings.words.index(own).slice(4 * STEP, 4).load(WORDS).reshape(4, 32, 4)
    scales = rings.scales.index(own).slice(4 * STEP, 4).load(gl.SliceLayout(2, THREADS))
    scales = scale_of_each_word(scales[:, :, None].broadcast_to(4, 8, 4).reshape(4, 32))
    return words, gl.convert_layout(scales, words.type.layout, assert_trivial=True)


@gluon.jit
def _start_products(
    totals: gl.tuple, weights: gl.tensor, x: Shared, WIDTH: gl.constexpr
) -> gl.tuple:
    started: gl.tuple = ()
    for product in gl.static_range(_product_count(WIDTH)):
        left = gl.convert_layout(
            weights,
            gl.DotOperandLayout(
                0, _product_layout(WIDTH, product, x.dtype), 32 // x.dtype.primitive_bitwidth
            ),
            assert_trivial=True,
        )
        right = x.slice(_product_start(WIDTH, product), _product_tokens(WIDTH, product))
        total = hopper.warpgroup_mma(left, right.permute((1, 0)), totals[product], is_async=True)
        started += (total,)
    return started


@gluon.jit
def _multiply_stage(
    totals: gl.tuple, rings: _Rings, slot: gl.tensor, phase: gl.tensor, GROUP: gl.constexpr,
    STEPS: gl.constexpr, WIDTH: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """No product is in flight when this returns, so the next stage may reuse every register."""
    mbarrier.wait(rings.filled.index(slot), phase)
    tiles: gl.tuple = ()
    for step in gl.static_range(STEPS):
        tiles += (_read(rings, slot * _GROUPS + GROUP, step),)
    for step in gl.static_range(STEPS):
        if rings.x.dtype == gl.bfloat16:
            x = rings.x.index(2 * slot + step)
        else:
            x = rings.x.index(slot).slice(64 * step, 64, dim=1)
        words, scales = tiles[step]
        totals = _start_products(totals, widen(words, scales, x.dtype, True), x, WIDTH)
    finished = hopper.warpgroup_mma_wait(0, totals)
    mbarrier.arrive(rings.emptied.index(slot))
    return (finished,) if len(totals) == 1 else finished


@gluon.jit
def _multiply_tile(
    work: _Work, epilogue: Epilogue, rings: _Rings, slot: gl.tensor, phase: gl.tensor,
    GROUP: gl.constexpr, WIDTH: gl.constexpr, SHAPE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Returns the slot and the phase after its last stage."""
    channel_tile = work.first_channel_tile + GROUP
    totals: gl.tuple = ()
    terms: gl.tuple = ()
    for product in gl.static_range(_product_count(WIDTH)):
        zeros = gl.full(
            [64, _product_tokens(WIDTH, product)], 0, gl.float32,
            _product_layout(WIDTH, product, rings.x.dtype),
        )  # fmt: skip
        totals += (zeros,)
        # These come from far memory, so they are asked for long before their use.
        channel = channel_tile * 64 + gl.arange(0, 64)
        terms += (channel_terms(epilogue, work.expert, channel, SHAPE.channels),)

    for _ in range(SHAPE.depth // _STAGE_DEPTH):
        totals = _multiply_stage(totals, rings, slot, phase, GROUP, 2, WIDTH)
        slot, phase = advance(slot, phase, SHAPE.stages)
    if SHAPE.depth % _STAGE_DEPTH:
        totals = _multiply_stage(totals, rings, slot, phase, GROUP, 1, WIDTH)
        slot, phase = advance(slot, phase, SHAPE.stages)

    end_row = work.first_row + work.rows
    for product in gl.static_range(_product_count(WIDTH)):
        first_row = work.first_row + _product_start(WIDTH, product)
        row = first_row + gl.arange(0, _product_tokens(WIDTH, product))
        out = finish(totals[product], terms[product], epilogue, row, end_row, SHAPE.swiglu, True)
        out = gl.convert_layout(out, row_layout(out.shape[1], out.dtype))
        row = first_row + gl.arange(0, out.shape[0], gl.SliceLayout(1, out.type.layout))
        column = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))
        column += channel_tile * out.shape[1]
        store(out, epilogue, row, end_row, column, SHAPE.out_width, SHAPE.out_stride)
    return slot, phase


@gluon.jit
def _multiply(
    tiles_ptr: gl.tensor, tile_count_ptr: gl.tensor, epilogue: Epilogue, rings: _Rings,
    GROUP: gl.constexpr, SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    slot = gl.to_tensor(0)
    phase = gl.to_tensor(0)
    for turn in range(_turns(tile_count_ptr, SHAPE)):
        work = _work(tiles_ptr, turn, SHAPE)
        for index in gl.static_range(1, len(_WIDTHS)):
            if (work.rows > _WIDTHS[index - 1]) & (work.rows <= _WIDTHS[index]):
                slot, phase = _multiply_tile(
                    work, epilogue, rings, slot, phase, GROUP, _WIDTHS[index], SHAPE
                )


@gluon.jit
def _expert_matmul(
    x: Copied, words: Copied, scales: Copied, tiles_ptr: gl.tensor, tile_count_ptr: gl.tensor,
    epilogue: Epilogue, SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    PANELS: gl.constexpr = _STAGE_DEPTH // x.block_type.shape[1]
    rings = _Rings(
        ring(x, SHAPE.stages * PANELS, _TILE_TOKENS),
        ring(words, SHAPE.stages * _GROUPS, words.block_type.shape[0]),
        ring(scales, SHAPE.stages * _GROUPS, scales.block_type.shape[0]),
        barriers(SHAPE.stages, 2),
        barriers(SHAPE.stages, _GROUPS),
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (tiles_ptr, tile_count_ptr, epilogue, rings, 0, SHAPE)),
            (_multiply, (tiles_ptr, tile_count_ptr, epilogue, rings, 1, SHAPE)),
            (_multiply, (tiles_ptr, tile_count_ptr, epilogue, rings, 2, SHAPE)),
            (_fetch_weights, (words, scales, tiles_ptr, tile_count_ptr, rings, SHAPE)),
            (_fetch_tokens, (x, tiles_ptr, tile_count_ptr, rings, SHAPE)),
        ],
        worker_num_warps=[4, 4, 1, 1],
        worker_num_regs=[160, 160, 32, 32],
    )


def expert_matmul(
    x: torch.Tensor, weights: PackedWeights, routed: Routed, epilogue: Epilogue, swiglu: bool
) -> None:
    out = epilogue.out
    stages = _STAGES[x.itemsize]
    _expert_matmul[(device.processors(x.device),)](
        copied(x, [_COPIED_TOKENS, SWIZZLE_BYTES // x.itemsize], SWIZZLE_BYTES),
        copied(weights.words.view(-1, 128), [8, 128]),
        copied(weights.scales.view(-1, 8), [8, 8]),
        routed.tiles,
        routed.tile_count,
        epilogue,
        _Shape(weights.rows, weights.depth, out.shape[1], out.stride(0), swiglu, stages),
        num_warps=4,
        # The mean over all the warps, before those that fetch give most of theirs up.
        maxnreg=128,
    )
