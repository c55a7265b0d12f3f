"""Each kernel once against float64, on a loaded layer's own weights and its cache's own layout."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from harness.kernels import reference, rowwise
from harness.kernels.attention import GraphBuffers, RotaryAttention, attend
from harness.kernels.experts import Experts
from harness.kernels.linear import GEMMS, Linear
from harness.kernels.llama_layer import LlamaLayer
from harness.kernels.mxfp4 import Stored
from harness.kernels.reference import PagedBatch, relative_error, token_errors

# Takes Q, K and V side by side, writes the batch's slots, and may return their fresh copy.
CacheWriter = Callable[[torch.Tensor, PagedBatch], torch.Tensor | None]

# One rounding to FP8 costs at most 0.0625. A fault of indexing or scaling costs about 1.
_FP8_ERROR = 0.07
_HALF_ERROR = 0.02
# Two roundings to FP8, and SwiGLU between them doubles the first.
_FP8_EXPERTS_ERROR = 0.12
# Three decodes, of which the longest is split; then a prompt's later chunk, and a whole prompt.
_LENGTHS = (300, 33, 1, 150, 21)
_NEW_TOKENS = (1, 1, 1, 19, 21)
_CHECKED_TOKENS = 16
CHECKED_EXPERTS = 8
_SCORE_SCALE = 0.003
_OUT_SCALE = 0.05


class Result(NamedTuple):
    name: str
    error: float
    # The most that rounding explains.
    allowed_error: float

    @property
    def passed(self) -> bool:
        """NaN does not."""
        return self.error <= self.allowed_error

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.3g}, where {self.allowed_error} is allowed"


def check_attention(
    cache: torch.Tensor,
    heads: int,
    dtype: torch.dtype,
    write: CacheWriter,
    layer: RotaryAttention,
    rotates: bool,
    out_dtype: torch.dtype,
) -> Iterator[Result]:
    """`cache` only lends its shape and strides. Unless `rotates`, vLLM has rotated Q and K.

    Each `out_dtype` is compiled anew, so it must be the one that the layer uses.
    """
    angles = layer.angles if rotates else None
    k_scale = layer.k_scale
    v_scale = layer.v_scale
    batch = _batch_laid_out_as(cache, heads, dtype, angles)
    tokens, _, head_size = batch.q.shape
    kv_heads = cache.shape[1]

    k, v = 32 * torch.randn(2, tokens, kv_heads, head_size, device=cache.device, dtype=dtype)
    k = k * k_scale
    v = v * v_scale
    fresh = write(torch.cat([batch.q, k, v], dim=1).flatten(1), batch)
    if angles is not None:
        k = reference.rope(k, angles[batch.positions])
    entries = torch.cat([k.double() / k_scale, v.double() / v_scale], dim=-1)
    yield Result("the cache write", relative_error(batch.entries(), entries), _FP8_ERROR)

    out = batch.q.new_full((tokens, heads * head_size), math.nan, dtype=out_dtype)
    step = GraphBuffers(tokens, cache.device).hold(batch.step)
    scaled = (_SCORE_SCALE, _OUT_SCALE, angles)
    attend(batch.q, batch.cache, step, out, *scaled, fresh, layer.window, layer.sinks)
    expected = []
    for sequence in range(len(_LENGTHS)):
        _, attended = batch.attention(sequence, *scaled, layer.window, layer.sinks)
        expected.append(attended)
    errors = _errors_beyond_rounding(out, torch.cat(expected))
    decodes = _NEW_TOKENS.count(1)
    where = " in a window" if layer.window else ""
    yield Result(f"decode_attention{where}", float(errors[:decodes].max()), _HALF_ERROR)
    yield Result(f"prefill_attention{where}", float(errors[decodes:].max()), _HALF_ERROR)


def _errors_beyond_rounding(out: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Of each token. An FP8 output's own rounding would hide a fault of several percent."""
    errors = token_errors(out, expected)
    if out.itemsize > 1:
        return errors
    rounding = token_errors(expected.float().to(out.dtype), expected)
    return (errors.square() - rounding.square()).clamp(min=0).sqrt()


def _batch_laid_out_as(
    cache: torch.Tensor, heads: int, dtype: torch.dtype, angles: torch.Tensor | None
) -> PagedBatch:
    _, kv_heads, page_tokens, k_and_v_size = cache.shape
    lengths = list(_LENGTHS)
    if angles is not None:
        lengths = [min(length, len(angles)) for length in lengths]
    shape = (heads, kv_heads, k_and_v_size // 2)
    batch = reference.random_batch(
        lengths, _NEW_TOKENS, shape, page_tokens, dtype, cache.dtype, str(cache.device)
    )
    laid_out = torch.empty_strided(
        batch.cache.shape, cache.stride(), dtype=torch.uint8, device=cache.device
    )
    laid_out.copy_(batch.cache.view(torch.uint8))
    return replace(batch, cache=laid_out.view(cache.dtype))


def check_llama_layer(layer: LlamaLayer, token_counts: Sequence[int]) -> Iterator[Result]:
    """Each GEMM runs at every count, since the count chooses its library and tiling."""
    weight = layer.mlp_norm
    update, residual = torch.randn(
        2, _CHECKED_TOKENS, len(weight), device=weight.device, dtype=weight.dtype
    )
    normed = reference.rms_norm(residual.double() + update, weight, layer.epsilon)
    scale = _fitting_scale(normed)
    out = rowwise.add_norm(update, residual, weight, layer.epsilon, scale, layer.qkv.weight.dtype)
    yield Result("add_norm", relative_error(out, normed / scale), _FP8_ERROR)
    for name in GEMMS:
        adds = name in ("out", "down") and layer.all_reduce is None
        yield from _check_gemm(name, getattr(layer, name), adds, token_counts)


def _check_gemm(
    name: str, linear: Linear, adds: bool, token_counts: Sequence[int]
) -> Iterator[Result]:
    weight = linear.weight
    # A few distinct tokens, repeated, keep the reference small.
    few = reference.random_fp8(
        (_CHECKED_TOKENS - 1, weight.shape[1]), weight.dtype, str(weight.device)
    )
    product = reference.gemm(few, weight, linear.scale)
    errors_by_library = defaultdict(list)
    for tokens in token_counts:
        source = torch.arange(tokens, device=weight.device) % len(few)
        x = few.view(torch.uint8)[source].view(weight.dtype)
        if name == "gate_up":
            activated = reference.swiglu(product)
            scale = _fitting_scale(activated)
            out = linear.swiglu(x, scale)
            expected = activated / scale
        elif adds:
            out = product.to(linear.dtype)[source]
            update = linear.add_to(x, out)
            if update is not None:
                out += update
            expected = 2 * product
        else:
            out = linear(x)
            expected = product
        checked = slice(None, None, math.ceil(tokens / (4 * _CHECKED_TOKENS)))
        error = relative_error(out[checked], expected[source[checked]])
        errors_by_library[linear.library(tokens)].append(error)
    allowed_error = _FP8_ERROR if name == "gate_up" else _HALF_ERROR
    for library, errors in errors_by_library.items():
        # Python's own max would pass over a NaN.
        yield Result(f"{name} ({library})", float(torch.tensor(errors).max()), allowed_error)


def check_experts(
    experts: Experts, gate_up: Stored, down: Stored, token_counts: Sequence[int]
) -> Iterator[Result]:
    """`gate_up` and `down` are the first few of them, as they were stored. Every token goes to those.

    They run at every count, since the count chooses their tiling and how full a tile is.
    """
    gpu = gate_up.blocks.device
    # A few distinct tokens, repeated, keep the reference small.
    few = torch.randn(_CHECKED_TOKENS - 1, experts.gate_up.depth, device=gpu, dtype=torch.bfloat16)
    logits = few.new_full((len(few), len(experts.gate_up.words)), -100)
    logits[:, : len(gate_up.blocks)].normal_()
    expected = reference.experts(few, logits, experts.choices, gate_up, down)
    errors = []
    for tokens in token_counts:
        source = torch.arange(tokens, device=gpu) % len(few)
        summed = experts(few[source], logits[source]).sum(1, dtype=torch.float32)
        errors.append(token_errors(summed, expected[source]).max())
    allowed_error = _FP8_EXPERTS_ERROR if experts.fp8 else _HALF_ERROR
    yield Result("experts", float(torch.stack(errors).max()), allowed_error)


def _fitting_scale(values: torch.Tensor) -> float:
    return float(values.abs().max()) / 200
