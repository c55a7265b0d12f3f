"""Check whole submission trees: all that the official checker asks of this benchmark, and what it overlooks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.base.errors import InputError
from harness.base.findings import Finding, has_errors
from harness.check import accuracy, paperwork
from harness.check.inspection import Inspection
from harness.check.log_folder import check_logs
from harness.logs.detail_log import DETAIL_LOG, DetailLog, read_detail_log
from harness.logs.figures import Figures
from harness.rules.benchmarks import Rules, load_rules
from harness.rules.layout import (
    DIVISIONS,
    MODEL_MAPPING_FILE,
    Slot,
    has_interactive_folder,
    missing_scenarios,
    scenario_of,
    target_of,
)
from harness.rules.rounds import Round, Scenario, all_rounds

# From a folder of trees, to a tree, a division and a submitter.
_SEARCH_DEPTH = 3
# Accuracy and performance runs must give the same answers. Published ones agree within 0.3%.
_LENGTH_TOLERANCE = 0.05


@dataclass(frozen=True)
class CheckedResult:
    division: str
    submitter: str
    system: str
    benchmark: str
    scenario: Scenario
    rules: Rules
    figures: Figures
    accuracy: dict[str, float] | None


@dataclass(frozen=True)
class TreeCheck:
    results: list[CheckedResult]
    findings: list[Finding]
    # The round of each folder that holds divisions.
    rounds: dict[Path, str]

    @property
    def passed(self) -> bool:
        return not has_errors(self.findings)

    @property
    def submittable(self) -> bool:
        return self.passed and not any(finding.rule == "simulated" for finding in self.findings)


def check_tree(path: Path, round_name: str | None = None) -> TreeCheck:
    """`path` is a tree, a folder of trees, or any folder in one. Unless given, the round is that of most logs."""
    submitters = list(_submitters_below(path, _SEARCH_DEPTH))
    if not submitters:
        path = path.resolve()
        submitters = [
            folder for folder in path.parents if _is_submitter(folder) and folder / "results" in (path, *path.parents)
        ]
    if not submitters:
        raise InputError(
            f"{path} holds neither LoadGen's logs ({DETAIL_LOG}) nor a submission (closed/SUBMITTER/results or "
            "open/SUBMITTER/results)."
        )
    trees = defaultdict(list)
    for submitter in submitters:
        trees[submitter.resolve().parent.parent].append(submitter)
    checker = _Checker(path)
    rounds = {}
    for root, members in trees.items():
        tree_rules = load_rules(round_name or checker.recognise_round(members).name)
        rounds[root] = tree_rules.round.name
        for submitter in members:
            checker.check_submitter(submitter, tree_rules)
    if not checker.results:
        checker.inspection.error("no-results", f"{path} holds no result that can be judged.")
    return TreeCheck(checker.results, checker.inspection.findings, rounds)


class _Checker:
    def __init__(self, scope: Path) -> None:
        self.inspection = Inspection()
        self.results: list[CheckedResult] = []
        self._scope = scope
        self._read_log = cache(read_detail_log)
        # The first place at which each run was seen, by what only that run can have.
        self._seen: dict[tuple[object, ...], Path] = {}

    def recognise_round(self, submitters: list[Path]) -> Round:
        names: Counter[str] = Counter()
        for submitter in submitters:
            for path in submitter.glob(f"results/*/*/*/performance/run_1/{DETAIL_LOG}"):
                log = Inspection().read(path, self._read_log, "")
                if log is not None and log.round:
                    names[log.round.name] += 1
        layout = "A" if (submitters[0] / "measurements").is_dir() else "B"
        return max(all_rounds(), key=lambda rules: (names[rules.name], rules.layout == layout, rules.name))

    def check_submitter(self, folder: Path, rules: Rules) -> None:
        inspection, division = self.inspection, folder.resolve().parent.name
        if division not in DIVISIONS:
            inspection.error("layout", f"{folder} must stand in a folder called closed or open, not {division}.")
            division = division.lower() if division.lower() in DIVISIONS else "closed"
        mapping = {}
        if division == "open" and (folder / MODEL_MAPPING_FILE).exists():
            mapping = paperwork.read_json(inspection, folder / MODEL_MAPPING_FILE, "benchmark") or {}
        systems = _folders(folder / "results")
        for path in sorted(folder.glob("systems/*.json")):
            if path.stem not in [system.name for system in systems]:
                inspection.warning("no-results", f"{path} describes a system that has no folder in results/.")
        for benchmark in (benchmark for system in systems for benchmark in _folders(system)):
            name = benchmark.name if benchmark.name in rules.benchmark.folders else mapping.get(benchmark.name)
            if not self._is_in_scope(benchmark):
                continue
            if name in rules.benchmark.folders:
                self._check_benchmark(benchmark, str(name), rules, division)
            elif re.search(r"llama.?2", str(name or benchmark.name).lower()):
                remedy = f" Or map it to one in {MODEL_MAPPING_FILE}." if division == "open" else ""
                message = (
                    f"{benchmark}: round {rules.round.name} has only {', '.join(rules.benchmark.folders)}.{remedy}"
                )
                inspection.error("benchmark", message)
                self._check_benchmark(benchmark, benchmark.name, rules, division)
            else:
                inspection.add(
                    [Finding.info("other-benchmark", f"{benchmark} is another benchmark; it was not checked.")]
                )

    def _check_benchmark(self, folder: Path, benchmark: str, rules: Rules, division: str) -> None:
        names = [scenario.name for scenario in _folders(folder)]
        if division != "open" and (missing := missing_scenarios(rules, set(names))):
            message = f"{folder} has no {' and no '.join(missing)} result, which the {division} division needs."
            self.inspection.error("missing-scenario", message)
        for name in names:
            scenario = scenario_of(benchmark, name)
            if scenario is None or (name.lower() == "interactive" and not has_interactive_folder(rules)):
                self.inspection.error(
                    "unknown-scenario", f"{folder / name} is no scenario of round {rules.round.name}."
                )
            elif self._is_in_scope(folder / name):
                slot = Slot(folder.parents[2], rules, folder.parent.name, folder.name, name)
                self._check_result(slot, benchmark, scenario, division)

    def _check_result(self, slot: Slot, benchmark: str, scenario: Scenario, division: str) -> None:
        inspection, rules, closed = self.inspection, slot.rules, division != "open"
        figures = Figures()
        if log := self._open_log(slot, slot.performance):
            limits = rules.benchmark.limits.get(scenario)
            figures = check_logs(inspection, log, "performance", limits, held_to=(rules, scenario))
        if log := self._open_log(slot, slot.accuracy):
            check_logs(inspection, log, "accuracy", None, held_to=(rules, scenario))
        target = target_of(benchmark) if closed else None
        file = accuracy.check_accuracy_file(
            inspection, slot.accuracy, rules.benchmark, target, rules.benchmark.sample_count
        )
        accuracy.check_truncated_log(inspection, slot.accuracy, file)
        if file is not None:
            self._compare_lengths(slot, figures, file.figures["tokens_per_sample"])
            for sha256 in file.hashes:
                self._note_run(slot, slot.accuracy, sha256)
        if closed:
            accuracy.check_test06_folder(inspection, slot.test06, scenario == "offline", rules.benchmark.eos_ids)
        paperwork.check_system(inspection, slot, division)
        paperwork.check_measurements(inspection, slot, scenario, figures, closed)
        submitter, scores = slot.submitter_folder.resolve().name, file.figures if file else None
        self.results.append(
            CheckedResult(division, submitter, slot.system, slot.benchmark, scenario, rules, figures, scores)
        )

    def _open_log(self, slot: Slot, folder: Path) -> DetailLog | None:
        log = self.inspection.read(folder / DETAIL_LOG, self._read_log, "damaged-log")
        if log is not None and "power_begin" in log.values:
            self._note_run(slot, log.path, f"{log.values['power_begin']} {log.values.get('power_end')}")
        return log

    def _note_run(self, slot: Slot, path: Path, mark: str) -> None:
        """One run may stand under both the 99% and the 99.9% name, but not twice under one."""
        first = self._seen.setdefault((slot.results.parent, mark), path)
        if first != path:
            self.inspection.error("copied-run", f"{path} is from the same run as {first}. Each test needs its own.")

    def _compare_lengths(self, slot: Slot, figures: Figures, accuracy_tokens: float) -> None:
        if figures.tokens_per_second and figures.samples_per_second:
            tokens = figures.tokens_per_second / figures.samples_per_second
            if abs(tokens - accuracy_tokens) > _LENGTH_TOLERANCE * accuracy_tokens:
                self.inspection.error(
                    "length-mismatch",
                    f"{slot.results}: answers average {tokens:.1f} tokens in the performance run and "
                    f"{accuracy_tokens} in the accuracy run. Both must use the same model and settings.",
                )

    def _is_in_scope(self, folder: Path) -> bool:
        return folder.is_relative_to(self._scope) or self._scope.is_relative_to(folder)


def _is_submitter(folder: Path) -> bool:
    if folder.resolve().parent.name in DIVISIONS:
        return (folder / "results").is_dir() or (folder / "systems").is_dir()
    return (folder / "results").is_dir() and (folder / "systems").is_dir()


def _submitters_below(folder: Path, depth: int) -> Iterator[Path]:
    if _is_submitter(folder):
        yield folder
    elif depth:
        for child in _folders(folder):
            yield from _submitters_below(child, depth - 1)


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("*") if path.is_dir() and not path.name.startswith("."))
