"""The problems that a model's layer sets each kernel, with random inputs and float64 answers."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from harness.data.lengths import LengthTable
from harness.kernels import reference, rowwise
from harness.kernels.attention import attend
from harness.kernels.bench import stock, stock_attention
from harness.kernels.bench.advice import OURS, STOCK_ONLY
from harness.kernels.bench.baseline import Baseline
from harness.kernels.bench.stock import Call, returning
from harness.kernels.linear import Linear, stock_library

# Rounding to FP8 alone costs 0.027, and to bfloat16 0.002.
FP8_TOLERANCE = 0.035
# Hopper's fast accumulation adds to a GEMM's error.
GEMM_TOLERANCE = 0.02
_ATTENTION_TOLERANCE = 0.005
_STOCK_ATTENTION_TOLERANCE = 0.1  # it rounds Q and the softmax to FP8

_SEQUENCE_COUNTS = (16, 64, 256, 1024)
_MAX_CONTEXT_TOKENS = 1 << 20  # of a whole batch, more than any GPU's cache holds
# At each end of a prompt. All of a long one's scores would take tens of gigabytes in float64.
_CHECKED_PROMPT_TOKENS = 256
_CHECKED_TOKENS = 64
_CHECKED_SEQUENCES = 16
_EPSILON = 1e-5
_SCALE = 0.03
_SWIGLU_SCALE = 4 * _SCALE
_SCORE_SCALE = 0.003


@dataclass(frozen=True)
class Contender:
    """`prepare` makes a call on inputs of its own, so that several outgrow the GPU's cache."""

    prepare: Callable[[], Call]
    tolerance: float


@dataclass(frozen=True)
class Case:
    kernel: str
    tokens: int
    bytes: int
    flops: int
    stock: str
    contenders: Mapping[str, Contender]
    error: Callable[[torch.Tensor], float]
    variant: str = ""


@dataclass(frozen=True)
class Workbench:
    """One GPU's share of a Llama layer."""

    token_counts: ClassVar[tuple[int, ...]] = (16, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    dim: int
    lengths: LengthTable
    fp8: torch.dtype
    baseline: Baseline
    device: str = "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.baseline.dtype == "float16" else torch.bfloat16

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of the FP8 GEMMs' weights."""
        return {
            "gate_up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
            "qkv": ((self.heads + 2 * self.kv_heads) * self.dim, self.hidden),
            "out": (self.hidden, self.heads * self.dim),
        }

    @property
    def sequence_counts(self) -> list[int]:
        most_sequences = _MAX_CONTEXT_TOKENS / self.lengths.prompt_tokens.mean()
        return [count for count in _SEQUENCE_COUNTS if count < most_sequences]

    def cases(self, token_counts: Sequence[int], sequence_counts: Sequence[int]) -> Iterator[Case]:
        """Lazily, since each holds its tensors."""
        yield from self.attention_cases(sequence_counts)
        for tokens in sorted({min(token_counts), max(token_counts)}):
            yield self.add_norm(tokens)
            yield self.rope_and_cache(tokens)
        # The large GEMMs come together, to keep the GPU as hot as in a run.
        for gemm, shape in self.shapes.items():
            weight = reference.random_fp8(shape, self.fp8, self.device)
            for tokens in sorted(token_counts):
                yield self.gemm(gemm, weight, tokens)

    def attention_cases(
        self,
        sequence_counts: Sequence[int],
        window: int | None = None,
        sinks: torch.Tensor | None = None,
    ) -> Iterator[Case]:
        attention = functools.partial(self.attention, window=window, sinks=sinks)
        for sequences in sequence_counts:
            yield attention("decode_attention", contexts(self.lengths, sequences), [])
        most_sequences = max(sequence_counts)
        prompts = arriving_prompts(self.lengths, most_sequences)
        yield attention("prefill_attention", [], prompts)
        yield attention("mixed_attention", contexts(self.lengths, most_sequences), prompts)

    def attention(
        self,
        kernel: str,
        decodes: list[int],
        prompts: list[int],
        window: int | None = None,
        sinks: torch.Tensor | None = None,
    ) -> Case:
        """`decodes` and `prompts` are each sequence's length."""
        new_tokens = [1] * len(decodes) + prompts
        batch = self._batch(decodes + prompts, new_tokens)
        checked = np.unique(np.linspace(0, len(new_tokens) - 1, _CHECKED_SEQUENCES).astype(int))
        expected = [
            part.attention(sequence, _SCORE_SCALE, _SCALE, None, window, sinks)
            for sequence in checked.tolist()
            for part in _ends_of(batch, sequence)
        ]

        # Ours rotate Q as they read it. Angles of zero cost the same, and leave it as stock's is.
        angles = batch.q.new_zeros((max(decodes + prompts), self.dim))
        angles[:, : self.dim // 2] = 1

        def ours() -> Call:
            cache = batch.cache.clone()
            fresh = batch.entries().half().flatten(1)
            out = batch.q.new_full(batch.q.flatten(1).shape, math.nan)
            inputs = (batch.q, cache, batch.step, out, _SCORE_SCALE, _SCALE, angles)
            return returning(out, attend, *inputs, fresh=fresh, window=window, sinks=sinks)

        def theirs(baseline: Baseline) -> Contender:
            problem = (batch, _SCORE_SCALE, _SCALE, baseline, window, sinks)
            prepare = functools.partial(stock_attention.attention, *problem)
            return Contender(prepare, _STOCK_ATTENTION_TOLERANCE)

        def error(out: torch.Tensor) -> float:
            errors = [reference.relative_error(out[rows], right) for rows, right in expected]
            return float(np.max(errors))  # unlike Python's, NumPy's keeps a NaN

        contenders = {"stock": theirs(self.baseline)}
        if self.baseline.flash_version > 3:
            contenders["flash_attn_3"] = theirs(replace(self.baseline, flash_version=3))
        contenders[OURS] = Contender(ours, _ATTENTION_TOLERANCE)
        seen_tokens = (batch.positions + 1).clamp(max=window or max(decodes + prompts))
        read_tokens = int(seen_tokens[: len(decodes)].sum()) + sum(prompts)
        cache_bytes = read_tokens * 2 * self.kv_heads * self.dim
        attended_pairs = int(seen_tokens.sum())
        return Case(
            kernel,
            tokens=len(batch.q),
            bytes=cache_bytes + 3 * batch.q.numel(),
            flops=4 * self.heads * self.dim * attended_pairs,
            stock="stock",
            contenders=contenders,
            error=error,
            variant="window" if window else "",
        )

    def add_norm(self, tokens: int) -> Case:
        x = self._random(tokens, self.hidden)
        residual = self._random(tokens, self.hidden)
        weight = self._random(self.hidden).clamp(-2, 2)
        expected = reference.rms_norm(x.double() + residual, weight, _EPSILON) / _SCALE

        def ours() -> Call:
            return functools.partial(
                rowwise.add_norm, x.clone(), residual.clone(), weight, _EPSILON, _SCALE, self.fp8
            )

        def theirs() -> Call:
            return stock.add_norm(x.clone(), residual.clone(), weight, _EPSILON, _SCALE, self.fp8)

        error = functools.partial(reference.relative_error, expected=expected)
        return _rowwise_case("add_norm", tokens, 7 * x.numel(), theirs, ours, error)

    def rope_and_cache(self, tokens: int) -> Case:
        batch = self._batch([tokens], [tokens])
        qkv_width, _ = self.shapes["qkv"]
        qkv = self._random(tokens, qkv_width)
        angles = reference.rope_angles(tokens, self.dim, self.dtype, self.device)
        k, v = qkv[:, self.heads * self.dim :].unflatten(1, (-1, self.dim)).chunk(2, dim=1)
        expected = torch.cat([reference.rope(k, angles), v.double()], dim=-1) / _SCALE

        def ours() -> Call:
            cache = batch.cache.clone()
            inputs = (qkv.clone(), batch.positions, angles, batch.step.slots)
            return returning(cache, rowwise.rope_and_cache, *inputs, cache, _SCALE, _SCALE)

        def theirs() -> Call:
            return stock.rope_and_cache(qkv.clone(), angles, batch, _SCALE)

        def error(cache: torch.Tensor) -> float:
            return reference.relative_error(replace(batch, cache=cache).entries(), expected)

        return _rowwise_case("rope_and_cache", tokens, 5 * expected.numel(), theirs, ours, error)

    def gemm(self, gemm: str, weight: torch.Tensor, tokens: int) -> Case:
        """`gate_up` includes SwiGLU and FP8 scaling: fused for Triton, or else a second kernel."""
        width, depth = weight.shape
        x = reference.random_fp8((tokens, depth), self.fp8, self.device)
        weight_scale = depth**-0.5 / 32
        input_scale = 1 / 32
        checked = slice(None, None, math.ceil(tokens / _CHECKED_TOKENS))
        expected = reference.gemm(x[checked], weight, weight_scale * input_scale)
        has_swiglu = gemm == "gate_up"
        tolerance = GEMM_TOLERANCE
        out_bytes = 2 * tokens * width
        if has_swiglu:
            expected = reference.swiglu(expected) / _SWIGLU_SCALE
            tolerance = FP8_TOLERANCE
            out_bytes = tokens * (width // 2)

        def linear_with(library: str) -> Linear:
            own = weight.clone()
            if self.baseline.padded_weights:
                own = stock.padded(own)
            return Linear(own, weight_scale, input_scale, self.dtype, ((1, library),))

        def prepare(library: str) -> Call:
            if has_swiglu:
                return functools.partial(linear_with(library).swiglu, x, _SWIGLU_SCALE)
            return functools.partial(linear_with(library), x)

        def prepare_skinny() -> Call:
            product = stock.skinny_gemm(x, linear_with(stock_library()))
            if has_swiglu:
                return lambda: rowwise.swiglu(product(), _SWIGLU_SCALE, self.fp8)
            return product

        contenders = {
            library: Contender(functools.partial(prepare, library), tolerance)
            for library in (stock_library(), "blaslt", OURS, "blaslt_precise")
        }
        stock_name = stock_library()
        if self.baseline.is_rocm and tokens <= stock.SKINNY_TOKENS:
            stock_name = STOCK_ONLY
            contenders[STOCK_ONLY] = Contender(prepare_skinny, tolerance)
        return Case(
            gemm,
            tokens,
            bytes=weight.numel() + x.numel() + out_bytes,
            flops=2 * tokens * width * depth,
            stock=stock_name,
            contenders=contenders,
            error=lambda out: reference.relative_error(out[checked], expected),
        )

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _batch(self, lengths: list[int], new_tokens: list[int]) -> reference.PagedBatch:
        shape = (self.heads, self.kv_heads, self.dim)
        return reference.random_batch(
            lengths, new_tokens, shape, self.baseline.block_size, self.dtype, self.fp8, self.device
        )


def contexts(table: LengthTable, sequences: int) -> list[int]:
    """Context lengths in mid-run, longest first as the scheduler orders them.

    A request stays in the batch in proportion to its answer's length.
    """
    rng = np.random.default_rng(0)
    rows = rng.choice(len(table), sequences, p=table.answer_tokens / table.answer_tokens.sum())
    lengths = table.prompt_tokens[rows] + rng.integers(1, table.answer_tokens[rows] + 1)
    return sorted(lengths.tolist(), reverse=True)


def arriving_prompts(table: LengthTable, sequences: int) -> list[int]:
    """The prompts' lengths in a step in mid-run, in which as many begin as answers end."""
    count = math.ceil(sequences / table.answer_tokens.mean())
    quantiles = (np.arange(count) + 0.5) / count
    return [int(length) for length in np.quantile(table.prompt_tokens, quantiles)]


def _ends_of(batch: reference.PagedBatch, sequence: int) -> list[reference.PagedBatch]:
    """The batch with only this sequence's first new tokens, and with only its last."""
    start, end = batch.step.query_starts[sequence : sequence + 2].tolist()
    if end - start <= 2 * _CHECKED_PROMPT_TOKENS:
        return [batch]
    parts = []
    for first in (start, end - _CHECKED_PROMPT_TOKENS):
        part_end = first + _CHECKED_PROMPT_TOKENS
        starts = batch.step.query_starts.clone()
        starts[sequence] = first
        starts[sequence + 1] = part_end
        lengths = batch.step.lengths.clone()
        lengths[sequence] -= end - part_end
        parts.append(replace(batch, step=replace(batch.step, query_starts=starts, lengths=lengths)))
    return parts


def _rowwise_case(
    kernel: str,
    tokens: int,
    size_bytes: int,
    theirs: Callable[[], Call],
    ours: Callable[[], Call],
    error: Callable[[torch.Tensor], float],
) -> Case:
    contenders = {"stock": Contender(theirs, FP8_TOLERANCE), OURS: Contender(ours, FP8_TOLERANCE)}
    return Case(kernel, tokens, size_bytes, 0, "stock", contenders, error)
