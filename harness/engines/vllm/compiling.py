"""The Triton kernels that vLLM's workers compile during a test, while their GPUs wait."""

import importlib.util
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
    """Runs in each worker."""
    if importlib.util.find_spec("triton") is None:
        return
    from triton import knobs

    knobs.compilation.listener = _note


def _note(*, metadata: dict[str, Any], times: Any, cache_hit: bool, **_others: Any) -> None:
    if not cache_hit:
        _compilations.append((metadata["name"], time.time(), times.total / 1e6))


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
        f"A replica stood still for {stall_s:,.0f} s of the test while Triton compiled kernels, "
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
