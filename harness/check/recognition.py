"""Tell whose rules apply, from a folder's name, its place in a tree, or what LoadGen logged."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.base.files import read_json_object
from harness.base.findings import Finding
from harness.base.schema import validate
from harness.check.inspection import read_if_sound
from harness.logs.detail_log import DetailLog
from harness.rules.benchmarks import Benchmark, Rules, all_benchmarks, load_benchmark
from harness.rules.compliance import compliance_test
from harness.rules.layout import MODEL_MAPPING_FILE, PERFORMANCE_RUN, AnyScenario, scenario_of
from harness.rules.mocks import OWN_BENCHMARK_FILE, MockKind, mock_kind_of
from harness.rules.rounds import LatencyLimits, load_round

# The rule of the note on a folder that neither passes nor fails.
NOT_JUDGED = "other-benchmark"
# A test's folder, and the three above it.
_TELLING_FOLDERS = 4


@dataclass(frozen=True)
class Place:
    """What the folders above one test's say of it."""

    # The benchmark's folder, or what the open division maps that to. None outside a tree.
    name: str | None = None
    scenario: AnyScenario | None = None
    is_open: bool = False
    mock: MockKind | None = None
    # A mock's rules, where they are not MLPerf's.
    own_benchmark: Benchmark | None = None


def place_of(folder: Path) -> Place:
    scenario_folder = _scenario_folder_of(folder.resolve())
    if scenario_folder is None:
        return Place()
    name = scenario_folder.parent.name
    system_folder = scenario_folder.parent.parent
    if system_folder.parent.name not in ("results", "compliance"):
        # A part of a tree, copied elsewhere.
        known_name = name if benchmark_named(name) else None
        return Place(known_name, scenario_of(name, scenario_folder.name))
    submitter = system_folder.parent.parent
    mapped_name = str(_json_or_nothing(submitter / MODEL_MAPPING_FILE).get(name, name))
    return Place(
        name=mapped_name,
        scenario=scenario_of(mapped_name, scenario_folder.name),
        is_open=submitter.parent.name == "open",
        mock=_mock_kind(submitter, system_folder.name),
        own_benchmark=own_benchmark_in(submitter / "results" / system_folder.name / name),
    )


def _scenario_folder_of(test_folder: Path) -> Path | None:
    if test_folder.match(PERFORMANCE_RUN):
        return test_folder.parent.parent
    if test_folder.name == "accuracy" or compliance_test(test_folder.name):
        return test_folder.parent
    return None


def own_benchmark_in(folder: Path) -> Benchmark | None:
    """`folder` is results/SYSTEM/BENCHMARK. Only a mock may bring rules of its own."""
    path = folder / OWN_BENCHMARK_FILE
    system_folder = folder.parent
    submitter = system_folder.parent.parent
    if not path.is_file() or _mock_kind(submitter, system_folder.name) is None:
        return None
    return validate(Benchmark, read_json_object(path), path)


def _mock_kind(submitter: Path, system: str) -> MockKind | None:
    return mock_kind_of(_json_or_nothing(submitter / "systems" / f"{system}.json"))


def _json_or_nothing(path: Path) -> dict[str, Any]:
    return read_if_sound(path, read_json_object) or {}


def benchmark_named(name: str) -> Benchmark | None:
    """In any spelling, and with anything around it, as in `llama3_1-405b_pruned`."""
    found = [
        benchmark for benchmark in all_benchmarks() if _letters(benchmark.name) in _letters(name)
    ]
    return max(found, key=lambda benchmark: len(benchmark.name), default=None)


def benchmark_of(folder: Path, place: Place, log: DetailLog | None) -> Benchmark | None:
    """A log does not name its benchmark, but no two have datasets of one size."""
    if place.own_benchmark is not None:
        return place.own_benchmark
    if place.name is not None:
        return benchmark_named(place.name)
    dataset_size = log.number("qsl_reported_total_count") if log else None
    if dataset_size:
        for benchmark in all_benchmarks():
            test07_rows = benchmark.for_mode("test07").sample_count
            sizes = (benchmark.sample_count, benchmark.accuracy_sample_count, test07_rows)
            if dataset_size in sizes:
                return benchmark
    for name in reversed(folder.resolve().parts[-_TELLING_FOLDERS:]):
        named = benchmark_named(name)
        if named is not None:
            return named
    return None


def guess_benchmark(log: DetailLog | None) -> Benchmark | None:
    """For what has no dataset size to go by: a compliance test's report, or an LLM's trial.

    A wrong guess passes nothing, since a trial is too short for any benchmark.
    """
    default = load_benchmark()
    if log is None:
        return default
    full_duration_ms = load_round(max(default.rounds)).min_duration_ms
    is_trial = (log.number("effective_min_duration_ms") or 0) < full_duration_ms
    counts_tokens = log.values.get("requested_use_token_latencies")
    if not is_trial or not counts_tokens:
        return None
    for benchmark in (default, *all_benchmarks()):
        if any(_was_given(log, limits) for limits in benchmark.limits.values()):
            return benchmark
    return default


def logged_rules(benchmark: Benchmark, log: DetailLog | None) -> Rules:
    """Those of the round whose seeds the log has, or else of the benchmark's latest."""
    if log is not None and log.round is not None and log.round.name in benchmark.rounds:
        return benchmark.in_round(log.round.name)
    return benchmark.in_round(max(benchmark.rounds))


def logged_scenario(log: DetailLog, rules: Rules | None) -> AnyScenario:
    """Interactive is logged as Server, and shows only in the limits that LoadGen was given."""
    interactive_limits = rules.benchmark.limits.get("interactive") if rules else None
    if interactive_limits is not None and _was_given(log, interactive_limits):
        return "interactive"
    return scenario_of("", str(log.values.get("effective_scenario"))) or "server"


def not_judged(folder: Path) -> Finding:
    message = (
        f"{folder} is of no benchmark that tokenrig knows, so it was not judged. "
        "If it is, give --benchmark."
    )
    return Finding.info(NOT_JUDGED, message)


def _was_given(log: DetailLog, limits: LatencyLimits) -> bool:
    ttft_ns = log.number("requested_server_ttft_latency")
    tpot_ns = log.number("requested_server_tpot_latency")
    return ttft_ns == limits.ttft_ms * 1e6 and tpot_ns == limits.tpot_ms * 1e6


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
