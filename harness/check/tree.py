"""Check submission trees: what the official checker asks of LLM results, and what it misses."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from harness.base.errors import InputError
from harness.base.findings import Finding, has_errors
from harness.check import paperwork, tree_files
from harness.check.copies import CopyFinder
from harness.check.inspection import Inspection, read_if_sound
from harness.check.recognition import NOT_JUDGED, benchmark_named, not_judged, own_benchmark_in
from harness.check.result import CheckedResult, ResultChecker
from harness.logs.detail_log import DETAIL_LOG, read_detail_log
from harness.rules.benchmarks import Benchmark, Rules
from harness.rules.layout import (
    DIVISIONS,
    MODEL_MAPPING_FILE,
    PERFORMANCE_RUN,
    AnyScenario,
    ResultPaths,
    is_submitter_folder,
    missing_scenarios,
    scenario_folders,
    scenario_of,
)
from harness.rules.mocks import MockKind
from harness.rules.rounds import Round, all_rounds, load_round

# From a folder of trees, to a tree, a division and a submitter.
_SEARCH_DEPTH = 3
# What MLCommons' Endpoints client leaves in place of LoadGen's logs.
_ENDPOINTS_SUMMARY = "performance/result_summary.json"


@dataclass(frozen=True)
class TreeCheck:
    results: list[CheckedResult]
    findings: list[Finding]
    # The round of each folder that holds divisions.
    rounds: dict[Path, str]

    @property
    def passed(self) -> bool | None:
        """None if it holds nothing that can be judged."""
        if has_errors(self.findings):
            return False
        return True if self.results else None

    @property
    def folders_not_judged(self) -> int:
        return sum(finding.rule == NOT_JUDGED for finding in self.findings)

    @property
    def submittable(self) -> bool:
        is_blocked = any(finding.blocks_submission for finding in self.findings)
        return bool(self.passed) and not self.mocks and not is_blocked

    @property
    def mocks(self) -> list[MockKind]:
        return list(dict.fromkeys(result.mock for result in self.results if result.mock))


def check_tree(
    path: Path, round_name: str | None = None, benchmark: Benchmark | None = None
) -> TreeCheck:
    """`path` is a tree, a folder of trees, or any folder in one.

    Unless given, the round is that of most logs. `benchmark` is that of the folders whose names do
    not tell.
    """
    submitters = list(_submitters_below(path, _SEARCH_DEPTH))
    if not submitters:
        path = path.resolve()
        submitters = _submitters_above(path)
    if not submitters:
        raise InputError(
            f"{path} holds neither LoadGen's logs ({DETAIL_LOG}) nor a submission "
            "(closed/SUBMITTER/results or open/SUBMITTER/results)."
        )
    submitters_by_root = defaultdict(list)
    for submitter in submitters:
        submitters_by_root[submitter.resolve().parent.parent].append(submitter)

    checker = _TreeChecker(path, benchmark)
    rounds = {}
    for root, members in submitters_by_root.items():
        round_ = load_round(round_name) if round_name else checker.recognise_round(members)
        rounds[root] = round_.name
        for submitter in members:
            checker.check_submitter(submitter, round_)
    tree = TreeCheck(checker.results, checker.inspection.findings, rounds)
    if not tree.results and not tree.folders_not_judged:
        tree.findings.append(Finding.error("no-results", f"{path} holds no result."))
    return tree


class _TreeChecker:
    def __init__(self, scope: Path, given: Benchmark | None) -> None:
        self.inspection = Inspection()
        self.results: list[CheckedResult] = []
        self._scope = scope
        self._given = given
        self._read_log = cache(read_detail_log)
        # By submitter and round.
        self._copy_finders: dict[tuple[str, str], CopyFinder] = defaultdict(
            lambda: CopyFinder(self.inspection)
        )

    def recognise_round(self, submitters: list[Path]) -> Round:
        """By the seeds of most logs, then by the layout, and else the latest."""
        log_counts: Counter[str] = Counter()
        for submitter in submitters:
            for path in submitter.glob(f"results/*/*/*/{PERFORMANCE_RUN}/{DETAIL_LOG}"):
                log = read_if_sound(path, self._read_log)
                if log is not None and log.round is not None:
                    log_counts[log.round.name] += 1
        layout = "A" if (submitters[0] / "measurements").is_dir() else "B"

        def fit(round_: Round) -> tuple[int, bool, str]:
            return log_counts[round_.name], round_.layout == layout, round_.name

        return max(all_rounds(), key=fit)

    def check_submitter(self, folder: Path, round_: Round) -> None:
        division = self._division_of(folder)
        mapping = self._model_mapping(folder) if division == "open" else {}
        self._check_systems_have_results(folder, round_)
        self._check_files(folder, round_)
        for system in _folders(folder / "results"):
            for benchmark_folder in self._folders_in_scope(system):
                name = str(mapping.get(benchmark_folder.name, benchmark_folder.name))
                rules = self._rules_of(benchmark_folder, name, round_)
                if rules is not None:
                    self._check_benchmark(benchmark_folder, name, rules, division)

    def _division_of(self, submitter: Path) -> str:
        name = submitter.resolve().parent.name
        if name not in DIVISIONS:
            message = f"{submitter} must stand in a folder called closed or open, not {name}."
            self.inspection.error("layout", message)
        return name.lower() if name.lower() in DIVISIONS else "closed"

    def _model_mapping(self, submitter: Path) -> dict[str, Any]:
        path = submitter / MODEL_MAPPING_FILE
        if not path.exists():
            return {}
        return paperwork.read_json(self.inspection, path, "benchmark") or {}

    def _check_systems_have_results(self, submitter: Path, round_: Round) -> None:
        systems = {folder.name for folder in _folders(submitter / "results")}
        for path in sorted(submitter.glob("systems/*.json")):
            if path.stem not in systems:
                message = f"{path} describes a system that has no folder in results/."
                self.inspection.warning("no-results", message)
        for folder in _folders(submitter / "measurements"):
            if round_.complete_paperwork and folder.name not in systems:
                message = f"{folder} is of a system that has no folder in results/."
                self.inspection.warning("no-results", message)

    def _check_files(self, submitter: Path, round_: Round) -> None:
        """Those within the scope alone."""
        division = submitter.resolve().parent
        root = division.parent
        scope = self._scope.resolve()
        if root.is_relative_to(scope):
            tree_files.check_root(self.inspection, root, round_)
        if division.is_relative_to(scope):
            tree_files.check_division(self.inspection, division, round_)
        folder = self._scope if self._scope.is_relative_to(submitter) else submitter
        tree_files.check_all_below(self.inspection, folder, root, round_)

    def _rules_of(self, folder: Path, name: str, round_: Round) -> Rules | None:
        """None, and a finding, for a benchmark's folder that cannot be judged."""
        benchmark = own_benchmark_in(folder) or self._benchmark_called(name)
        if benchmark is None:
            self.inspection.add([not_judged(folder)])
            return None
        if round_.name not in benchmark.rounds:
            rounds = ", ".join(benchmark.rounds)
            message = f"{folder}: round {round_.name} has no {benchmark.name}; {rounds} do."
            self.inspection.error("benchmark", message)
            return None
        return benchmark.in_round(round_.name)

    def _benchmark_called(self, name: str) -> Benchmark | None:
        if self._given is not None and self._given.is_called(name):
            return self._given
        return benchmark_named(name) or self._given

    def _check_benchmark(self, folder: Path, name: str, rules: Rules, division: str) -> None:
        # Submitters also write LoadGen's spelling, which the official checker takes.
        name = name.replace(rules.benchmark.loadgen_name, rules.benchmark.name)
        if name not in rules.benchmark.folders:
            self._report_unofficial_name(folder, name, rules, division)
        missing = missing_scenarios(rules, {each.name for each in _folders(folder)})
        if missing and division != "open":
            message = (
                f"{folder} has no {' and no '.join(missing)} result, "
                f"which the {division} division needs."
            )
            self.inspection.error("missing-scenario", message)
        for scenario_folder in self._folders_in_scope(folder):
            self._check_scenario(scenario_folder, name, rules, division)

    def _report_unofficial_name(self, folder: Path, name: str, rules: Rules, division: str) -> None:
        names = ", ".join(rules.benchmark.folders)
        message = f"{folder}: round {rules.round.name} has only {names}."
        if division == "open":
            message += f" Or map it to one in {MODEL_MAPPING_FILE}."
        if benchmark_named(name):
            self.inspection.error("benchmark", message)
        else:
            # Only --benchmark says what it is, so the tree may well be right.
            self.inspection.warning("benchmark", message)

    def _check_scenario(self, folder: Path, name: str, rules: Rules, division: str) -> None:
        scenario = _scenario_in_round(name, folder.name, rules)
        if scenario is None:
            message = f"{folder} is no scenario of {name} in round {rules.round.name}."
            self.inspection.error("unknown-scenario", message)
            return
        if (folder / _ENDPOINTS_SUMMARY).exists():
            message = (
                f"{folder} is from MLCommons' Endpoints client, not from LoadGen, "
                "so it was not judged."
            )
            self.inspection.info(NOT_JUDGED, message)
            return
        benchmark_folder = folder.parent
        system_folder = benchmark_folder.parent
        submitter = system_folder.parent.parent
        paths = ResultPaths(
            submitter, rules, system_folder.name, benchmark_folder.name, folder.name
        )
        checker = ResultChecker(
            inspection=self.inspection,
            read_log=self._read_log,
            copies=self._copy_finders[paths.submitter, rules.round.name],
            paths=paths,
            official_name=name,
            scenario=scenario,
            division=division,
        )
        self.results.append(checker.check())

    def _folders_in_scope(self, parent: Path) -> list[Path]:
        return [
            folder
            for folder in _folders(parent)
            if folder.is_relative_to(self._scope) or self._scope.is_relative_to(folder)
        ]


def _scenario_in_round(benchmark_name: str, folder_name: str, rules: Rules) -> AnyScenario | None:
    known_names = [name.lower() for group in scenario_folders(rules) for name in group]
    if folder_name.lower() not in known_names:
        return None
    scenario = scenario_of(benchmark_name, folder_name)
    if scenario == "interactive" and scenario not in rules.benchmark.limits:
        return None
    return scenario


def _submitters_below(folder: Path, depth: int) -> Iterator[Path]:
    if is_submitter_folder(folder):
        yield folder
    elif depth > 0:
        for child in _folders(folder):
            yield from _submitters_below(child, depth - 1)


def _submitters_above(path: Path) -> list[Path]:
    return [
        folder
        for folder in path.parents
        if is_submitter_folder(folder) and path.is_relative_to(folder / "results")
    ]


def _folders(parent: Path) -> list[Path]:
    return sorted(
        path for path in parent.glob("*") if path.is_dir() and not path.name.startswith(".")
    )
