"""Causal attention for prompts and their chunks on Hopper, without a window.

A tile here is a pair of the portable kernel's, which halves the reads of K and V from L2. Each
program lives for the whole launch. One group of warps fetches, and two each attend for half of a
tile's heads. Only some of the processors are taken, so that decodes keep memory busy on the rest.

The interpreter cannot run Gluon, so the check at start-up is this kernel's test.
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
from harness.kernels.decode_attention import LOG2_E
from harness.kernels.rings import (
    SWIZZLE_BYTES,
    Copied,
    Shared,
    advance,
    barriers,
    copied,
    meet,
    ring,
)
from harness.kernels.rowwise import to_output
from harness.kernels.warp_groups import row_layout, work_number

# Of one group of warps. A row is one head of one token, and a head's tokens are together.
_ROWS = gl.constexpr(64)
_HALVES = gl.constexpr(2)
# The groups of heads and the head sizes that have run on a GPU: Llama's 8B and 70B, and gpt-oss.
SHAPES = ((4, 128), (8, 128), (8, 64))
# Tokens of context in a stage, by head size. Were the two equal, Q and the softmax's weights would
# have one shape, and ptxas then may give both the same registers while Q is still needed.
_CONTEXT_TOKENS = {128: 64, 64: 128}
_RING_BYTES = 128 * 1024
# What a decode weighs against a tile, when the processors are shared out. From 0.3 on, the decodes
# of an Offline step end first and wait for its prompts.
_DECODE_WEIGHT = 0.1


@dataclass(frozen=True)
class _Shape:
    kv_heads: int
    group: int
    dim: int
    page_tokens: int
    query_tokens: int
    context_tokens: int
    stages: int


class _Batch(NamedTuple):
    tiles: gl.tensor
    query_starts: gl.tensor
    lengths: gl.tensor
    programs: gl.tensor
    turns: gl.tensor


class _Pages(NamedTuple):
    cache: gl.tensor
    table: gl.tensor
    table_stride: gl.tensor


class _Ring(NamedTuple):
    slots: Shared
    filled: Shared
    emptied: Shared


class _Rings(NamedTuple):
    """The angles come and go with Q."""

    q: _Ring
    angles: Shared
    k: _Ring
    v: _Ring


class _Work(NamedTuple):
    """One tile for one KV head. Its context is some stages from the cache, then some of this step."""

    sequence: gl.tensor
    kv_head: gl.tensor
    first_row: gl.tensor
    start_row: gl.tensor
    end_row: gl.tensor
    past_tokens: gl.tensor
    cached_stages: gl.tensor
    stages: gl.tensor


class _Softmax(NamedTuple):
    peak: gl.tensor
    total: gl.tensor
    # By how much the latest stage's peak shrinks what was summed before it.
    fade: gl.tensor


@gluon.jit
def _work(batch: _Batch, turn: gl.tensor, SHAPE: gl.constexpr) -> _Work:
    number = work_number(turn, batch.programs)
    tile_at = batch.tiles + 2 * (number // SHAPE.kv_heads)
    sequence = gl.load(tile_at)
    first_row = gl.load(tile_at + 1)
    start_row = gl.load(batch.query_starts + sequence)
    end_row = gl.load(batch.query_starts + sequence + 1)
    past_tokens = gl.load(batch.lengths + sequence) - (end_row - start_row)
    cached_stages = gl.cdiv(past_tokens, SHAPE.context_tokens)
    fresh_tokens = gl.minimum(end_row, first_row + SHAPE.query_tokens) - start_row
    stages = cached_stages + gl.cdiv(fresh_tokens, SHAPE.context_tokens)
    kv_head = number % SHAPE.kv_heads
    return _Work(
        sequence, kv_head, first_row, start_row, end_row, past_tokens, cached_stages, stages
    )


@gluon.constexpr_function
def _product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _fetch_queries(
    q: Copied, angles: Copied, rings: _Rings, work: _Work, SHAPE: gl.constexpr
) -> None:
    """The angles are copied once for each head of a half, so that they line up with its rows."""
    TOKENS: gl.constexpr = SHAPE.query_tokens
    HEADS: gl.constexpr = SHAPE.group // _HALVES
    filled = rings.q.filled.index(0)
    mbarrier.expect(filled, HEADS * (_HALVES * q.block_type.nbytes + angles.block_type.nbytes))
    position = work.past_tokens + work.first_row - work.start_row
    for head in gl.static_range(HEADS):
        into = rings.angles.index(0).slice(head * TOKENS, TOKENS)
        tma.async_copy_global_to_shared(angles, [position, 0], filled, into)
        for half in gl.static_range(_HALVES):
            column = (work.kv_head * SHAPE.group + half * HEADS + head) * SHAPE.dim
            into = rings.q.slots.index(half).slice(head * TOKENS, TOKENS)
            tma.async_copy_global_to_shared(q, [work.first_row, column], filled, into)


@gluon.jit
def _cached_entries(pages: _Pages, work: _Work, stage: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """Where K is. The last token stands for those after it, whose entries may hold anything."""
    LAYOUT: gl.constexpr = row_layout(SHAPE.dim, gl.float16)  # as they are stored, once widened
    token = stage * SHAPE.context_tokens
    token += gl.arange(0, SHAPE.context_tokens, gl.SliceLayout(1, LAYOUT))
    token = gl.minimum(token, work.past_tokens - 1).to(gl.uint32)
    page = gl.load(pages.table + work.sequence * pages.table_stride + token // SHAPE.page_tokens)
    entry = (page * SHAPE.kv_heads + work.kv_head) * SHAPE.page_tokens + token % SHAPE.page_tokens
    channel = gl.arange(0, SHAPE.dim, gl.SliceLayout(0, LAYOUT))
    return pages.cache + entry.to(gl.int64)[:, None] * (2 * SHAPE.dim) + channel[None, :]


@gluon.jit
def _widen_into(into: _Ring, slot: gl.tensor, phase: gl.tensor, values: gl.tensor) -> None:
    mbarrier.wait(into.emptied.index(slot), phase)
    into.slots.index(slot).store(values.to(gl.float16))
    hopper.fence_async_shared()
    meet()
    mbarrier.arrive(into.filled.index(slot))


@gluon.jit
def _copy_into(
    into: _Ring, slot: gl.tensor, phase: gl.tensor, fresh: Copied, row: gl.tensor, column: gl.tensor
) -> None:
    mbarrier.wait(into.emptied.index(slot), phase)
    filled = into.filled.index(slot)
    mbarrier.expect(filled, fresh.block_type.nbytes)
    tma.async_copy_global_to_shared(fresh, [row, column], filled, into.slots.index(slot))


@gluon.jit
def _fetch(
    q: Copied, angles: Copied, fresh: Copied, pages: _Pages, batch: _Batch, rings: _Rings,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    slot = gl.to_tensor(0)
    # Each slot starts empty, and a wait for the phase before the first ends at once.
    phase = gl.to_tensor(1)
    for turn in range(batch.turns):
        work = _work(batch, turn, SHAPE)
        mbarrier.wait(rings.q.emptied.index(0), (turn + 1) % 2)
        _fetch_queries(q, angles, rings, work, SHAPE)
        for stage in range(work.cached_stages):
            k_at = _cached_entries(pages, work, stage, SHAPE)
            k = gl.load(k_at)
            v = gl.load(k_at + SHAPE.dim)
            _widen_into(rings.k, slot, phase, k)
            _widen_into(rings.v, slot, phase, v)
            slot, phase = advance(slot, phase, SHAPE.stages)
        # A copy may run on into the next sequence. That is finite, so a weight of zero drops it.
        for stage in range(work.stages - work.cached_stages):
            row = work.start_row + stage * SHAPE.context_tokens
            column = 2 * work.kv_head * SHAPE.dim
            _copy_into(rings.k, slot, phase, fresh, row, column)
            _copy_into(rings.v, slot, phase, fresh, row, column + SHAPE.dim)
            slot, phase = advance(slot, phase, SHAPE.stages)


@gluon.jit
def _halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    left, right = x.to(gl.float32).reshape(_ROWS, 2, x.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@gluon.jit
def _rotated_queries(rings: _Rings, HALF: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _product_layout(SHAPE.context_tokens), 2)
    first, second = _halves(rings.q.slots.index(HALF).load(LAYOUT))
    cos, sin = _halves(rings.angles.index(0).load(LAYOUT))
    q = gl.join(first * cos - second * sin, second * cos + first * sin)
    q = q.permute(0, 2, 1).reshape(_ROWS, SHAPE.dim).to(gl.float16)
    return gl.convert_layout(q, LAYOUT, assert_trivial=True)


@gluon.jit
def _start_scores(
    q: gl.tensor, k: _Ring, slot: gl.tensor, phase: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    mbarrier.wait(k.filled.index(slot), phase)
    TOKENS: gl.constexpr = SHAPE.context_tokens
    unused = gl.full([_ROWS, TOKENS], 0, gl.float32, _product_layout(TOKENS))
    keys = k.slots.index(slot).permute((1, 0))
    return hopper.warpgroup_mma(q, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_sum(
    weights: gl.tensor, out: gl.tensor, fade: gl.tensor, v: _Ring, slot: gl.tensor, phase: gl.tensor
) -> gl.tensor:
    fade = gl.convert_layout(fade, gl.SliceLayout(1, out.type.layout), assert_trivial=True)
    out = out * fade[:, None]
    mbarrier.wait(v.filled.index(slot), phase)
    return hopper.warpgroup_mma(weights, v.slots.index(slot), out, is_async=True)


@gluon.jit
def _weigh(
    scores: gl.tensor, softmax: _Softmax, work: _Work, stage: gl.tensor, score_scale: gl.tensor,
    SHAPE: gl.constexpr,
) -> tuple[gl.tensor, _Softmax]:  # fmt: skip
    """Only the last stage of the cache and the last of the step hold tokens that a row must not see."""
    TOKENS: gl.constexpr = SHAPE.context_tokens
    is_cached = stage < work.cached_stages
    if (stage == work.cached_stages - 1) | (stage == work.stages - 1):
        own = gl.arange(0, _ROWS, gl.SliceLayout(1, scores.type.layout)) % SHAPE.query_tokens
        own += work.first_row - work.start_row - (stage - work.cached_stages) * TOKENS
        last = gl.where(is_cached, work.past_tokens - 1 - stage * TOKENS, own)
        token = gl.arange(0, TOKENS, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(token[None, :] <= last[:, None], scores, float("-inf"))
    peak = gl.maximum(softmax.peak, gl.max(scores, 1) * score_scale)
    fade = gl.exp2(softmax.peak - peak)
    weights = gl.exp2(scores * score_scale - peak[:, None])
    return weights, _Softmax(peak, softmax.total * fade + gl.sum(weights, 1), fade)


@gluon.jit
def _as_operand(weights: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _product_layout(SHAPE.dim), 2)
    return gl.convert_layout(weights.to(gl.float16), LAYOUT, assert_trivial=True)


@gluon.jit
def _head(work: _Work, LAYOUT: gl.constexpr, HALF: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    first_head = work.kv_head * SHAPE.group + HALF * (SHAPE.group // _HALVES)
    return first_head + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT)) // SHAPE.query_tokens


@gluon.jit
def _first_softmax(
    sinks_ptr: gl.tensor, work: _Work, HALF: gl.constexpr, SHAPE: gl.constexpr
) -> _Softmax:
    LAYOUT: gl.constexpr = _product_layout(SHAPE.context_tokens)
    zeros = gl.full([_ROWS], 0, gl.float32, gl.SliceLayout(1, LAYOUT))
    if sinks_ptr is None:
        softmax = _Softmax(zeros - 1e30, zeros, zeros)
    else:
        # A sink is a token of a fixed score and no value.
        sink = gl.load(sinks_ptr + _head(work, LAYOUT, HALF, SHAPE)).to(gl.float32)
        softmax = _Softmax(sink * LOG2_E, zeros + 1, zeros)
    return softmax


@gluon.jit
def _store(
    out: gl.tensor, out_ptr: gl.tensor, work: _Work, HALF: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = out_ptr.dtype.element_ty
    LAYOUT: gl.constexpr = row_layout(SHAPE.dim, DTYPE)
    out = gl.convert_layout(to_output(out, DTYPE), LAYOUT)
    row = work.first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT)) % SHAPE.query_tokens
    line = row * (SHAPE.kv_heads * SHAPE.group) + _head(work, LAYOUT, HALF, SHAPE)
    channel = gl.arange(0, SHAPE.dim, gl.SliceLayout(0, LAYOUT))
    at = out_ptr + line[:, None] * SHAPE.dim + channel[None, :]
    gl.store(at, out, mask=(row < work.end_row)[:, None])


@gluon.jit
def _attend(
    batch: _Batch, rings: _Rings, sinks_ptr: gl.tensor, out_ptr: gl.tensor, score_scale: gl.tensor,
    out_scale: gl.tensor, HALF: gl.constexpr, SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """One stage's softmax runs while the matrix unit sums the stage before."""
    slot = gl.to_tensor(0)
    phase = gl.to_tensor(0)
    for turn in range(batch.turns):
        work = _work(batch, turn, SHAPE)
        softmax = _first_softmax(sinks_ptr, work, HALF, SHAPE)
        out = gl.full([_ROWS, SHAPE.dim], 0, gl.float32, _product_layout(SHAPE.dim))
        mbarrier.wait(rings.q.filled.index(0), turn % 2)
        q = _rotated_queries(rings, HALF, SHAPE)

        started = _start_scores(q, rings.k, slot, phase, SHAPE)
        scores = hopper.warpgroup_mma_wait(0, (started,))
        mbarrier.arrive(rings.q.emptied.index(0))
        mbarrier.arrive(rings.k.emptied.index(slot))
        weights, softmax = _weigh(scores, softmax, work, gl.to_tensor(0), score_scale, SHAPE)
        operand = _as_operand(weights, SHAPE)

        for stage in range(1, work.stages):
            next_slot, next_phase = advance(slot, phase, SHAPE.stages)
            started = _start_scores(q, rings.k, next_slot, next_phase, SHAPE)
            summing = _start_sum(operand, out, softmax.fade, rings.v, slot, phase)
            scores = hopper.warpgroup_mma_wait(1, (started,))
            mbarrier.arrive(rings.k.emptied.index(next_slot))
            weights, softmax = _weigh(scores, softmax, work, stage, score_scale, SHAPE)
            # This ends at once, but its branch keeps ptxas from moving the next wait ahead of the softmax.
            mbarrier.wait(rings.v.filled.index(slot), phase)
            out, operand, weights = hopper.warpgroup_mma_wait(0, (summing, operand, weights))
            mbarrier.arrive(rings.v.emptied.index(slot))
            operand = _as_operand(weights, SHAPE)
            slot = next_slot
            phase = next_phase

        summing = _start_sum(operand, out, softmax.fade, rings.v, slot, phase)
        out, operand = hopper.warpgroup_mma_wait(0, (summing, operand))
        mbarrier.arrive(rings.v.emptied.index(slot))
        slot, phase = advance(slot, phase, SHAPE.stages)

        factor = out_scale / softmax.total
        factor = gl.convert_layout(factor, gl.SliceLayout(1, out.type.layout), assert_trivial=True)
        _store(out * factor[:, None], out_ptr, work, HALF, SHAPE)


@gluon.jit
def _programs(tiles_ptr: gl.tensor, tile_count: gl.tensor, decode_weight: gl.tensor) -> gl.tensor:
    """How many of the programs work. Decodes come first, so any prompt's number is about their count."""
    decodes = gl.load(tiles_ptr)
    share = (tile_count + 1) / (tile_count + 1 + decode_weight * decodes)
    return gl.minimum((share * gl.num_programs(0)).to(gl.int32) + 1, gl.num_programs(0))


@gluon.jit
def _ring(source: Copied, SLOTS: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr) -> _Ring:
    return _Ring(ring(source, SLOTS, ROWS), barriers(STAGES, 1), barriers(STAGES, _HALVES))


@gluon.jit
def _prefill(
    q: Copied, angles: Copied, fresh: Copied, pages: _Pages, lengths_ptr: gl.tensor,
    starts_ptr: gl.tensor, tiles_ptr: gl.tensor, tile_count_ptr: gl.tensor, sinks_ptr: gl.tensor,
    out_ptr: gl.tensor, score_scale: gl.tensor, out_scale: gl.tensor, decode_weight: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    tile_count = gl.load(tile_count_ptr)
    programs = _programs(tiles_ptr, tile_count, decode_weight)
    works = gl.where(gl.program_id(0) < programs, tile_count * SHAPE.kv_heads, 0)
    whole_turns = works // programs
    has_last_turn = (works > 0) & (work_number(whole_turns, programs) < works)
    turns = whole_turns + has_last_turn.to(gl.int32)
    batch = _Batch(tiles_ptr, starts_ptr, lengths_ptr, programs, turns)
    rings = _Rings(
        _ring(q, _HALVES, _ROWS, 1),
        ring(angles, 1, _ROWS),
        _ring(fresh, SHAPE.stages, SHAPE.context_tokens, SHAPE.stages),
        _ring(fresh, SHAPE.stages, SHAPE.context_tokens, SHAPE.stages),
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (batch, rings, sinks_ptr, out_ptr, score_scale, out_scale, 0, SHAPE)),
            (_attend, (batch, rings, sinks_ptr, out_ptr, score_scale, out_scale, 1, SHAPE)),
            (_fetch, (q, angles, fresh, pages, batch, rings, SHAPE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[208, 88],
    )


def _group_and_dim(cache: torch.Tensor, out: torch.Tensor) -> tuple[int, int]:
    _, kv_heads, _, width = cache.shape
    dim = width // 2
    return out.shape[1] // dim // kv_heads, dim


def takes(cache: torch.Tensor, out: torch.Tensor) -> bool:
    return _group_and_dim(cache, out) in SHAPES


def prefill_attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    query_starts: torch.Tensor,
    tiles: torch.Tensor,
    out: torch.Tensor,
    score_scale: float,
    out_scale: float,
    angles: torch.Tensor,
    fresh: torch.Tensor,
    pair_count: torch.Tensor,
    sinks: torch.Tensor | None,
) -> None:
    """`tiles` and `pair_count` are from `plan_tiles`. The rest is as in the portable kernel."""
    _, kv_heads, page_tokens, width = cache.shape
    group, dim = _group_and_dim(cache, out)
    query_tokens = _HALVES.value * _ROWS.value // group
    context_tokens = _CONTEXT_TOKENS[dim]
    stages = _RING_BYTES // (context_tokens * width * fresh.itemsize)
    _prefill[(device.processors(q.device),)](
        copied(q.flatten(1), [query_tokens, dim], SWIZZLE_BYTES),
        copied(angles, [query_tokens, dim], SWIZZLE_BYTES),
        copied(fresh, [context_tokens, dim], SWIZZLE_BYTES),
        _Pages(cache, block_table, block_table.stride(0)),
        lengths, query_starts, tiles, pair_count, sinks, out,
        score_scale * LOG2_E.value, out_scale, _DECODE_WEIGHT,
        _Shape(kv_heads, group, dim, page_tokens, query_tokens, context_tokens, stages),
        num_warps=4,
        # The mean over all the warps, before those that fetch give some of theirs up.
        maxnreg=168,
    )  # fmt: skip
