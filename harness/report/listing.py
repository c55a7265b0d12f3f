"""A row for each run, from its record alone, so that a thousand take a second."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from harness.logs.detail_log import DETAIL_LOG
from harness.report.discovery import Source
from harness.runs.record import RUN_FILE, read_record


@dataclass(frozen=True, kw_only=True)
class Row:
    folder: Path
    started_at: datetime
    system: str
    benchmark: str | None
    scenario: str
    mode: str
    # None for another harness's logs.
    kind: str | None
    verdict: str
    passed: bool
    qps: float | None
    tokens_per_second: float | None
    ttft_p99_ms: float | None
    tpot_p99_ms: float | None
    # "search" or "sweep", if `folder` is one and the figures are those of its highest pass.
    part_of: str | None = None


def read_row(source: Source) -> Row:
    folder, search = source.folder, source.search
    benchmark: str | None
    scenario: str
    if (folder / RUN_FILE).exists():
        record = read_record(folder)
        system, benchmark, kind, figures = record.system, record.benchmark, str(record.kind), record.figures
        scenario, mode, started_at = record.scenario, record.mode, record.started_at.astimezone(UTC)
        verdict = ("passed" if record.passed else "failed") if record.status == "finished" else str(record.status)
    else:
        from harness.report.result import load_result  # slow to import

        result = load_result(source)
        system, benchmark, kind, figures = result.system, result.benchmark, result.kind or "", result.check.figures
        scenario, mode, verdict = result.check.scenario, result.check.mode, result.verdict
        started_at = datetime.fromtimestamp(int((folder / DETAIL_LOG).stat().st_mtime), UTC)
    if search:
        verdict = ("passed" if search.qps else "failed") if search.status == "finished" else search.status
    part_of = "search" if search else "sweep" if source.sweep else None
    return Row(
        folder=(folder.parent if part_of else folder).absolute(),
        started_at=started_at,
        system=system,
        benchmark=benchmark,
        scenario=scenario,
        mode=mode,
        kind=kind or None,
        verdict=verdict,
        passed=verdict == "passed",
        qps=search.qps if search else figures.target_qps,
        tokens_per_second=figures.tokens_per_second if mode == "performance" else None,
        ttft_p99_ms=figures.ttft_p99_ms,
        tpot_p99_ms=figures.tpot_p99_ms,
        part_of=part_of,
    )
