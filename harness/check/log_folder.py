"""Judge one test's folder of LoadGen logs, ours or anyone's."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.base.files import read_json_object, read_text
from harness.base.findings import Finding, has_errors
from harness.check import accuracy
from harness.check.inspection import Inspection
from harness.logs.detail_log import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, DetailLog, read_detail_log
from harness.logs.figures import Figures
from harness.logs.test06 import REPORT_FILE
from harness.logs.verdict import judge
from harness.rules.benchmarks import Rules, Target, load_rules
from harness.rules.fields import says_simulated
from harness.rules.floors import ACCURACY_FILE
from harness.rules.layout import scenario_of, target_of
from harness.rules.rounds import LatencyLimits, Mode, Scenario
from harness.runs.record import RUN_FILE, RunRecord, read_record


@dataclass(frozen=True)
class LogCheck:
    scenario: Scenario
    mode: Mode
    findings: list[Finding]
    figures: Figures = field(default_factory=Figures)
    # None for a TEST06 folder, which holds no seeds.
    round: str | None = None
    limits: LatencyLimits | None = None
    # From run.json; None for another harness's run.
    kind: str | None = None
    # Whether anything but these findings bars it.
    barred: bool = False

    @property
    def passed(self) -> bool:
        return not has_errors(self.findings)

    @property
    def submittable(self) -> bool:
        return self.passed and not self.barred


def holds_one_test(folder: Path) -> bool:
    return any((folder / name).exists() for name in (DETAIL_LOG, SUMMARY_LOG, RUN_FILE, REPORT_FILE))


def check_log_folder(folder: Path, round_name: str | None = None, scenario: Scenario | None = None) -> LogCheck:
    """The round and the scenario are recognised, unless given."""
    if (folder / RUN_FILE).exists():
        return _check_own(folder, read_record(folder), round_name, scenario)
    inspection = Inspection()
    benchmark, named = _place_in_a_tree(folder)
    if simulated := _is_in_a_mock_tree(folder):
        inspection.warning("simulated", f"{folder} is part of a mock submission: its figures are simulated.")
    if (folder / REPORT_FILE).exists() and not (folder / DETAIL_LOG).exists():
        scenario = scenario or named or ("offline" if "Skipped" in read_text(folder / REPORT_FILE) else "server")
        accuracy.check_test06_folder(inspection, folder, scenario == "offline", load_rules().benchmark.eos_ids)
        return LogCheck(scenario, "test06", inspection.findings, barred=simulated)

    log = read_detail_log(folder / DETAIL_LOG)
    rules = load_rules(round_name or (log.round.name if log.round else None))
    scenario = scenario or named or _logged_scenario(log, rules)
    mode = "accuracy" if benchmark and folder.resolve().name == "accuracy" else log.mode
    limits, eos_ids = rules.limits_for(scenario), rules.benchmark.eos_ids
    figures = check_logs(inspection, log, mode, limits, held_to=(rules, scenario), eos_ids=eos_ids)
    if log.is_accuracy:
        is_open = folder.resolve().parts[-7:-6] == ("open",)
        target = None if is_open else target_of(benchmark or "99.9")
        _check_answers(inspection, folder, rules, target, min(figures.sample_count or 0, 10**7))
    return LogCheck(scenario, log.mode, inspection.findings, figures, rules.round.name, limits, barred=simulated)


def check_logs(inspection: Inspection, log: DetailLog, mode: Mode, limits: LatencyLimits | None, **how: Any) -> Figures:
    """Judge a test that should be in this mode. `how` is for `judge`."""
    if log.mode != mode:
        message = f"{log.path} is the log of a run in {log.mode} mode, where {mode} mode is needed."
        inspection.error("test-mode", message)
        return Figures()
    inspection.has(log.path.with_name(SUMMARY_LOG))
    rule = "test06-log" if mode == "test06" else "summary-mismatch"
    verdict = inspection.read(log.path, lambda _: judge(log, limits, **how), rule)
    inspection.add(_naming(log.path, finding) for finding in (verdict.findings if verdict else ()))
    return verdict.figures if verdict else Figures()


def _check_own(folder: Path, record: RunRecord, round_name: str | None, scenario: Scenario | None) -> LogCheck:
    """The logs are judged afresh, as the kind of run that run.json says they are."""
    inspection, figures = Inspection(), Figures()
    rules, scenario = record.rules.benchmark.in_round(round_name or record.round), scenario or record.scenario
    limits = record.limits if scenario == record.scenario else rules.limits_for(scenario)
    as_it_ran = (rules.round.name, scenario) == (record.round, record.scenario)
    if record.status != "finished":
        inspection.error("unfinished", f"{folder / RUN_FILE}: the run did not finish; its status is {record.status}.")
    elif log := inspection.read(folder / DETAIL_LOG, read_detail_log, "damaged-log"):
        held_to = (rules, scenario) if record.kind == "full" or not as_it_ran else None
        how = {"trial": record.short, "time_scale": record.time_scale, "eos_ids": record.eos_ids}
        figures = check_logs(inspection, log, record.mode, limits, held_to=held_to, **how)
        if record.mode == log.mode == "accuracy":
            target = rules.benchmark.targets[-1] if record.kind == "full" else None
            _check_answers(inspection, folder, rules, target, record.figures.sample_count or 0)
    # What only the run itself could see. A folder that has moved gives the rest again under its new name.
    judged = {finding.rule for finding in inspection.findings}
    inspection.add(finding for finding in record.findings if finding.rule not in judged)
    barred = not record.submittable
    return LogCheck(scenario, record.mode, inspection.findings, figures, rules.round.name, limits, record.kind, barred)


def _check_answers(inspection: Inspection, folder: Path, rules: Rules, target: Target | None, samples: int) -> None:
    file = None
    if (folder / ACCURACY_FILE).exists():
        file = accuracy.check_accuracy_file(inspection, folder, rules.benchmark, target, samples)
    else:
        message = f"{folder} has no {ACCURACY_FILE} yet. `tokenrig score` judges the answers."
        inspection.add([Finding.info("not-scored", message)])
    if accuracy.is_truncated(folder / ACCURACY_LOG) and not (folder / RUN_FILE).exists():
        accuracy.check_truncated_log(inspection, folder, file)
    else:
        accuracy.check_whole_log(inspection, folder, samples, file)


def _logged_scenario(log: DetailLog, rules: Rules) -> Scenario:
    if log.is_offline:
        return "offline"
    limits = rules.benchmark.limits.get("interactive")
    asked_ns = [log.number(f"requested_server_{name}_latency") for name in ("ttft", "tpot")]
    return "interactive" if limits and asked_ns == [limits.ttft_ms * 1e6, limits.tpot_ms * 1e6] else "server"


def _place_in_a_tree(folder: Path) -> tuple[str | None, Scenario | None]:
    """The benchmark and the scenario, if the folder's name and its parents' are those of a submission."""
    match folder.resolve().parts:
        case [*_, benchmark, scenario, "performance", "run_1"] | [*_, benchmark, scenario, "accuracy" | "TEST06"]:
            return (benchmark if "-99" in benchmark else None), scenario_of(benchmark, scenario)
    return None, None


def _is_in_a_mock_tree(folder: Path) -> bool:
    for system in folder.resolve().parents:
        path = system.parent.parent / "systems" / f"{system.name}.json"
        if path.is_file():
            return says_simulated(Inspection().read(path, read_json_object, "") or {})
    return False


def _naming(path: Path, finding: Finding) -> Finding:
    return finding if str(path) in finding.message else replace(finding, message=f"{path}: {finding.message}")
