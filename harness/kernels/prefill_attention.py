"""Causal paged attention for prompts and their chunks, over an FP8 cache."""

# mypy: allow-untyped-decorators

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
import triton
import triton.language as tl

from harness.kernels.fp8 import to_output
from harness.kernels.rowwise import load_rotated


@dataclass(frozen=True)
class PrefillTiling:
    rows: int = 64
    tokens: int = 64
    warps: int = 4
    stages: int = 3

    def queries(self, group: int) -> int:
        """Query tokens in a tile: its rows hold every head of a group, which share their K and V."""
        return max(1, self.rows // int(triton.next_power_of_2(group)))


TILING = PrefillTiling()


def plan_tiles(query_starts: npt.NDArray[np.int32], first: int, queries: int) -> npt.NDArray[np.int32]:
    """(sequence, first query row) of each tile from sequence `first` on, the latest rows first.

    Later rows see more tokens, so this starts the slow tiles early.
    """
    counts = -(-np.diff(query_starts[first:]) // queries)
    sequence = np.repeat(np.arange(first, len(query_starts) - 1), counts)
    within = np.arange(len(sequence)) - np.repeat(np.cumsum(counts) - counts, counts)
    tiles = np.stack([sequence, query_starts[sequence] + within * queries], axis=1)
    return np.ascontiguousarray(tiles[np.argsort(-within, kind="stable")], dtype=np.int32)


@triton.jit
def _attend_tile(
    work: tl.tensor, q_ptr: tl.tensor, angles_ptr: tl.tensor, cache_ptr: tl.tensor, table_ptr: tl.tensor,
    lengths_ptr: tl.tensor, starts_ptr: tl.tensor, tiles_ptr: tl.tensor, out_ptr: tl.tensor, score_scale: tl.tensor,
    out_scale: tl.tensor, q_stride: tl.tensor, table_stride: tl.tensor, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = work % KV_HEADS
    tile = work // KV_HEADS
    sequence = tl.load(tiles_ptr + 2 * tile)
    first_row = tl.load(tiles_ptr + 2 * tile + 1)
    end_row = tl.load(starts_ptr + sequence + 1)
    length = tl.load(lengths_ptr + sequence)

    index = tl.arange(0, QUERIES * SLOTS)
    row = first_row + index // SLOTS
    head = kv_head * GROUP + index % SLOTS
    real = ((row < end_row) & (index % SLOTS < GROUP))[:, None]
    channel = tl.arange(0, DIM)[None, :]
    position = tl.minimum(length - end_row + row, length - 1)
    q_at = q_ptr + (row * q_stride + head * DIM)[:, None]
    if angles_ptr is None:
        q = tl.load(q_at + channel, mask=real, other=0.0).to(tl.float16)
    else:
        q = load_rotated(q_at, angles_ptr + position[:, None] * DIM, channel, real, DIM).to(tl.float16)
    end = tl.minimum(length, length - end_row + first_row + QUERIES)

    peak = tl.full([QUERIES * SLOTS], -1e30, tl.float32)
    total = tl.zeros([QUERIES * SLOTS], tl.float32)
    out = tl.zeros([QUERIES * SLOTS, DIM], tl.float32)
    for start in range(0, end, TILE):
        token = start + tl.arange(0, TILE)
        live = token < end
        page = tl.load(table_ptr + sequence * table_stride + token // PAGE, mask=live, other=0)
        entry = ((page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + token % PAGE) * (2 * DIM)
        at = cache_ptr + entry[:, None] + channel
        k = tl.load(at, mask=live[:, None], other=0.0).to(tl.float16)
        v = tl.load(at + DIM, mask=live[:, None], other=0.0).to(tl.float16)

        scores = tl.where(token[None, :] <= position[:, None], tl.dot(q, tl.trans(k)), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * score_scale)
        fade = tl.exp2(peak - new_peak)
        p = tl.exp2(scores * score_scale - new_peak[:, None])
        total = total * fade + tl.sum(p, 1)
        peak = new_peak
        out = tl.dot(p.to(tl.float16), v, out * fade[:, None])

    out = to_output(out * (out_scale / total)[:, None], out_ptr.dtype.element_ty)
    tl.store(out_ptr + ((row * KV_HEADS * GROUP + head) * DIM)[:, None] + channel, out, mask=real)


@triton.jit
def _prefill(
    q_ptr: tl.tensor, angles_ptr: tl.tensor, cache_ptr: tl.tensor, table_ptr: tl.tensor, lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor, tiles_ptr: tl.tensor, count_ptr: tl.tensor, out_ptr: tl.tensor, score_scale: tl.tensor,
    out_scale: tl.tensor, q_stride: tl.tensor, table_stride: tl.tensor, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    works = tl.num_programs(0) if count_ptr is None else tl.load(count_ptr) * KV_HEADS
    for work in range(tl.program_id(0), works, tl.num_programs(0)):
        _attend_tile(
            work, q_ptr, angles_ptr, cache_ptr, table_ptr, lengths_ptr, starts_ptr, tiles_ptr, out_ptr,
            score_scale, out_scale, q_stride, table_stride, KV_HEADS, GROUP, SLOTS, DIM, PAGE, QUERIES, TILE,
        )  # fmt: skip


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
    angles: torch.Tensor | None = None,
    tiling: PrefillTiling = TILING,
    tile_count: torch.Tensor | None = None,
) -> None:
    """Attend for the tokens in `tiles` (from `plan_tiles`); the rest is as in `decode_attention`.

    With `tile_count`, only so many tiles hold, and the launch is the same however many that is.
    """
    _, kv_heads, page, width = cache.shape
    dim = width // 2
    group = out.shape[1] // dim // kv_heads
    launched = tiles.shape[0] if tile_count is None else triton.cdiv(out.shape[0], tiling.queries(group))
    _prefill[(launched * kv_heads,)](
        q, angles, cache, block_table, lengths, query_starts, tiles, tile_count, out,
        score_scale * math.log2(math.e), out_scale, q.stride(0), block_table.stride(0),
        kv_heads, group, triton.next_power_of_2(group), dim, page, tiling.queries(group), tiling.tokens,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
