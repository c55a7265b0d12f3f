"""Causal paged attention for prompts and their chunks, over an FP8 cache."""

# mypy: allow-untyped-decorators

import numpy as np
import numpy.typing as npt
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.kernels.decode_attention import LOG2_E
from harness.kernels.rowwise import load_rotated, to_output

# A tile's rows hold every head of a group, which share their K and V. Two such programs fit on a
# Hopper processor.
_ROWS = 64
_CONTEXT_TOKENS = 64


def tile_tokens(group: int) -> int:
    return max(1, _ROWS // int(triton.next_power_of_2(group)))


def plan_tiles(
    query_starts: npt.NDArray[np.int32], first: int, group: int
) -> tuple[npt.NDArray[np.int32], int]:
    """(sequence, first token) of each tile from sequence `first` on, and the number of pairs.

    Hopper's kernel takes two neighbouring tiles at once, so the first tiles of all pairs come first.
    Then the latest tokens lead: they see more context, so this starts the slow tiles early.
    """
    tokens = tile_tokens(group)
    counts = -(-np.diff(query_starts[first:]) // tokens)
    sequence = np.repeat(np.arange(first, len(query_starts) - 1), counts)
    within = np.arange(len(sequence)) - np.repeat(np.cumsum(counts) - counts, counts)
    tiles = np.stack([sequence, query_starts[sequence] + within * tokens], axis=1)
    is_second = within % 2 == 1
    ordered = tiles[np.lexsort((-within, is_second))]
    return np.ascontiguousarray(ordered, dtype=np.int32), int(np.count_nonzero(~is_second))


@triton.jit
def _fold(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, last: tl.tensor, own: tl.tensor, peak: tl.tensor,
    total: tl.tensor, out: tl.tensor, score_scale: tl.tensor, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Take some more of the context into the running softmax.

    Counted from this tile's first token, each row sees up to `last`, and is itself at `own`.
    """
    scores = tl.dot(q, tl.trans(k.to(tl.float16)))
    token = tl.arange(0, k.shape[0])[None, :]
    visible = token <= last
    if WINDOW:
        visible &= token > own - WINDOW
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * score_scale)
    fade = tl.exp2(peak - new_peak)
    p = tl.exp2(scores * score_scale - new_peak[:, None])
    return (
        new_peak,
        total * fade + tl.sum(p, 1),
        tl.dot(p.to(tl.float16), v.to(tl.float16), out * fade[:, None]),
    )


@triton.jit
def _prefill(
    q_ptr: tl.tensor, angles_ptr: tl.tensor, fresh: tl.tensor, cache_ptr: tl.tensor, table_ptr: tl.tensor,
    lengths_ptr: tl.tensor, starts_ptr: tl.tensor, tiles_ptr: tl.tensor, count_ptr: tl.tensor,
    sinks_ptr: tl.tensor, out_ptr: tl.tensor,
    score_scale: tl.tensor, out_scale: tl.tensor, q_stride: tl.tensor, table_stride: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, TILE: tl.constexpr, WINDOW: tl.constexpr, COPY_ENGINE: tl.constexpr,
) -> None:  # fmt: skip
    works = tl.num_programs(0) if count_ptr is None else tl.load(count_ptr) * KV_HEADS
    for work in range(tl.program_id(0), works, tl.num_programs(0)):
        kv_head = work % KV_HEADS
        sequence = tl.load(tiles_ptr + work // KV_HEADS * 2)
        first_row = tl.load(tiles_ptr + work // KV_HEADS * 2 + 1)
        start_row, end_row = tl.load(starts_ptr + sequence), tl.load(starts_ptr + sequence + 1)
        past = tl.load(lengths_ptr + sequence) - (end_row - start_row)
        seen_row = tl.minimum(end_row, first_row + QUERIES)

        index = tl.arange(0, QUERIES * SLOTS)[:, None]
        row = first_row + index // SLOTS
        head = kv_head * GROUP + index % SLOTS
        real = (row < end_row) & (index % SLOTS < GROUP)
        channel = tl.arange(0, DIM)[None, :]
        position = past + tl.minimum(row, end_row - 1) - start_row
        q_at = q_ptr + row * q_stride + head * DIM
        if angles_ptr is None:
            q = tl.load(q_at + channel, mask=real, other=0.0).to(tl.float16)
        else:
            q = load_rotated(q_at, angles_ptr + position * DIM, channel, real, DIM).to(tl.float16)

        peak = tl.full([QUERIES * SLOTS], -1e30, tl.float32)
        total = tl.zeros([QUERIES * SLOTS], tl.float32)
        out = tl.zeros([QUERIES * SLOTS, DIM], tl.float32)
        if sinks_ptr is not None:
            # A sink is a token of a fixed score and no value.
            sink = tl.load(sinks_ptr + head, mask=index % SLOTS < GROUP, other=0.0)
            peak = sink.to(tl.float32).reshape(QUERIES * SLOTS) * LOG2_E
            total += 1
        # The first position that any row sees.
        oldest = tl.maximum(past + first_row - start_row - WINDOW + 1, 0) if WINDOW else 0
        if fresh is not None:
            # A tile may run on into the next sequence's tokens. They are finite, so a weight of zero drops them.
            for start in range(start_row + tl.maximum(oldest - past, 0), seen_row, TILE):
                if COPY_ENGINE:
                    k = fresh.load([start, 2 * kv_head * DIM])
                    v = fresh.load([start, (2 * kv_head + 1) * DIM])
                else:
                    other = tl.minimum(start + tl.arange(0, TILE), seen_row - 1)[:, None]
                    fresh_at = fresh + (other * KV_HEADS + kv_head) * (2 * DIM) + channel
                    k, v = tl.load(fresh_at), tl.load(fresh_at + DIM)
                own = row - start
                peak, total, out = _fold(q, k, v, own, own, peak, total, out, score_scale, WINDOW)
        cached = past + seen_row - start_row if fresh is None else past
        if cached > oldest:  # spares most tiles the start of the loop's pipeline
            for start in range(oldest // TILE * TILE, cached, TILE):
                token = tl.minimum(start + tl.arange(0, TILE), cached - 1)
                if WINDOW:  # vLLM has freed the pages before it
                    token = tl.maximum(token, oldest)
                pages_at = table_ptr + sequence * table_stride
                page = tl.load(pages_at + (start if PAGE >= TILE else token) // PAGE)
                entry = ((page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + token % PAGE) * (2 * DIM)
                k_at = cache_ptr + entry[:, None] + channel
                last = tl.minimum(position, cached - 1) - start
                peak, total, out = _fold(
                    q, tl.load(k_at), tl.load(k_at + DIM), last, position - start, peak, total, out,
                    score_scale, WINDOW,
                )  # fmt: skip

        out = to_output(out * (out_scale / total)[:, None], out_ptr.dtype.element_ty)
        tl.store(out_ptr + (row * KV_HEADS * GROUP + head) * DIM + channel, out, mask=real)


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
    fresh: torch.Tensor | None = None,
    tile_count: torch.Tensor | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    """Attend for the tokens in `tiles` (from `plan_tiles`); the rest is as in `decode_attention`.

    `fresh`, from `rope_and_cache`, spares widening this step's own K and V again for each tile.
    With `tile_count`, only so many tiles hold, and the launch is the same however many that is.
    """
    _, kv_heads, page, width = cache.shape
    dim = width // 2
    group = out.shape[1] // dim // kv_heads
    tokens = tile_tokens(group)
    launched = len(tiles) if tile_count is None else triton.cdiv(len(out), tokens)
    copy_engine = fresh is not None and not torch.version.hip
    if copy_engine:
        fresh = TensorDescriptor.from_tensor(fresh, [_CONTEXT_TOKENS, dim])
    _prefill[(launched * kv_heads,)](
        q, angles, fresh, cache, block_table, lengths, query_starts, tiles, tile_count, sinks, out,
        score_scale * LOG2_E.value, out_scale, q.stride(0), block_table.stride(0), kv_heads, group,
        triton.next_power_of_2(group), dim, page, tokens, _CONTEXT_TOKENS, window, copy_engine,
    )  # fmt: skip
