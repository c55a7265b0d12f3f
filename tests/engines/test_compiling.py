"""Kernels that compile during a test."""

import sys
import time
from types import SimpleNamespace

import pytest

from harness.engines.vllm.compiling import stall_findings, take_compilations, watch_compiling

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)
"""


@pytest.mark.slow
def test_a_kernel_counts_when_it_compiles_and_not_when_it_is_cached(tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    (tmp_path / "fill_kernel.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    from fill_kernel import fill

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton.knobs.compilation, "listener", None)
    watch_compiling(None)
    start_s = time.time()

    for value in (1, 2, 1):
        source = ASTSource(fill, {"out": "*i32", "VALUE": "constexpr"}, {"VALUE": value})
        triton.compile(source, target=GPUTarget("cuda", 90, 32))

    names, ready_s, durations_s = zip(*take_compilations(None), strict=True)
    assert names == ("fill", "fill")
    assert start_s < ready_s[0] < ready_s[1] < time.time()
    assert 0 < sum(durations_s) < time.time() - start_s
    assert take_compilations(None) == []


def test_cute_kernels_are_timed_and_compile_as_they_would_have(monkeypatch):
    # CuTe DSL comes only with vLLM's CUDA build.
    class Compile:
        def __init__(self, chosen=None):
            self.chosen = chosen

        def __getitem__(self, chosen):
            return Compile(chosen)

        def __call__(self, kernel, *arguments, **options):
            time.sleep(0.02)
            return self.chosen, arguments, options

    class Attention:
        pass

    def fill():
        pass

    cute = SimpleNamespace(compile=Compile())
    monkeypatch.setitem(sys.modules, "cutlass.cute", cute)
    monkeypatch.setattr("triton.knobs.compilation.listener", None)
    watch_compiling(None)
    start_s = time.time()

    assert cute.compile(Attention(), 1, options="-O2") == (None, (1,), {"options": "-O2"})
    assert cute.compile["ptx"](fill) == ("ptx", (), {})

    names, ready_s, durations_s = zip(*take_compilations(None), strict=True)
    assert names == ("Attention", "fill")
    assert start_s < ready_s[0] < ready_s[1]
    assert min(durations_s) >= 0.02


def test_the_stall_is_the_slowest_workers_since_the_test_began():
    first = [("warm", 5, 60), ("topk", 11, 2), ("matmul", 14, 3), ("topk", 17, 2)]
    second = [("matmul", 12, 4)]

    (finding,) = stall_findings([second, first], start_s=10)

    assert finding.severity == "warning"
    assert "for 7 s" in finding.message
    assert "chiefly topk" in finding.message


def test_a_moments_compiling_is_not_reported():
    assert stall_findings([[("warm", 5, 60), ("topk", 11, 0.4)], []], start_s=10) == []
