"""What `submit` was asked for, and the checks on it that come before any run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from harness.accuracy.answers import Sources
from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.rules.benchmarks import Rules, Target
from harness.rules.layout import Division, missing_scenarios, placements
from harness.rules.rounds import Mode, Scenario
from harness.submission.description import Description, IncompleteDescription, describe
from harness.submission.host import Fields
from harness.submission.results import Test
from harness.submission.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Request:
    workspace: Workspace
    division: Division
    target: Target
    description_file: Path | None
    mock: bool
    dry_run: bool
    # Where the model and the dataset of finished runs are now.
    sources: Sources = field(default_factory=Sources)

    def __post_init__(self) -> None:
        if self.mock and self.division != "open":
            raise InputError("A mock submission goes in the open division only. Leave out --division.")

    def require_tests(self, rules: Rules, tests: Sequence[Test]) -> None:
        scenarios = [scenario for scenario in get_args(Scenario) if scenario in dict(tests)]
        modes = get_args(Mode) if self.division == "closed" else ("performance", "accuracy")
        if lacking := [f"{name.title()} {mode}" for name in scenarios for mode in modes if (name, mode) not in tests]:
            raise InputError(f"The runs lack these tests: {', '.join(lacking)}. Make them with `tokenrig run --mode`.")
        places = placements(rules, self.target, scenarios)
        for benchmark in {benchmark for _, benchmark, _ in places}:
            missing = missing_scenarios(rules, {folder for _, name, folder in places if name == benchmark})
            if missing and self.division == "closed":
                raise InputError(f"The closed division of round {rules.round.name} also needs {' and '.join(missing)}.")

    def require_standing(self, what: str, kind: str, submittable: bool, findings: Iterable[Finding]) -> None:
        if self.mock and kind != "simulated":
            raise InputError(f"--mock is for the simulated engine only, and {what} is a {kind} run.")
        if not self.mock and not submittable:
            reasons = [finding.message for finding in findings if finding.severity != "info"]
            advice = "`make mock-submission` tries the whole flow on a simulation."
            raise InputError("\n  ".join([f"Refused: {what} cannot be submitted.", *reasons, advice]))

    def describe(self, detected: Fields) -> Description:
        default = self.workspace.description_file
        path = self.description_file or (default if default.exists() else None)
        try:
            description = describe(path and path.expanduser(), detected, self.division, mock=self.mock)
        except IncompleteDescription as error:
            if path is not None:
                raise
            self.workspace.offer(default, error.form)
            advice = f"Fill in {default} and run this again, or give --description FILE."
            raise IncompleteDescription(f"{error}\n{advice}", error.form) from None
        if description.form is None:
            return description
        form = default.with_stem("form")
        self.workspace.offer(form, description.form)
        message = f"The description is placeholders. To try your own, fill in {form} and give it as --description."
        return replace(description, findings=[*description.findings, Finding.info("system-description", message)])
