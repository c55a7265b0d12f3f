"""Each kernel compiles for each GPU at its model's shapes. `test_without_gpu.py` runs this file."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.kernels.glu_hopper import hopper_glu
from benchmarks.kernels.glu_hopper_shallow import shallow_glu
from benchmarks.kernels.glu_kernel import matmul_glu
from harness.kernels import device, expert_matmul_hopper, matmul, prefill_attention_hopper, rowwise
from harness.kernels.attention import Step, attend_prompts
from harness.kernels.decode_attention import decode_attention
from harness.kernels.experts import Experts
from harness.kernels.mxfp4 import PackedWeights
from harness.kernels.prefill_attention import prefill_attention
from tests.kernels.in_flight import overwritten_operands, shared_operands

GPUS = {
    "gfx942": SimpleNamespace(
        target=GPUTarget("hip", "gfx942", 64),
        fp8=torch.float8_e4m3fnuz,
        shared_bytes=65536,
        code="amdgcn",
    ),
    "sm_90": SimpleNamespace(
        target=GPUTarget("cuda", 90, 32), fp8=torch.float8_e4m3fn, shared_bytes=232448, code="ptx"
    ),
}
BF16 = torch.bfloat16


def blank(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return blank(*shape, dtype=torch.int32)


def paged(e4m3):
    return blank(4, 10240), blank(4, 8, 16, 256, dtype=e4m3), ints(4, 128), ints(4)


def gemm_operands(e4m3, outputs):
    """The weights are padded, as vLLM pads them on ROCm."""
    return blank(2048, 8192, dtype=e4m3), blank(outputs, 8192 + 256, dtype=e4m3)[:, :8192]


def glu_operands():
    return (
        blank(*shape, dtype=torch.float16)
        for shape in [(1024, 256), (21568, 256), (21568,), (1024, 21568)]
    )


def attended(e4m3):
    return blank(4, 8192, dtype=e4m3), 0.1, 0.1, blank(4096, 128)


def windowed(e4m3):
    """gpt-oss's cache and table, and what follows them in a call."""
    paging = blank(4, 5120), blank(4, 8, 64, 128, dtype=e4m3), ints(4, 128), ints(4)
    return paging, (blank(4, 4096), 0.1, 0.1, blank(4096, 64))


def decode_in_a_window(e4m3):
    paging, rest = windowed(e4m3)
    decode_attention(*paging, *rest, 128, blank(64))


def prefill_in_a_window(e4m3):
    paging, rest = windowed(e4m3)
    fresh = blank(4, 1024, dtype=torch.float16)
    prefill_attention(*paging, ints(5), ints(4, 2), *rest, fresh, ints(1), 128, blank(64))


def prefill_without_a_window(e4m3, group, dim):
    """Llama's output is FP8. gpt-oss, whose heads are the narrow ones, has sinks and wider angles."""
    is_llama, heads = dim == 128, 8 * group
    attend_prompts(
        blank(4, (heads + 16) * dim),
        blank(4, 8, 16 if heads == 64 and is_llama else 64, 2 * dim, dtype=e4m3),
        Step(ints(4, 128), ints(5), ints(4), ints(4), None, ints(4, 2), ints(1), ints(1)),
        blank(4, heads * dim, dtype=e4m3 if is_llama else BF16),
        0.1,
        0.1,
        blank(4096, dim, dtype=BF16 if is_llama else torch.float32),
        blank(4, 16 * dim, dtype=torch.float16),
        window=None,
        sinks=None if is_llama else blank(heads),
    )


def run_experts(fp8):
    def packed(rows):
        tiles = (1, rows // 64, 45, 4)
        factors = blank(1, rows, dtype=torch.float32)
        return PackedWeights(
            ints(*tiles, 128), ints(*tiles, 8), factors, blank(1, rows), rows, 2880
        )

    Experts(packed(5760), packed(2880), 4, fp8)(blank(64, 2880), blank(64, 128))


LAUNCHES = {
    "decode_window": decode_in_a_window,
    "prefill_window": prefill_in_a_window,
    "experts": lambda _: run_experts(None),
    "experts_fp8": run_experts,
    "decode": lambda e4m3: decode_attention(*paged(e4m3), *attended(e4m3)),
    "prefill": lambda e4m3: prefill_attention(
        *paged(e4m3),
        ints(5),
        ints(4, 2),
        *attended(e4m3),
        blank(4, 2048, dtype=torch.float16),
        ints(1),
    ),
    **{
        f"prefill_{group}x{dim}": functools.partial(prefill_without_a_window, group=group, dim=dim)
        for group, dim in prefill_attention_hopper.SHAPES
    },
    "matmul": lambda e4m3: matmul.matmul(*gemm_operands(e4m3, 8192), 0.1, BF16),
    "matmul_add": lambda e4m3: matmul.matmul_add(
        *gemm_operands(e4m3, 8192), 0.1, blank(2048, 8192)
    ),
    "matmul_swiglu": lambda e4m3: matmul.matmul_swiglu(*gemm_operands(e4m3, 57344), 0.1, 0.1, e4m3),
    "matmul_glu": lambda _: matmul_glu(*glu_operands()),
    "matmul_glu_hopper": lambda _: hopper_glu(*glu_operands()),
    "matmul_glu_hopper_shallow": lambda _: shallow_glu(*glu_operands()),
    "add_norm": lambda e4m3: rowwise.add_norm(
        blank(4, 8192), blank(4, 8192), blank(8192), 1e-5, 0.1, e4m3
    ),
    "swiglu": lambda e4m3: rowwise.swiglu(blank(4, 57344), 0.1, e4m3),
    "rope_and_cache": lambda e4m3: rowwise.rope_and_cache(
        blank(4, 10240), ints(4).long(), blank(4096, 128), ints(4).long(), paged(e4m3)[1], 0.1, 0.1
    ),
}


def compile_for(name, kernel, monkeypatch):
    gpu, compiled, launch = GPUS[name], [], JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: gpu.target,
        get_current_device=lambda: name,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr("torch.version.hip", "7" if name == "gfx942" else None)
    matmul.tiling_for.cache_clear()
    monkeypatch.setattr(device, "is_hopper", lambda _: name == "sm_90")
    # One loop of two products stands for the seven, which would take a minute.
    monkeypatch.setattr(expert_matmul_hopper, "_WIDTHS", tl.constexpr((0, 48)))
    monkeypatch.setattr(
        JITFunction,
        "run",
        lambda *args, **kwargs: compiled.append(launch(*args, **{**kwargs, "warmup": True})),
    )
    LAUNCHES[kernel](gpu.fp8)
    return compiled


@pytest.mark.parametrize(
    ("name", "kernel"),
    [(name, each) for name in GPUS for each in LAUNCHES if name == "sm_90" or "hopper" not in each],
)
def test_compiles_and_fits(name, kernel, monkeypatch):
    gpu, compiled = GPUS[name], compile_for(name, kernel, monkeypatch)

    assert compiled
    assert all(binary.metadata.shared <= gpu.shared_bytes for binary in compiled)
    # The experts' GEMMs come after their routing.
    main = compiled[-1] if kernel.startswith("experts") else compiled[0]
    if kernel.startswith(("decode", "prefill", "matmul", "experts")):
        assert ("v_mfma" if name == "gfx942" else "mma") in main.asm[gpu.code]
    if name == "sm_90":
        assert not any(overwritten_operands(binary.asm["ptx"]) for binary in compiled)
    if name == "gfx942" and kernel != "matmul_glu":
        assert ("f8E4M3FNUZ" in main.asm["ttgir"]) == (kernel != "experts")
        for code in (binary.asm["amdgcn"] for binary in compiled):
            assert re.findall(r"\.vgpr_spill_count:\s*(\d+)", code) == ["0"]
            assert not re.search(r"(global|buffer)_load_[us]byte", code)
        if kernel.startswith(("matmul", "experts_fp8")):
            assert re.search(r"v_mfma\w+_fp8_fp8", main.asm["amdgcn"])
            assert "load_dwordx4" in main.asm["amdgcn"]


@pytest.mark.parametrize(("group", "dim"), prefill_attention_hopper.SHAPES)
def test_hoppers_prefill_keeps_its_queries_apart_from_its_weights(group, dim, monkeypatch):
    (binary,) = compile_for("sm_90", f"prefill_{group}x{dim}", monkeypatch)
    assert "setmaxnreg" in binary.asm["ptx"], "the portable kernel was launched"
    assert not shared_operands(binary.asm["sass"])


@pytest.mark.parametrize(("weights", "shared"), [("R152", set()), ("R176", {"R176"})])
def test_queries_and_weights_in_the_same_registers_are_seen(weights, shared):
    groups = f"""
        HGMMA.64x128x16.F32 R24, R176, gdesc[UR16], RZ, !UPT, gsb0 ;
        HGMMA.64x128x16.F32 R88, {weights}, gdesc[UR16].tnspB, R88, gsb0 ;
        USETMAXREG.DEALLOC.CTAPOOL 0x18 ;
        HGMMA.64x128x16.F32 R24, R152, gdesc[UR16], RZ, !UPT, gsb0 ;
        HGMMA.64x128x16.F32 R88, R160, gdesc[UR16].tnspB, R88, gsb0 ;
    """
    assert shared_operands(groups) == shared


@pytest.mark.parametrize(("pending", "overwritten"), [(0, set()), (1, {"%r1"})])
def test_a_left_operand_rewritten_before_its_wait_is_seen(pending, overwritten):
    loop = f"""$L__BB0_1:  // =>This Inner Loop Header
        .loc 1 41 40
        and.b32 %r1, %r9, 15;
        wgmma.mma_async.sync.aligned.m64n8k16 {{%r5,%r6}}, {{%r1,%r2}}, %rd1, %p1;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned {pending};
        @%p2 bra $L__BB0_1;
    """
    assert overwritten_operands(loop) == overwritten
