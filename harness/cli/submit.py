"""`tokenrig submit`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from harness.base.console import make_console, print_findings
from harness.base.errors import InputError
from harness.cli import options
from harness.cli.check import OfficialChecker, results_as_json
from harness.cli.output import finish
from harness.cli.run import ScenarioName
from harness.cli.score import Target, TargetName


class DivisionName(StrEnum):
    closed = "closed"
    open = "open"


def submit(
    folders: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]...", help="Package these finished runs, and run nothing.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="A built-in system or a YAML file, as from `search`.")
    ] = None,
    description: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The system description's fields, as YAML or JSON.")
    ] = None,
    scenarios: Annotated[
        list[ScenarioName] | None,
        typer.Option("--scenario", case_sensitive=False, show_default="offline, server", help="Repeatable."),
    ] = None,
    division: Annotated[DivisionName | None, typer.Option(case_sensitive=False, show_default="closed")] = None,
    target: Target = TargetName.high,
    mock: Annotated[bool, typer.Option("--mock", help="Try the whole flow on the simulated engine.")] = False,
    model: options.Model = None,
    dataset: options.Dataset = None,
    qps: Annotated[float | None, typer.Option(help="Server's target rate. For others: --set offline.qps=N.")] = None,
    user_conf: options.UserConf = None,
    round_name: options.Round = None,
    assignments: options.Set = None,
    official_checker: OfficialChecker = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check all and show what is left to run.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", show_default="results/submission", help="Give it again to resume.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run every required test, then write and check the submission tree. Resumable."""
    from harness.accuracy.answers import Sources
    from harness.base.findings import has_errors
    from harness.check import display
    from harness.check.official import find_official_checker, run_official_checker
    from harness.config.layers import resolve
    from harness.rules.rounds import Scenario
    from harness.runs.folder import RESULTS
    from harness.runs.plan import RunPlan, prepare
    from harness.runs.progress import RunView
    from harness.submission import flow
    from harness.submission.request import Request
    from harness.submission.results import read_runs
    from harness.submission.workspace import Workspace

    root = out.expanduser() if out else RESULTS / ("mock-submission" if mock else "submission")
    request = Request(
        workspace=Workspace(root),
        division=(division or (DivisionName.open if mock else DivisionName.closed)).value,
        target=target.value,
        description_file=description,
        mock=mock,
        dry_run=dry_run,
        sources=Sources(model, dataset),
    )
    script = official_checker and find_official_checker(official_checker)
    plans: dict[Scenario, RunPlan] = {}
    if folders:
        if system or scenarios or user_conf or round_name or assignments or qps is not None:
            raise InputError("Finished runs are packaged as they are. Leave out the system, scenarios and settings.")
    else:
        wanted = scenarios or [ScenarioName.offline, ScenarioName.server]
        if qps is not None and ScenarioName.server not in wanted:
            raise InputError("--qps is Server's rate. For another scenario, use for example --set offline.qps=N.")
        for name in (name for name in ScenarioName if name in wanted):
            flags = {"model": model, "dataset": dataset, "round": round_name, "qps": qps if name == "server" else None}
            choices = options.choices(system or ("mock" if mock else "demo"), assignments, user_conf, **flags)
            plans[name.value] = prepare(resolve(choices, name.value))
    outcome = flow.submit(request, plans, read_runs(folders or []), RunView(make_console(stderr=True)))

    tree, findings = outcome.tree, list(outcome.findings)
    if script is not None and tree is not None:
        findings += run_official_checker(script, root, *tree.rounds.values())
    passed = not has_errors(findings)

    def show(console: Console) -> None:
        console.print()
        if tree is not None:
            display.print_results(console, tree)
        print_findings(console, findings)
        summary = "Ready. A dry run starts nothing." if dry_run else "The submission is not complete."
        if tree is not None:
            name = "A simulated mock submission" if mock else "The submission"
            summary = f"{name} is in {root / request.division}{'' if passed else ', and has the errors above'}."
        display.print_verdict(console, passed, summary)

    result = {
        "passed": passed,
        "submittable": passed and tree is not None and tree.submittable,
        "findings": findings,
        "results": results_as_json(tree) if tree else [],
        "runs": [
            {"scenario": run.record.scenario, "mode": run.record.mode, "folder": run.folder.absolute()}
            for run in outcome.runs
        ],
        "folder": root.absolute(),
    }
    finish(result, show, as_json=as_json, passed=passed)
