"""The kernels that vLLM's workers compile during a test, while their GPUs wait."""

import importlib.util
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from harness.base.findings import Finding

# The kernel's name, the time of day at which it was ready, and the seconds that it took.
Compilation = tuple[str, float, float]

_MIN_STALL_S = 1

_compilations: list[Compilation] = []


def watch_compiling(_worker: Any) -> None:
    """Runs in each worker, once the model has loaded."""
    _watch_triton()
    _watch_cute()


def _watch_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        return
    from triton import knobs

    knobs.compilation.listener = _note


def _note(*, metadata: dict[str, Any], times: Any, cache_hit: bool, **_others: Any) -> None:
    if not cache_hit:
        _compilations.append((metadata["name"], time.time(), times.total / 1e6))


def _watch_cute() -> None:
    """FlashAttention 4 is written in CuTe DSL, which has no listener."""
    cute: Any = sys.modules.get("cutlass.cute")
    if cute is not None:
        cute.compile = _TimedCompile(cute.compile)


class _TimedCompile:
    """A class, because callers also write `cute.compile[options](func)`."""

    def __init__(self, compile_kernel: Any) -> None:
        self._compile_kernel = compile_kernel

    def __getitem__(self, options: Any) -> "_TimedCompile":
        return _TimedCompile(self._compile_kernel[options])

    def __call__(self, func: Any, *arguments: Any, **options: Any) -> Any:
        began_s = time.monotonic()
        compiled = self._compile_kernel(func, *arguments, **options)
        name = getattr(func, "__name__", type(func).__name__)
        _compilations.append((name, time.time(), time.monotonic() - began_s))
        return compiled


def take_compilations(_worker: Any) -> list[Compilation]:
    """Runs in each worker, and gives those since the last call."""
    taken = _compilations.copy()
    _compilations.clear()
    return taken


def stall_findings(workers: Sequence[Sequence[Compilation]], start_s: float) -> list[Finding]:
    """A replica's workers step together, so the one that compiled longest held up the rest."""
    by_worker = [_seconds_by_kernel(compilations, start_s) for compilations in workers]
    seconds = max(by_worker, key=lambda each: sum(each.values()))
    stall_s = sum(seconds.values())
    if stall_s < _MIN_STALL_S:
        return []
    slowest = max(seconds, key=seconds.__getitem__)
    message = (
        f"A replica stood still for {stall_s:,.0f} s of the test while it compiled kernels, "
        f"chiefly {slowest}, so the figures are worse than the system's. Run it again: the "
        "kernels are now cached."
    )
    return [Finding.warning("compiled-in-test", message)]


def _seconds_by_kernel(compilations: Sequence[Compilation], start_s: float) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for kernel, ready_s, duration_s in compilations:
        if ready_s >= start_s:
            seconds[kernel] += duration_s
    return seconds
