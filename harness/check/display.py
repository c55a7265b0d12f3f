"""Checked logs and trees, for a terminal."""

from rich.console import Console
from rich.text import Text

from harness.base.console import print_findings
from harness.check.log_folder import LogCheck
from harness.check.tree import TreeCheck
from harness.runs.summary import KIND_LABELS, UNVERIFIED, print_figures


def print_verdict(console: Console, passed: bool, title: str) -> None:
    console.print(Text.assemble(("PASSED", "bold green") if passed else ("FAILED", "bold red"), f" {title}"))


def print_log_check(console: Console, check: LogCheck) -> None:
    standing = "submittable" if check.submittable else "not submittable"
    notes = [KIND_LABELS.get(check.kind or ""), check.round and f"round {check.round}", standing]
    print_verdict(console, check.passed, f"{check.scenario.title()} {check.mode} ({', '.join(filter(None, notes))})")
    if check.mode == "performance":
        print_figures(console, check.figures, check.limits)
    print_findings(console, check.findings)


def print_results(console: Console, tree: TreeCheck) -> None:
    heading = None
    for result in tree.results:
        if heading != (
            heading
            := f"{result.rules.round.name} {result.division}/{result.submitter} {result.system} {result.benchmark}"
        ):
            console.print(heading, style="bold")
        figures, parts = result.figures, []
        if figures.tokens_per_second is not None:
            parts.append(f"{figures.tokens_per_second:,.10g} tokens/s")
        if figures.ttft_p99_ms is not None and figures.tpot_p99_ms is not None:
            parts.append(f"p99 TTFT {figures.ttft_p99_ms:,.1f} ms, TPOT {figures.tpot_p99_ms:,.1f} ms")
        if result.accuracy is not None:
            parts.append(
                ", ".join(f"{name} {result.accuracy[name]:.6g}" for name in result.rules.benchmark.accuracy.scores)
            )
        console.print(f"  {result.scenario.title():<12}{'; '.join(parts)}")
    console.print(UNVERIFIED, style="dim")
