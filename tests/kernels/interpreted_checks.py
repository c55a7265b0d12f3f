"""The kernels' logic against float64, in Triton's interpreter. `test_without_gpu.py` runs this file."""

import math

import numpy as np
import pytest
import torch

from benchmarks.kernels.glu_kernel import matmul_glu
from harness.data.lengths import LengthTable
from harness.kernels import matmul, reference, rowwise, self_check
from harness.kernels.attention import GraphBuffers, RotaryAttention, attend, plan_step
from harness.kernels.bench.baseline import Baseline
from harness.kernels.bench.cases import Workbench
from harness.kernels.bench.measure import measure
from harness.kernels.decode_attention import decode_attention
from harness.kernels.linear import Linear
from harness.kernels.llama_layer import LlamaLayer
from harness.kernels.prefill_attention import plan_tiles
from harness.kernels.reference import relative_error
from tests.kernels.interpreter import mend

HALF, FP8 = torch.float16, torch.float8_e4m3fn
HALF_ERROR, FP8_ERROR = 1e-3, 0.032


@pytest.fixture(autouse=True)
def mended_interpreter(monkeypatch):
    mend(monkeypatch)
    torch.manual_seed(0)


def poisoned_batch(lengths, new_tokens, shape, page):
    """Every cache entry that no sequence owns is NaN."""
    batch = reference.random_batch(lengths, new_tokens, shape, page, HALF, FP8, "cpu")
    owned = torch.zeros(batch.cache.shape[0], page, dtype=torch.bool)
    for pages, length in zip(batch.step.block_table, lengths, strict=True):
        owned[pages[torch.arange(length) // page], torch.arange(length) % page] = True
    batch.cache.view(torch.uint8).transpose(1, 2)[~owned] = 0x7F
    return batch, torch.full((len(batch.q), shape[0] * shape[2]), math.nan, dtype=HALF)


@pytest.mark.parametrize(
    ("shape", "page", "splits"),
    [
        ((16, 2, 128), 16, 1),
        ((6, 2, 64), 16, 4),
        ((2, 2, 64), 64, 2),
    ],
)
def test_decode_attention_on_ragged_contexts(shape, page, splits, monkeypatch):
    monkeypatch.setattr("harness.kernels.decode_attention.splits_for", lambda _: splits)
    lengths, angles = [1, 16, 129, 301], reference.rope_angles(301, shape[2], HALF, "cpu")
    batch, out = poisoned_batch(lengths, [1] * 4, shape, page)
    step = batch.step
    decode_attention(batch.q, batch.cache, step.block_table, step.lengths, out, 0.007, 0.03, angles)
    for sequence in range(len(lengths)):
        rows, expected = batch.attention(sequence, 0.007, 0.03, angles)
        assert relative_error(out[rows], expected) < HALF_ERROR


@pytest.mark.parametrize("splits", [1, 4])
def test_a_sequence_that_pads_a_graph_is_passed_by(splits, monkeypatch):
    monkeypatch.setattr("harness.kernels.decode_attention.splits_for", lambda _: splits)
    batch, out = poisoned_batch([5, 5], [1, 1], (4, 1, 64), 16)
    lengths = torch.tensor([5, 0], dtype=torch.int32)
    decode_attention(batch.q, batch.cache, batch.step.block_table, lengths, out, 0.01, 1)
    assert out[0].abs().sum() > 0
    assert out[1].isnan().all()


@pytest.mark.parametrize(
    ("shape", "page", "dtype", "allowed", "fresh_by"),
    [
        ((8, 1, 128), 16, HALF, HALF_ERROR, None),
        ((6, 2, 64), 64, HALF, HALF_ERROR, "copy engine"),
        ((6, 2, 64), 16, HALF, HALF_ERROR, "pointers"),
        ((6, 2, 64), 16, FP8, 0.04, None),
        ((6, 2, 64), 128, FP8, 0.04, None),
    ],
)
def test_a_mixed_step_with_chunks_and_a_late_decode(
    shape, page, dtype, allowed, fresh_by, monkeypatch
):
    monkeypatch.setattr("torch.version.hip", "7" if fresh_by == "pointers" else None)
    lengths, new_tokens = [40, 7, 150, 67, 70, 2], [1, 1, 19, 67, 1, 2]
    batch, out = poisoned_batch(lengths, new_tokens, shape, page)
    out = out.to(dtype)
    fresh = batch.entries().half().flatten(1) if fresh_by else None
    attend(batch.q, batch.cache, batch.step, out, 0.007, 0.4, None, fresh)
    for sequence in range(len(lengths)):
        rows, expected = batch.attention(sequence, 0.007, 0.4)
        assert relative_error(out[rows], expected) < allowed


@pytest.mark.parametrize(
    ("window", "page", "has_fresh"),
    [(None, 64, True), (40, 16, True), (40, 16, False), (128, 64, True)],
)
def test_sinks_and_a_window_whose_old_pages_are_gone(window, page, has_fresh):
    lengths, new_tokens = [300, 41, 1, 260, 90], [1, 1, 1, 50, 90]
    batch, out = poisoned_batch(lengths, new_tokens, (6, 2, 64), page)
    sinks = torch.tensor([-2, 0, 3, 6, 9, 12], dtype=HALF)
    expected = [batch.attention(each, 0.003, 0.4, None, window, sinks) for each in range(5)]
    _, without_sinks = batch.attention(0, 0.003, 0.4, None, window)
    assert relative_error(without_sinks, expected[0][1]) > 0.1
    fresh = batch.entries().half().flatten(1) if has_fresh else None
    for pages, length, new in zip(batch.step.block_table, lengths, new_tokens, strict=True):
        unseen_tokens = max(0, length - new - (window or length) + 1)
        pages[: unseen_tokens // page] = 0  # as vLLM does. That page is NaN.

    attend(batch.q, batch.cache, batch.step, out, 0.003, 0.4, None, fresh, window, sinks)

    for rows, right in expected:
        assert relative_error(out[rows], right) < HALF_ERROR


def test_tokens_that_pad_a_graph_leave_nothing_in_a_prompts_last_tile():
    batch, out = poisoned_batch([5], [5], (2, 1, 64), 16)
    angles, qkv = reference.rope_angles(5, 64, HALF, "cpu"), torch.randn(8, 4 * 64, dtype=HALF)
    qkv[:5, : 2 * 64], qkv[5:] = batch.q.flatten(1), math.nan
    positions, slots = torch.nn.functional.pad(batch.positions, (0, 3)), torch.full((8,), -1)
    slots[:5] = batch.step.slots
    qkv.new_empty = lambda size, **kwargs: torch.empty(size, **{"dtype": HALF, **kwargs}).fill_(
        math.nan
    )

    fresh = rowwise.rope_and_cache(qkv, positions, angles, slots, batch.cache, 0.05, 0.05)
    attend(qkv, batch.cache, batch.step, out, 0.007, 0.4, angles, fresh)

    assert relative_error(out, batch.attention(0, 0.007, 0.4, angles)[1]) < HALF_ERROR


@pytest.mark.parametrize(("group", "tile_tokens"), [(4, 16), (8, 8)])
def test_tiles_and_their_pairs_each_cover_every_prompt_token_once(group, tile_tokens):
    starts = np.cumsum([0, 1, 1, 2, 16, 17, 32, 33, 100, 1]).astype(np.int32)

    tiles, pair_count = plan_tiles(starts, 2, group)

    for planned, tokens in ((tiles, tile_tokens), (tiles[:pair_count], 2 * tile_tokens)):
        covered = [
            row
            for sequence, first in planned
            for row in range(first, min(first + tokens, starts[sequence + 1]))
        ]
        assert sorted(covered) == list(range(2, starts[-1]))
    positions = [first - starts[sequence] for sequence, first in tiles[:pair_count]]
    assert positions == sorted(positions, reverse=True)


def test_a_graph_sees_each_steps_count_of_pairs():
    buffers, counts, captured = GraphBuffers(64, "cpu"), [], None
    for new_tokens in ([1, 17, 3], [1, 1], [16]):
        batch, _ = poisoned_batch(new_tokens, new_tokens, (8, 1, 64), 16)
        step = buffers.hold(batch.step)
        captured = captured or step
        counts.append(int(captured.prefill_pair_count))
    assert counts == [3, 0, 1]


def test_one_graphs_launches_serve_any_mix_of_its_rows():
    """A graph keeps the first step's tensors, and a replay sees only what was written into them."""
    rows, shape, buffers = 40, (8, 1, 64), GraphBuffers(64, "cpu")
    starts, lengths = torch.zeros(rows + 1, dtype=torch.int32), torch.zeros(rows, dtype=torch.int32)
    table, captured = torch.zeros(rows, 16, dtype=torch.int32), None
    # Only decodes; more tiles than the launch has programs; no decode; and decodes again over stale tiles.
    for new_tokens in ([1] * 3, [1, 1, 2, 2, 3, 5, 19], [40], [1] * 2):
        batch, _ = poisoned_batch([count + 9 for count in new_tokens], new_tokens, shape, 16)
        count = len(new_tokens)
        starts.fill_(sum(new_tokens))[: count + 1] = batch.step.query_starts
        lengths.zero_()[:count], table[:count] = batch.step.lengths, batch.step.block_table
        step = buffers.hold(plan_step(starts.numpy(), starts, lengths, table, batch.step.slots, 8))
        captured = captured or step
        q = torch.cat([batch.q, batch.q.new_zeros(rows - len(batch.q), 8, 64)])
        out = torch.full((rows, 8 * 64), math.nan, dtype=HALF)

        attend(q, batch.cache, captured, out, 0.007, 0.4)

        for sequence in range(count):
            own_rows, expected = batch.attention(sequence, 0.007, 0.4)
            assert relative_error(out[own_rows], expected) < HALF_ERROR


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (77, 48)])
def test_gemms_at_odd_sizes_and_with_padded_weights(tokens, padding, persistent, monkeypatch):
    monkeypatch.setattr(
        matmul, "tiling_for", lambda *_: matmul.MatmulTiling(32, 64, 64, 4, 2, persistent)
    )
    monkeypatch.setattr(matmul, "_GROUP", 2)
    x, weight = (
        reference.random_fp8((tokens, 208), FP8, "cpu"),
        reference.random_fp8((160, 208 + padding), FP8, "cpu"),
    )
    weight, residual = weight[:, :208], torch.randn(tokens, 160, dtype=HALF)
    expected = reference.gemm(x, weight, 1e-4)
    total = expected + residual
    assert relative_error(matmul.matmul(x, weight, 1e-4, HALF), expected) < HALF_ERROR
    assert relative_error(matmul.matmul_add(x, weight, 1e-4, residual), total) < HALF_ERROR
    fused = matmul.matmul_swiglu(x, weight, 1e-4, 0.3, HALF)
    assert relative_error(fused, reference.swiglu(expected) / 0.3) < HALF_ERROR
    unfused = rowwise.swiglu(expected.to(HALF), 0.3, HALF)
    assert relative_error(unfused, reference.swiglu(expected) / 0.3) < HALF_ERROR


@pytest.mark.parametrize("depth", [72, 264, 520])
def test_glu(depth):
    x, weight, bias, y = (
        torch.randn(shape, dtype=HALF) for shape in [(133, depth), (200, depth), (200,), (133, 200)]
    )
    total = reference.gemm(x, weight, 1) + bias
    assert relative_error(matmul_glu(x, weight, bias, y), total + total * y) < HALF_ERROR


def test_fp8_saturates():
    gate_up = torch.tensor([[64, 64, 64, 100, -100, 0.75]], dtype=HALF)
    assert rowwise.swiglu(gate_up, 1, FP8).float().tolist() == [[448, -448, 48]]


@pytest.mark.parametrize("adds", [True, False])
def test_add_norm(adds):
    x, residual, weight = (
        torch.randn(shape, dtype=HALF) for shape in [(3, 1000), (3, 1000), (1000,)]
    )
    total = residual.double() + (x if adds else 0)
    out = rowwise.add_norm(x if adds else None, residual, weight, 0.1, 0.05, FP8)
    assert relative_error(residual, total) < HALF_ERROR
    assert relative_error(out, reference.rms_norm(total, weight, 0.1) / 0.05) < FP8_ERROR


def test_rope_writes_its_own_slots_and_no_others():
    qkv, angles = torch.randn(3, 12 * 64, dtype=HALF), reference.rope_angles(50, 64, HALF, "cpu")
    _, k, v = qkv.clone().unflatten(1, (12, 64)).split([6, 3, 3], dim=1)
    positions, cache = torch.tensor([49, 0, 17]), torch.zeros(3, 3, 16, 128, dtype=FP8)
    rowwise.rope_and_cache(qkv, positions, angles, torch.tensor([35, -1, 16]), cache, 0.02, 0.05)
    entries = cache.float().transpose(1, 2).flatten(0, 1)
    assert entries.flatten(1).any(1).nonzero().flatten().tolist() == [16, 35]
    expected = torch.cat([reference.rope(k, angles[positions]) / 0.02, v / 0.05], dim=-1)
    assert relative_error(entries[[35, 16]], expected[[0, 2]]) < FP8_ERROR


def small_layer(table):
    def linear(outputs, inputs, input_scale):
        weight = reference.random_fp8((outputs, inputs), FP8, "cpu")
        return Linear(weight, inputs**-0.5 / 32, input_scale, HALF, table)

    gemms = [
        linear(512, 256, 0.02),
        linear(256, 256, 0.05),
        linear(352, 256, 0.03),
        linear(256, 176, 0.07),
    ]
    norms, angles = (
        torch.rand(2, 256, dtype=HALF) + 0.5,
        reference.rope_angles(512, 64, HALF, "cpu"),
    )
    return LlamaLayer(*norms, 1e-5, *gemms, RotaryAttention(angles, k_scale=0.04, v_scale=0.015))


@pytest.mark.parametrize("library", ["triton", "blaslt"])
def test_the_layer_against_llama_in_float64(library):
    def exact(module, x):
        return reference.gemm(x, module.weight, module.scale / module.input_scale)

    batch, layer = (
        reference.random_batch([21], [21], (4, 2, 64), 16, HALF, FP8, "cpu"),
        small_layer(((1, library),)),
    )
    update, residual = torch.randn(2, 21, 256, dtype=HALF) * 0.1

    x, angles = residual.double() + update, layer.attention.angles[:21]
    qkv = exact(layer.qkv, reference.rms_norm(x, layer.attention_norm, 1e-5))
    q, k, v = qkv.unflatten(1, (8, 64)).split([4, 2, 2], 1)
    x += exact(
        layer.out,
        reference.causal_attention(reference.rope(q, angles), reference.rope(k, angles), v, 1 / 8),
    )
    x += exact(
        layer.down,
        reference.swiglu(exact(layer.gate_up, reference.rms_norm(x, layer.mlp_norm, 1e-5))),
    )

    qkv = layer.before_attention(update, residual)
    fresh = layer.attention.write_cache(qkv, batch.positions, batch.step.slots, batch.cache)
    update = layer.after_attention(layer.attend(qkv, batch.cache, fresh, batch.step), residual)
    assert (update is None) == (library == "triton")
    # Six roundings to FP8 lie on the way.
    assert relative_error(residual if update is None else residual + update, x) < 0.11


@pytest.mark.parametrize(
    ("tokens", "library"), [(7, "blaslt_precise"), (8, "triton"), (128, "triton"), (129, "blaslt")]
)
def test_a_library_holds_up_to_the_next_entry(tokens, library, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    assert small_layer(((8, "triton"), (129, "blaslt"))).qkv.library(tokens) == library


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("matmul.matmul_swiglu", "gate_up"),
        ("matmul.matmul", "qkv"),
        ("rowwise.add_norm", "add_norm"),
    ],
)
def test_the_self_check_names_a_wrong_kernel_and_no_other(kernel, named, monkeypatch):
    right = getattr(globals()[kernel.split(".")[0]], kernel.split(".")[1])
    monkeypatch.setattr(f"harness.kernels.{kernel}", lambda *args: right(*args).float() * 0.9)
    results = self_check.check_llama_layer(small_layer(((1, "blaslt"), (2, "triton"))), [1, 3])
    (wrong,) = [result for result in results if not result.passed]
    assert wrong.name.startswith(named)


@pytest.mark.parametrize(
    ("out_dtype", "factor", "passes"),
    [(FP8, 1, True), (FP8, 0.96, False), (FP8, math.nan, False), (HALF, 0.96, False)],
)
def test_the_self_check_finds_attention_that_is_a_little_off(
    out_dtype, factor, passes, monkeypatch
):
    def scaled(q, cache, step, out, score_scale, out_scale, *rest):
        attend(q, cache, step, out, score_scale, out_scale * factor, *rest)

    def write(qkv, batch):
        return layer.write_cache(qkv, batch.positions, batch.step.slots, batch.cache)

    monkeypatch.setattr(self_check, "attend", scaled)
    layer = RotaryAttention(reference.rope_angles(512, 64, HALF, "cpu"), 0.04, 0.015)
    cache = torch.empty(1, 1, 64, 128, dtype=FP8)
    results = self_check.check_attention(cache, 4, HALF, write, layer, True, out_dtype)
    assert [result.passed for result in results] == [True, passes, passes]


def test_the_bench_checks_every_kernel_and_names_what_cannot_run(monkeypatch):
    def missing(*_):
        raise ImportError("no vLLM kernels")

    for name in ("stock_attention.attention", "stock.add_norm", "stock.rope_and_cache"):
        monkeypatch.setattr(f"harness.kernels.bench.{name}", missing)
    monkeypatch.setattr("harness.kernels.bench.cases.stock_library", lambda: "blaslt_precise")
    lengths = LengthTable(np.array([20, 40]), np.array([9, 30]))
    baseline = Baseline(dtype="float16")
    cases = Workbench(128, 96, 1, 1, 64, lengths, FP8, baseline, "cpu").cases([5], [1])
    measurements, findings = measure(cases, lambda calls: 1.0, lambda measurement: None)
    assert len({m.kernel for m in measurements}) == 9
    assert all(m.timings["triton"].correct for m in measurements), measurements
    assert {finding.rule for finding in findings} == {"kernel-unavailable"}
    assert all("(stock)" in finding.message for finding in findings)
