"""All that the page knows of one test, ours or anyone's."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.base.errors import InputError
from harness.base.files import read_json_object, read_text
from harness.base.findings import Finding
from harness.check.log_folder import LogCheck, check_by_record, check_log_folder
from harness.config.asked_limits import AS_STORED, AskedLimits
from harness.engines.registry import ENGINES
from harness.logs.detail_log import DETAIL_LOG, DetailLog, read_detail_log
from harness.records.observations import Observations
from harness.records.record import RUN_FILE, RunRecord, read_record
from harness.records.rejudging import rejudged
from harness.records.repeats import Repeats
from harness.records.service import Service
from harness.report.discovery import Source, read_tests
from harness.report.settings import described_settings, logged_settings, recorded_settings
from harness.rules.benchmarks import Rules, load_benchmark
from harness.rules.compliance import compliance_test
from harness.rules.floors import ACCURACY_FILE, parse_accuracy_file
from harness.rules.layout import PERFORMANCE_RUN
from harness.rules.mocks import mock_kind_of
from harness.runs.custom_summary import load_of_record, subject_of
from harness.runs.diagnosis import RULE_PREFIX
from harness.runs.summary import KIND_LABELS
from harness.tuning.search_record import SearchRecord
from harness.tuning.sweep_record import SweepRecord

if TYPE_CHECKING:
    import pandas

_PERCENTILES = (50, 90, 95, 97, 99, 99.9)
_PERCENTILE_KEYS = {
    "ttft_ms": "result_first_token_{:.2f}_percentile_latency_ns",
    "tpot_ms": "result_time_per_output_token_{:.2f}_percentile_ns",
    "latency_ms": "result_{:.2f}_percentile_latency_ns",
}
# Beyond these, a figure in someone's files is damage.
_MAX_LATENCY_NS = 1e18
_MAX_DESCRIBED_COUNT = 10**6


@dataclass(kw_only=True)
class Result:
    # A to Z, then AA: its name in charts and tables.
    letter: str = "A"
    folder: Path
    check: LogCheck
    system: str
    kind: str | None
    record: RunRecord | None = None
    search: SearchRecord | None = None
    sweep: SweepRecord | None = None
    repeats: Repeats | None = None
    gpu: str | None = None
    chips: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    samples: "pandas.DataFrame | None" = None
    engines: "pandas.DataFrame | None" = None
    gpus: "pandas.DataFrame | None" = None
    # Milliseconds by percentile. Another harness's log holds no more of a distribution.
    percentiles: dict[str, dict[float, float]] = field(default_factory=dict)
    accuracy: dict[str, float] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)

    @property
    def observations(self) -> Observations:
        return self.record.observations if self.record else Observations()

    @property
    def rules(self) -> Rules | None:
        return self.check.rules

    @property
    def benchmark(self) -> str | None:
        return self.check.benchmark

    @property
    def is_custom(self) -> bool:
        return self.record is not None and self.record.is_custom

    @property
    def service(self) -> Service | None:
        if self.search is not None and self.search.service is not None:
            return self.search.service
        return self.record.service if self.record else None

    @property
    def title(self) -> str:
        if self.record is not None and self.record.is_custom:
            return f"{subject_of(self.record)}, {load_of_record(self.record)}"
        name = self.check.scenario.title()
        compliance = compliance_test(self.check.mode)
        if compliance is not None:
            name += f" {compliance.name}"
        elif self.check.mode == "accuracy":
            name += " accuracy"
        elif self.sweep is not None:
            name += " sweep"
        return f"{name} on {self.system}"

    @property
    def benchmark_title(self) -> str:
        return self.rules.benchmark.title if self.rules else "an unknown benchmark"

    @property
    def kind_label(self) -> str:
        if self.is_custom:  # whose title says if it is simulated
            return "custom workload"
        return KIND_LABELS.get(self.kind or "", "plain LoadGen logs")

    @property
    def verdict(self) -> str:
        if not self.check.judged:
            return "not judged"
        if self.repeats and len(self.repeats.records) < self.repeats.planned:
            return "unfinished"
        if self.record is None or self.record.status == "finished":
            return "passed" if self.check.passed else "failed"
        return "stopped early" if self.record.status == "stopped" else "unfinished"

    @property
    def ran_to_its_end(self) -> bool:
        return self.verdict in ("passed", "failed")

    @property
    def errors(self) -> list[Finding]:
        """A test that was stopped on purpose is no error, and has no whole logs to judge."""
        return [] if self.verdict == "stopped early" else self._findings("error")

    @property
    def warnings(self) -> list[Finding]:
        stopped = [
            replace(finding, severity="warning")
            for finding in self.check.findings
            if finding.rule == "stopped"
        ]
        return stopped + self._findings("warning")

    @property
    def bottleneck(self) -> Finding | None:
        """Of a search, that of the first rate that failed, if it had one."""
        return next(filter(_is_bottleneck, self._findings("info")), None)

    @property
    def remarks(self) -> list[Finding]:
        return [finding for finding in self._findings("info") if not _is_bottleneck(finding)]

    @property
    def tokens_per_second(self) -> float | None:
        """Only a performance test has a score."""
        return self.check.figures.tokens_per_second if self.check.mode == "performance" else None

    @property
    def per_chip(self) -> float | None:
        if not self.tokens_per_second or not self.chips:
            return None
        return self.tokens_per_second / self.chips

    @property
    def is_benchmark_model(self) -> bool:
        if self.record is None:
            return self.rules is not None
        if self.is_custom or self.settings.get("rehearsal.layers") is not None:
            return False
        if any(finding.rule == "model" for finding in self.record.findings):
            return False
        if self.kind == "rehearsal":
            shape = self.record.rules.benchmark.task.model.shape
            return bool(self.settings.get("model") == shape)
        return True

    def _findings(self, severity: str) -> list[Finding]:
        of_search = self.search.findings if self.search else []
        of_sweep = self.sweep.findings if self.sweep and self.is_custom else []
        findings = [*of_search, *of_sweep, *self.check.findings, *self.notes]
        if self.is_custom and self.search is not None:  # it repeats what its test says of the host
            own_rules = {finding.rule for finding in of_search}
            findings = [*of_search, *(each for each in findings if each.rule not in own_rules)]
        return [finding for finding in findings if finding.severity == severity]


def load_one(path: Path, benchmark: str | None, asked: AskedLimits = AS_STORED) -> Result:
    sources, _ = read_tests([path], lambda source: source)
    if len(sources) != 1:
        raise InputError(
            f"{path} holds {len(sources)} tests, where one is needed. `tokenrig list` shows them."
        )
    return load_result(sources[0], benchmark, asked)


def load_result(
    source: Source, benchmark: str | None = None, asked: AskedLimits = AS_STORED
) -> Result:
    """Without its tables. `benchmark` settles a doubt about another harness's logs."""
    source = source.judged_by(asked)
    folder = source.folder
    given = load_benchmark(benchmark) if benchmark else None
    check = check_log_folder(folder, benchmark=given)
    result = Result(
        folder=folder,
        check=check,
        system=folder.resolve().name,
        kind=check.kind,
        search=source.search,
        sweep=source.sweep,
        repeats=source.repeats,
        accuracy=_accuracy_figures(folder),
    )
    if (folder / RUN_FILE).exists():
        stored = read_record(folder)
        record = rejudged(stored, folder, asked)
        if record is not stored:
            result.check = check_by_record(record)
        _add_record(result, record)
    elif asked.is_given:
        raise InputError(
            f"{folder} has only LoadGen's logs, which cannot be judged by other limits."
        )
    else:
        _add_log(result, read_detail_log(folder / DETAIL_LOG))
        _add_description(result)
    return result


def _is_bottleneck(finding: Finding) -> bool:
    return finding.rule.startswith(RULE_PREFIX)


def _accuracy_figures(folder: Path) -> dict[str, float]:
    """In a tree, a performance test is shown with the scores of its accuracy test."""
    real_folder = folder.resolve()
    paths = [folder / ACCURACY_FILE]
    if real_folder.match(PERFORMANCE_RUN):
        paths.insert(0, real_folder.parent.with_name("accuracy") / ACCURACY_FILE)
    for path in paths:
        if path.is_file():
            return parse_accuracy_file(read_text(path)).figures
    return {}


def _add_record(result: Result, record: RunRecord) -> None:
    result.record = record
    result.system = record.system
    result.settings = recorded_settings(record)
    if record.engines:
        result.gpu = next(iter(record.engines[0].details.gpus), None)
    if result.gpu or record.kind == "simulated":
        result.chips = len(record.engines)
        kind = ENGINES.get(record.engine_name or "")
        if kind is not None:
            result.chips *= kind.hooks.gpus_per_replica(record.engine_options)


def _add_log(result: Result, log: DetailLog) -> None:
    result.settings = logged_settings(log)
    result.settings |= {"round": result.check.round, "benchmark": result.benchmark}
    for name, key in _PERCENTILE_KEYS.items():
        result.percentiles[name] = {}
        for percentile in _PERCENTILES:
            latency_ns = log.number(key.format(percentile)) or 0
            if 0 < latency_ns < _MAX_LATENCY_NS:
                result.percentiles[name][percentile] = latency_ns / 1e6


def _add_description(result: Result) -> None:
    """In a submission tree, the system's JSON names the hardware. `check` judges that file."""
    path = _system_json_of(result.folder)
    if path is None:
        return
    with contextlib.suppress(InputError, ValueError, KeyError, TypeError, OverflowError):
        description = read_json_object(path)
        mock = mock_kind_of(description)
        result.system = path.stem
        result.kind = mock.name if mock else None
        result.settings |= described_settings(description)
        result.gpu = str(description["accelerator_model_name"])
        nodes = int(description["number_of_nodes"])
        chips_a_node = int(description["accelerators_per_node"])
        if 0 < nodes < _MAX_DESCRIBED_COUNT and 0 < chips_a_node < _MAX_DESCRIBED_COUNT:
            result.chips = nodes * chips_a_node


def _system_json_of(folder: Path) -> Path | None:
    for system_folder in folder.resolve().parents:
        results_folder = system_folder.parent
        path = results_folder.parent / "systems" / f"{system_folder.name}.json"
        if results_folder.name == "results" and path.is_file():
            return path
    return None
