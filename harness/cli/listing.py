"""`tokenrig list`."""

from datetime import datetime
from enum import StrEnum
from fnmatch import fnmatchcase
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from harness.base.console import print_findings
from harness.base.text import one_line
from harness.cli import options
from harness.cli.output import finish
from harness.cli.run import ModeName, ScenarioName

if TYPE_CHECKING:
    from harness.report.listing import Row


class KindName(StrEnum):
    full = "full"
    trial = "trial"
    rehearsal = "rehearsal"
    simulated = "simulated"


class Order(StrEnum):
    date = "date"
    score = "score"
    ttft = "ttft"
    tpot = "tpot"
    system = "system"


def list_runs(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", show_default="results")] = None,
    system: Annotated[str, typer.Option(metavar="NAME", help="With * for any text.")] = "*",
    benchmark: Annotated[str | None, typer.Option(metavar="NAME|FILE")] = None,
    scenario: Annotated[ScenarioName | None, typer.Option(case_sensitive=False)] = None,
    mode: Annotated[ModeName | None, typer.Option(case_sensitive=False)] = None,
    kind: Annotated[KindName | None, typer.Option(case_sensitive=False)] = None,
    passed: Annotated[
        bool | None, typer.Option("--passed/--failed", help="Only those that passed, or did not.")
    ] = None,
    since: Annotated[datetime | None, typer.Option(metavar="YYYY-MM-DD", help="In local time.")] = None,
    sort: Annotated[Order, typer.Option(case_sensitive=False, help="The newest or the best first.")] = Order.date,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many.")] = None,
    as_json: options.Json = False,
) -> None:
    """List runs, with filters."""
    from harness.report.discovery import read_tests
    from harness.report.listing import read_row
    from harness.rules.benchmarks import load_benchmark
    from harness.runs.folder import RESULTS

    name = benchmark and load_benchmark(benchmark).name
    wanted = {"benchmark": name, "scenario": scenario, "mode": mode, "kind": kind, "passed": passed}
    found, findings = read_tests([folder or RESULTS] if folder or RESULTS.exists() else [], read_row)
    rows = [
        row
        for row in sorted(found, key=lambda row: (row.started_at, row.folder), reverse=True)
        if all(value in (None, getattr(row, key)) for key, value in wanted.items())
        and fnmatchcase(row.system.lower(), system.lower())
        and (since is None or row.started_at >= since.astimezone())
    ]
    rows = (rows if sort == Order.date else sorted(rows, key=lambda row: _rank(row, sort)))[:limit]

    def show(console: Console) -> None:
        if rows:
            console.print(_table(rows))
        print_findings(console, findings)
        console.print(f"{len(rows):,} of {len(found):,} run(s) in {folder or RESULTS}.")
        options.print_next(
            console, *(_next_command(rows) if rows else ["list", folder or RESULTS] if found else ["run", "offline"])
        )

    finish({"runs": rows, "findings": findings}, show, as_json=as_json)


def _rank(row: "Row", order: Order) -> tuple[bool, float | str]:
    score = row.tokens_per_second and -row.tokens_per_second
    value = {"score": score, "ttft": row.ttft_p99_ms, "tpot": row.tpot_p99_ms}.get(order, row.system)
    return (True, 0) if value is None else (False, value)


def _table(rows: list["Row"]) -> str:
    """Plain text, since Rich would take seconds over a thousand rows."""
    numbers = {"queries/s": ",g", "tokens/s": ",.1f", "TTFT p99": ",.0f", "TPOT p99": ",.1f"}
    lines = [["started", "system", "benchmark", "test", "kind", "verdict", *numbers, "folder"]]
    for row in rows:
        values = (row.qps, row.tokens_per_second, row.ttft_p99_ms, row.tpot_p99_ms)
        figures = [
            "-" if value is None else format(value, form) for value, form in zip(values, numbers.values(), strict=True)
        ]
        test = f"{row.scenario} {row.part_of or row.mode}".removesuffix(" performance")
        words = [row.system, row.benchmark or "unknown", test, row.kind or "logs", row.verdict]
        lines.append(
            [f"{row.started_at.astimezone():%Y-%m-%d %H:%M}", *map(one_line, words), *figures, one_line(_path(row))]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    forms = [f"{'>' if title in numbers else '<'}{width}" for title, width in zip(lines[0], widths, strict=True)]
    return "\n".join("  ".join(map(format, line, forms)).rstrip() for line in lines)


def _path(row: "Row") -> str:
    return str(row.folder.relative_to(Path.cwd()) if row.folder.is_relative_to(Path.cwd()) else row.folder)


def _next_command(rows: list["Row"]) -> list[str]:
    first, work = rows[0], attrgetter("benchmark", "scenario", "mode", "kind", "part_of")
    other = next((row for row in rows[1:] if work(row) == work(first)), None)
    return ["compare", _path(other), _path(first)] if other else ["report", _path(first)]
