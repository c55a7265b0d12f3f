"""Bars: the warnings that keep a result from being submitted."""

from collections.abc import Iterable

from rich.console import Console

from harness.base.console import print_findings
from harness.base.findings import Finding

_PREFIX = "Not submittable: "


def bar(rule: str, reason: str) -> Finding:
    return Finding.warning(rule, f"{_PREFIX}{reason}.")


def is_bar(finding: Finding) -> bool:
    return finding.severity == "warning" and finding.message.startswith(_PREFIX)


def print_calmly(console: Console, findings: Iterable[Finding], *, why: bool = False) -> None:
    """The bars as one line that gives the first, unless `why` asks for each. Then the other findings."""
    findings = list(findings)
    if (bars := list(filter(is_bar, findings))) and not why:
        more = f" --why gives all {len(bars)} reasons." if len(bars) > 1 else ""
        console.print(bars[0].message + more)
        findings = [finding for finding in findings if not is_bar(finding)]
    print_findings(console, findings)
