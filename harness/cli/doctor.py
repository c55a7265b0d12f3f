"""`tokenrig doctor`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from harness.base.console import print_findings
from harness.base.findings import has_errors
from harness.cli import options
from harness.cli.output import finish


def doctor(
    system: options.System = "demo",
    model: options.Model = None,
    dataset: options.Dataset = None,
    user_conf: options.UserConf = None,
    round_name: options.Round = None,
    assignments: options.Set = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the runs will be written.")] = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Check the host, checkpoint, dataset and settings. Loads no weights and changes nothing."""
    from harness.runs.checkup import examine

    choices = options.choices(system, assignments, user_conf, model=model, dataset=dataset, round=round_name)
    findings = examine(choices, out.expanduser())
    passed = not has_errors(findings)

    def show(console: Console) -> None:
        print_findings(console, findings)
        console.print("Ready to run." if passed else "Not ready: mend the errors above.")

    finish({"passed": passed, "findings": findings}, show, as_json=as_json, passed=passed)
