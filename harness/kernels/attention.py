"""One step's attention: which tokens decode, which prefill, and the kernel for each."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import torch

from harness.kernels import device
from harness.kernels import prefill_attention as prefill
from harness.kernels.decode_attention import decode_attention
from harness.kernels.rowwise import rope_and_cache


@dataclass(frozen=True)
class Step:
    """What every layer's attention shares. Sequences of one new token come first."""

    block_table: torch.Tensor
    query_starts: torch.Tensor
    lengths: torch.Tensor
    slots: torch.Tensor
    decode_lengths: torch.Tensor | None
    prefill_tiles: torch.Tensor | None
    prefill_pair_count: torch.Tensor | None
    prefill_tile_count: torch.Tensor | None = None


def plan_step(
    host_query_starts: npt.NDArray[np.int32],
    query_starts: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor,
    slots: torch.Tensor,
    group: int,
) -> Step:
    """Never waits for the GPU. A step without prefill only views its inputs, so a CUDA graph can hold it."""
    longer = np.flatnonzero(np.diff(host_query_starts) > 1)
    decodes = int(longer[0]) if len(longer) else len(host_query_starts) - 1
    tiles = None
    pair_count = None
    if len(longer):
        host_tiles, host_pair_count = prefill.plan_tiles(host_query_starts, decodes, group)
        pair_count = lengths.new_full((1,), host_pair_count)
        tiles = torch.from_numpy(host_tiles)
        if lengths.is_cuda:
            tiles = tiles.pin_memory().to(lengths.device, non_blocking=True)
    decode_lengths = lengths[:decodes] if decodes else None
    return Step(block_table, query_starts, lengths, slots, decode_lengths, tiles, pair_count)


class GraphBuffers:
    """Holds each step's plan at fixed addresses, so that one CUDA graph serves any mix of its token count."""

    def __init__(self, max_tokens: int, device: torch.device | str) -> None:
        # Neither sequences nor tiles can outnumber the tokens.
        self._decode_lengths = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self._tiles = torch.zeros((max_tokens, 2), dtype=torch.int32, device=device)
        self._tile_count = torch.zeros(1, dtype=torch.int32, device=device)
        self._pair_count = torch.zeros(1, dtype=torch.int32, device=device)

    def hold(self, step: Step) -> Step:
        """Every sequence then goes through the decode kernel. Prompts have no length there, so it passes them by."""
        decode_lengths = self._decode_lengths[: len(step.lengths)].zero_()
        if step.decode_lengths is not None:
            decode_lengths[: len(step.decode_lengths)] = step.decode_lengths
        if step.prefill_tiles is not None:
            self._tiles[: len(step.prefill_tiles)] = step.prefill_tiles
        self._tile_count.fill_(0 if step.prefill_tiles is None else len(step.prefill_tiles))
        if step.prefill_pair_count is None:
            self._pair_count.zero_()
        else:
            self._pair_count.copy_(step.prefill_pair_count)
        return replace(
            step,
            decode_lengths=decode_lengths,
            prefill_tiles=self._tiles,
            prefill_pair_count=self._pair_count,
            prefill_tile_count=self._tile_count,
        )


def cache_view(cache: torch.Tensor, fp8: torch.dtype) -> torch.Tensor:
    """Layers may share one allocation. Told a view's extent, Triton on AMD keeps its fast loads."""
    view = cache.view(fp8)
    view.ptr_range = functools.partial(int, view.numel())
    return view


def attend(
    q: torch.Tensor,
    cache: torch.Tensor,
    step: Step,
    out: torch.Tensor,
    score_scale: float,
    out_scale: float,
    angles: torch.Tensor | None = None,
    fresh: torch.Tensor | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    """The arguments are as in `decode_attention` and `prefill_attention`."""
    # Prefill waits on arithmetic and decode on memory, so they run side by side.
    side = None
    if step.prefill_tiles is not None:
        if side := device.side_stream(q.device):
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            attend_prompts(
                q, cache, step, out, score_scale, out_scale, angles, fresh, window, sinks
            )
    if step.decode_lengths is not None:
        decode_attention(
            q, cache, step.block_table, step.decode_lengths, out, score_scale, out_scale, angles,
            window, sinks,
        )  # fmt: skip
    if side:
        torch.cuda.current_stream().wait_stream(side)


def attend_prompts(
    q: torch.Tensor,
    cache: torch.Tensor,
    step: Step,
    out: torch.Tensor,
    score_scale: float,
    out_scale: float,
    angles: torch.Tensor | None,
    fresh: torch.Tensor | None,
    window: int | None,
    sinks: torch.Tensor | None,
) -> None:
    """Hopper's own kernel serves the fused layer where there is no window, and the portable one the rest."""
    assert step.prefill_tiles is not None
    assert step.prefill_pair_count is not None
    paged = (q, cache, step.block_table, step.lengths, step.query_starts, step.prefill_tiles)
    if device.is_hopper(q.device) and angles is not None and fresh is not None and not window:
        # Gluon is experimental, so no other GPU depends on it.
        from harness.kernels import prefill_attention_hopper as hopper

        if hopper.takes(cache, out):
            hopper.prefill_attention(
                *paged, out, score_scale, out_scale, angles, fresh, step.prefill_pair_count, sinks
            )
            return
    prefill.prefill_attention(
        *paged, out, score_scale, out_scale, angles, fresh, step.prefill_tile_count, window, sinks
    )


@dataclass(frozen=True)
class RotaryAttention:
    """One layer's attention, on Q, K and V side by side as its GEMM gives them."""

    angles: torch.Tensor
    k_scale: float
    v_scale: float
    window: int | None = None
    sinks: torch.Tensor | None = None

    def write_cache(
        self, qkv: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        return rope_and_cache(qkv, positions, self.angles, slots, cache, self.k_scale, self.v_scale)

    def attend(
        self,
        qkv: torch.Tensor,
        cache: torch.Tensor,
        fresh: torch.Tensor,
        step: Step,
        out: torch.Tensor,
        out_scale: float,
    ) -> None:
        """`out` is divided by `out_scale`."""
        score_scale = self.k_scale * self.angles.shape[1] ** -0.5
        attend(
            qkv, cache, step, out, score_scale, self.v_scale / out_scale, self.angles, fresh,
            self.window, self.sinks,
        )  # fmt: skip


def last_tokens(step: Step) -> tuple[torch.Tensor, Step]:
    """Each sequence's last token, or -1 for one that only pads a graph; and a step of those tokens alone."""
    ends = step.query_starts[1:]
    real = ends > step.query_starts[:-1]
    return (ends * real - 1).long(), replace(
        step, decode_lengths=step.lengths * real, prefill_tiles=None
    )
