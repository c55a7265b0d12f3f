"""Judge one test's folder of LoadGen logs, ours or anyone's."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from harness.base.files import read_text
from harness.base.findings import Finding, has_errors
from harness.check import check_accuracy
from harness.check.inspection import Inspection
from harness.data.checkpoint import read_json_object
from harness.logs.conformance import rule_breaches
from harness.logs.detail_log import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, DetailLog, read_detail_log
from harness.logs.test06 import REPORT_FILE
from harness.logs.verdict import Figures, judge
from harness.rules.fields import says_simulated
from harness.rules.floors import ACCURACY_FILE
from harness.rules.layout import scenario_of, target_of
from harness.rules.rounds import DEFAULT_ROUND, LatencyLimits, Mode, Round, Scenario, load_round, round_with_seeds
from harness.runs.record import RUN_FILE, RunRecord, read_record

_SUMMARY_RESULT = re.compile(r"^Result is\s*:\s*(\w+)", re.MULTILINE)
_SUMMARY_SCORE = re.compile(r"^(?:Completed tokens|Tokens) per second\s*:\s*(\d+\.?\d*(?:e\+\d\d)?)", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class LogCheck:
    scenario: Scenario
    mode: Mode
    # None for a TEST06 folder, which holds no seeds.
    round: str | None
    # From run.json; None for another harness's run.
    kind: str | None = None
    figures: Figures
    limits: LatencyLimits | None = None
    findings: list[Finding]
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


def check_log_folder(folder: Path, rules: Round | None = None, scenario: Scenario | None = None) -> LogCheck:
    """The round and the scenario are recognised, unless given."""
    if (folder / RUN_FILE).exists():
        return _check_own(folder, read_record(folder), rules, scenario)
    inspection = Inspection()
    benchmark, named = _place_in_a_tree(folder)
    simulated = _is_in_a_mock_tree(folder)
    if simulated:
        inspection.warning("simulated", f"{folder} is part of a mock submission: its figures are simulated.")
    if (folder / REPORT_FILE).exists() and not (folder / DETAIL_LOG).exists():
        scenario = scenario or named or ("offline" if "Skipped" in read_text(folder / REPORT_FILE) else "server")
        check_accuracy.check_test06_folder(inspection, folder, scenario == "offline")
        return LogCheck(
            scenario=scenario,
            mode="test06",
            round=None,
            figures=Figures(),
            findings=inspection.findings,
            barred=simulated,
        )

    log = read_detail_log(folder / DETAIL_LOG)
    rules = rules or round_of(log) or load_round(DEFAULT_ROUND)
    scenario = scenario or named or _logged_scenario(log, rules)
    mode, limits = mode_of(log), rules.limits_for(scenario)
    if benchmark and folder.resolve().name == "accuracy":
        check_mode(inspection, log, "accuracy")
    figures = check_logs(inspection, log, rules, scenario)
    if mode == "test06":
        check_accuracy.check_test06_log(inspection, folder / ACCURACY_LOG, log.is_offline)
    elif mode == "accuracy":
        is_open = folder.resolve().parts[-7:-6] == ("open",)
        target = None if is_open else target_of(benchmark or "99.9")
        file = None
        if (folder / ACCURACY_FILE).exists():
            file = check_accuracy.check_accuracy_file(inspection, folder, rules, target, rules.sample_count)
        else:
            inspection.add([_not_scored(folder)])
        if check_accuracy.is_truncated(folder / ACCURACY_LOG):
            check_accuracy.check_truncated_log(inspection, folder, file)
        else:
            check_accuracy.check_whole_log(inspection, folder, min(figures.sample_count or 0, 10**7), file)
    return LogCheck(
        scenario=scenario,
        mode=mode,
        round=rules.name,
        figures=figures,
        limits=limits,
        findings=inspection.findings,
        barred=simulated,
    )


def check_logs(inspection: Inspection, log: DetailLog, rules: Round, scenario: Scenario) -> Figures:
    """Hold a detail log, and the summary beside it, to a round's rules."""
    verdict = judge(log, rules.limits.get(scenario))
    inspection.add(_naming(log.path, finding) for finding in verdict.findings)
    if not log.is_audit:
        inspection.add(rule_breaches(log, rules, scenario))
    _check_summary(inspection, log)
    return verdict.figures


def check_mode(inspection: Inspection, log: DetailLog, wanted: Mode) -> bool:
    if (mode := mode_of(log)) != wanted:
        inspection.error("test-mode", f"{log.path} is the log of a run in {mode} mode, where {wanted} mode is needed.")
    return mode == wanted


def mode_of(log: DetailLog) -> Mode:
    return "accuracy" if log.is_accuracy else "test06" if log.is_audit else "performance"


def round_of(log: DetailLog) -> Round | None:
    return round_with_seeds(log.seeds) if log.seeds else None


def _check_own(folder: Path, record: RunRecord, rules: Round | None, scenario: Scenario | None) -> LogCheck:
    """The logs are judged afresh, as the kind of run that run.json says they are."""
    inspection = Inspection()
    rules, scenario = rules or load_round(record.round), scenario or record.scenario
    limits = record.limits if scenario == record.scenario else rules.limits_for(scenario)
    as_it_ran = (rules.name, scenario) == (record.round, record.scenario)
    figures, log = Figures(), None
    if record.status == "finished":
        log = inspection.read(folder / DETAIL_LOG, read_detail_log, "damaged-log")
    else:
        inspection.error("unfinished", f"{folder / RUN_FILE}: the run did not finish; its status is {record.status}.")
    if log is not None and check_mode(inspection, log, record.mode):
        verdict = judge(log, limits, trial=record.short, time_scale=record.time_scale)
        figures = verdict.figures
        inspection.add(verdict.findings)
        _check_summary(inspection, log)
        if record.mode == "test06":
            check_accuracy.check_test06_log(inspection, folder / ACCURACY_LOG, log.is_offline, record.eos_ids)
        elif record.kind == "full" or not as_it_ran:
            inspection.add(rule_breaches(log, rules, scenario))
        if record.mode == "accuracy":
            samples, file = record.figures.sample_count or 0, None
            if (folder / ACCURACY_FILE).exists():
                target = target_of(rules.benchmarks[-1]) if record.kind == "full" else None
                file = check_accuracy.check_accuracy_file(inspection, folder, rules, target, samples)
            else:
                inspection.add([_not_scored(folder)])
            check_accuracy.check_whole_log(inspection, folder, samples, file)
    # What only the run itself could see. A folder that has moved gives the rest again under its new name.
    judged = {finding.rule for finding in inspection.findings}
    inspection.add(finding for finding in record.findings if finding.rule not in judged)
    return LogCheck(
        scenario=scenario,
        mode=record.mode,
        round=rules.name,
        kind=record.kind,
        figures=figures,
        limits=limits,
        findings=inspection.findings,
        barred=not record.submittable,
    )


def _check_summary(inspection: Inspection, log: DetailLog) -> None:
    path = log.path.with_name(SUMMARY_LOG)
    text = inspection.read(path, read_text, "summary-mismatch")
    if text is None or mode_of(log) != "performance" or not log.is_complete:
        return
    result, score = _SUMMARY_RESULT.search(text), _SUMMARY_SCORE.search(text)
    logged = log.number("result_tokens_per_second" if log.is_offline else "result_completed_tokens_per_second")
    validity = log.values.get("result_validity")
    # The detail log keeps six digits, and the summary two decimals.
    same_score = logged is None or (score and math.isclose(float(score[1]), logged, rel_tol=1e-5, abs_tol=0.01))
    if not same_score or result is None or result[1] != validity:
        inspection.error(
            "summary-mismatch",
            f"{path} says {result[1] if result else 'no result'} and {score[1] if score else 'no'} tokens/s, but the "
            f"detail log {validity} and {logged}. They are not from one run, or one was edited.",
        )


def _logged_scenario(log: DetailLog, rules: Round) -> Scenario:
    if log.is_offline:
        return "offline"
    limits = rules.limits.get("interactive")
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


def _not_scored(folder: Path) -> Finding:
    return Finding.info("not-scored", f"{folder} has no {ACCURACY_FILE} yet. `tokenrig score` judges the answers.")
