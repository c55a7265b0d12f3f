"""Check a compliance test's folder in a tree."""

from pathlib import Path

from harness.base.files import read_text
from harness.check.copies import answers_sha256
from harness.check.inspection import Inspection, read_if_sound
from harness.logs import figure_tests
from harness.logs.accuracy_log import is_truncated
from harness.logs.compliance import verifier_of
from harness.logs.detail_log import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, read_detail_log
from harness.logs.figures import read_figures
from harness.logs.verification import Conditions
from harness.rules.compliance import ComplianceTest, compliance_test
from harness.rules.floors import ACCURACY_FILE, parse_accuracy_file
from harness.rules.layout import PERFORMANCE_RUN

# In a compliance test's folder.
DETAIL_LOG_OF_TEST = f"{PERFORMANCE_RUN}/{DETAIL_LOG}"


def check_compliance(
    inspection: Inspection, folder: Path, name: str, conditions: Conditions
) -> None:
    """The official checker believes a test's report. Here its logs must bear that out."""
    test = compliance_test(name)
    if test is None:
        inspection.error("compliance", f"{folder}: tokenrig knows no test called {name}.")
        return
    verifier = verifier_of(test)
    findings = inspection.read(
        folder / test.report_file,
        lambda path: verifier.check_report(path, conditions),
        f"{test.mode}-report",
    )
    inspection.add(findings or [])
    if not test.judges_figure:
        _verify_answers(inspection, folder, test, conditions)
    elif findings is not None:
        _check_cut_log(inspection, folder, test)
        _check_detail_log(inspection, folder, test, conditions)


def _verify_answers(
    inspection: Inspection, folder: Path, test: ComplianceTest, conditions: Conditions
) -> None:
    verification = inspection.read(
        folder / "accuracy" / ACCURACY_LOG,
        lambda path: verifier_of(test).verify(path, conditions),
        f"{test.mode}-log",
    )
    if verification is not None:
        inspection.add(verification.findings)


def _check_cut_log(inspection: Inspection, folder: Path, test: ComplianceTest) -> None:
    """Its two ends cannot be judged, but a report of ours names the hash of the whole."""
    log = folder / "accuracy" / ACCURACY_LOG
    if not inspection.require(log):
        return
    if answers_sha256(log) is None:
        message = f"{log} holds no answers. Run {test.name} again, with its audit.config."
        inspection.error(f"{test.mode}-log", message)
    if not is_truncated(log):
        return
    report = folder / test.report_file
    hash_file = log.with_name(ACCURACY_FILE)
    logged = parse_accuracy_file(read_if_sound(hash_file, read_text) or "").hashes
    reported = parse_accuracy_file(read_text(report)).hashes
    if not logged:
        message = f"{log} is truncated, and {hash_file} does not give the hash of the whole."
        inspection.warning("accuracy-hash", message)
    elif reported and reported != logged:
        inspection.error("accuracy-hash", f"{report} is the report of another log than {log}.")


def _check_detail_log(
    inspection: Inspection, folder: Path, test: ComplianceTest, conditions: Conditions
) -> None:
    """Latencies are not judged, and accepted tests have summaries that say INVALID."""
    path = folder / DETAIL_LOG_OF_TEST
    inspection.require(path.with_name(SUMMARY_LOG))
    log = inspection.read(path, read_detail_log, "damaged-log")
    if log is None:
        return
    if log.mode != test.mode:
        message = f"{path} is the log of a run in {log.mode} mode, where {test.mode} is needed."
        inspection.error("test-mode", message)
        return
    if log.is_offline != conditions.offline:
        logged = log.values.get("effective_scenario")
        message = f"{path} is from a test in {logged}. Each scenario needs its own {test.name}."
        inspection.error("scenario", message)
    if log.errors:
        message = (
            f"{path}: LoadGen logged {len(log.errors):,} error(s), which the official checker "
            f"does not look for in {test.name}. The first: {log.errors[0].strip():.200}"
        )
        inspection.warning("loadgen-error", message)
    figures = read_figures(log)
    inspection.add(figure_tests.judge_count(test, path, figures.sample_count or 0, conditions))
    compare = verifier_of(test).compare_with_loadgen
    if compare is not None:
        inspection.add(compare(folder / test.report_file, figures, conditions))
