"""The tests of one benchmark on one system: choose among those that are done, run the rest, and score them."""

from collections.abc import Mapping
from dataclasses import replace

from harness.accuracy.answers import Sources, read_answered_run
from harness.accuracy.scoring import score_run
from harness.base.console import format_duration
from harness.base.errors import InputError
from harness.base.files import read_text, write_text
from harness.base.findings import Finding
from harness.config.layers import changed
from harness.logs.accuracy_log import truncated
from harness.logs.detail_log import ACCURACY_LOG
from harness.rules.benchmarks import Rules
from harness.rules.floors import format_accuracy_file
from harness.rules.rounds import Mode, Scenario
from harness.runs.eligibility import bars_of
from harness.runs.plan import RunPlan
from harness.runs.progress import RunView
from harness.runs.session import Session
from harness.runs.summary import print_record
from harness.submission.holdings import Holdings
from harness.submission.matching import Identity, differences, require_alike
from harness.submission.request import Request
from harness.submission.results import Run, ScenarioResult, Test


class Campaign:
    def __init__(self, request: Request, holdings: Holdings, sources: Sources, view: RunView) -> None:
        self._request, self._holdings, self._sources, self._view = request, holdings, sources, view
        self.done: dict[Test, Run] = {}
        self.findings: list[Finding] = []
        # The performance runs that passed with each scenario's settings.
        self._valid: dict[Scenario, list[Run]] = {}

    def survey(self, rules: Rules, plans: Mapping[Scenario, RunPlan], named: Mapping[Test, Run]) -> None:
        """Find the tests that need not run, refuse what cannot stand beside them, and show what is left."""
        request, holdings = self._request, self._holdings
        for test, path in holdings.logs.items():
            if test[0] not in plans and test not in named and test not in holdings.held:
                raise InputError(
                    f"{path} is from no run in {request.workspace.runs_folder}, so its model is not known. "
                    f"Name that run too, add --scenario {test[0]}, or move the result out of the tree."
                )
        self.done = dict(named) | {
            test: run for test, run in holdings.held.items() if test[0] not in plans and test not in named
        }
        for run in self.done.values():
            request.require_standing(str(run.folder), run.record.settings, bars_of(run.record))
        request.require_tests(rules, [*self.done, *((name, mode) for name in plans for mode in request.modes)])
        planned = [Identity.of_plan(plan) for plan in plans.values()]
        wanted = planned + [Identity.of_run(run) for run in self.done.values()]
        require_alike(wanted)
        for run in holdings.runs:
            # Once the tree stands, the runs that it left out no longer bind the system to their model.
            if run.record.benchmark != rules.benchmark.name or (
                plans and (run in holdings.held.values() or not holdings.held)
            ):
                require_alike([wanted[0], Identity.of_run(run)], by_scenario=False)
        for (scenario, plan), identity in zip(plans.items(), planned, strict=True):
            for mode in ("performance", "accuracy", "test06"):
                state = self._choose(self._in_mode(plan, mode), identity)
                if mode in request.modes:
                    self._view.console.print(f"{scenario.title()} {mode}: {state}")

    def complete(self, plans: Mapping[Scenario, RunPlan]) -> dict[Scenario, ScenarioResult]:
        """A failed test ends its scenario. A missed floor ends them all, since they share the checkpoint."""
        with Session(self._view) as session:
            for scenario, plan in plans.items():
                if (performance := self._performance(session, plan)) is None:
                    continue
                # Where the warm-up chose the rate, the other tests keep it.
                plan = replace(plan, settings=changed(plan.settings, {"qps": performance.record.loadgen["target_qps"]}))
                # An earlier miss is tried again: batches differ from run to run, and with them the last digits.
                if (scenario, "accuracy") in self.done and self._misses(scenario):
                    del self.done[scenario, "accuracy"]
                if self._test(session, plan, "accuracy") is None:
                    return {}
                if missed := self._misses(scenario):
                    self.findings += missed
                    del self.done[scenario, "accuracy"]
                    return {}
                if "test06" in self._request.modes:
                    self._test(session, plan, "test06")
        scenarios = [
            scenario for scenario, mode in self.done if mode == "accuracy" and (scenario, "performance") in self.done
        ]
        # A scenario that the tree already holds may stand under a looser target than is asked for now.
        for scenario in scenarios:
            if self._holdings.held.get((scenario, "accuracy")) != self.done[scenario, "accuracy"]:
                self.findings += self._misses(scenario)
        return {scenario: self._result(scenario) for scenario in scenarios}

    def _in_mode(self, plan: RunPlan, mode: Mode) -> RunPlan:
        """A real accuracy test keeps its scenario's rate, as the rules ask. A mock's need not make the user wait."""
        is_unpaced = self._request.mock and mode == "accuracy"
        return replace(plan, mode=mode, settings=changed(plan.settings, {"qps": None}) if is_unpaced else plan.settings)

    def _choose(self, plan: RunPlan, identity: Identity) -> str:
        """The tree keeps the run that it has, unless asked for the best. Returns the state of the test, in words."""
        request, test, obstacles = self._request, (plan.settings.scenario, plan.mode), []
        earlier = [
            run for run in self._holdings.runs if run.test == test and run.record.benchmark == plan.benchmark.name
        ]
        valid = self._valid.setdefault(test[0], []) if plan.mode == "performance" else []
        is_contest = plan.mode == "performance" and request.best_of is not None
        for run in sorted(earlier, key=lambda run: run is not self._holdings.held.get(test)):
            if obstacle := self._obstacle(run, identity):
                obstacles.append(f"; {run.folder.name} {obstacle}")
            else:
                valid.append(run)
                if not is_contest:
                    break
        if count := self._runs_left(plan.mode, valid):
            return f"to run{f' {count} times' * (count > 1)}{_expected_length(plan)}{''.join(obstacles[:1])}"
        self.done[test] = max(valid, key=_score)
        return f"done, in {self.done[test].folder}"

    def _runs_left(self, mode: Mode, valid: list[Run]) -> int:
        wanted = (mode == "performance" and self._request.best_of) or 1
        return max(wanted - len(valid), int(mode in self._request.rerun))

    def _obstacle(self, run: Run, plan: Identity) -> str:
        """Why an earlier run will not do; empty if it will."""
        theirs = Identity.of_run(run)
        pacing = differences(plan.pacing, theirs.pacing) if run.record.mode == "performance" else ""
        if different := plan.differences_from(theirs) or pacing:
            return f"differs in {different}"
        faults = ([] if self._request.mock else bars_of(run.record)) or run.errors()
        return f"did not pass ({faults[0].rule})" if faults else ""

    def _performance(self, session: Session, plan: RunPlan) -> Run | None:
        test: Test = (plan.settings.scenario, "performance")
        valid = self._valid[test[0]]
        for _ in range(self._runs_left("performance", valid)):
            self.done.pop(test, None)
            known = len(self.findings)
            if (run := self._test(session, plan, "performance")) is None:
                if valid and self._request.best_of:
                    self.findings[known:] = [replace(error, severity="warning") for error in self.findings[known:]]
                break
            valid.append(run)
        if valid and self._request.best_of:
            self.done[test] = max(valid, key=_score)
            scores = ", ".join(f"{score:,.1f}" for score in sorted(map(_score, valid), reverse=True))
            self.findings.append(Finding.info("best-of", f"{test[0].title()} keeps the best of {scores} tokens/s."))
        elif test in self.done and (before := self._holdings.held.get(test)) and before is not self.done[test]:
            message = f"{test[0].title()} went from {_score(before):,.1f} to {_score(self.done[test]):,.1f} tokens/s."
            self.findings.append(Finding.info("rerun", f"{message} --best-of 1 keeps the best at these settings."))
        return self.done.get(test)

    def _test(self, session: Session, plan: RunPlan, mode: Mode) -> Run | None:
        test = (plan.settings.scenario, mode)
        if test not in self.done:
            self._view.console.print(f"\n{test[0].title()} {mode}", style="bold")
            folder = self._request.workspace.new_run_folder(self._holdings.system_id, *test)
            record = session.run(self._in_mode(plan, mode), folder, give_up=True)
            print_record(self._view.console, record, folder, plan.findings)
            if not record.passed:
                errors = [finding for finding in record.findings if finding.severity == "error"]
                self.findings += [replace(error, message=f"{folder}: {error.message}") for error in errors]
                return None
            self._request.require_standing(str(folder), record.settings, bars_of(record))
            self.done[test] = Run(folder, record)
            # Only now are its GPUs and its served model known.
            require_alike([Identity.of_run(run) for run in self.done.values()])
        return self.done[test]

    def _misses(self, scenario: Scenario) -> list[Finding]:
        """The open division has no floors."""
        result = self._result(scenario)
        return result.misses(self._request.target_of(result.accuracy.record.rules)) * (
            self._request.division == "closed"
        )

    def _result(self, scenario: Scenario) -> ScenarioResult:
        """A log is scored once. Its score is kept under its hash, so that it can stand for no other."""
        run = self.done[scenario, "accuracy"]
        _, sha256 = truncated(run.folder / ACCURACY_LOG)
        if not (path := self._request.workspace.score_file(sha256)).exists():
            rules = run.record.rules
            with self._view.activity(f"Scoring {scenario.title()}"):
                score = score_run(read_answered_run(run.folder, self._sources), rules, self._request.target_of(rules))
            self._view.console.print(", ".join(f"{name} {value}" for name, value in score.printed.items()))
            write_text(path, format_accuracy_file(score.printed, sha256))
        performance, test06 = self.done[scenario, "performance"], self.done.get((scenario, "test06"))
        return ScenarioResult(performance, run, read_text(path), test06)


def _score(run: Run) -> float:
    return run.record.figures.tokens_per_second or 0


def _expected_length(plan: RunPlan) -> str:
    qps = plan.settings.qps
    if qps is None:
        return ", at a rate that the warm-up will measure" * plan.needs_rate
    samples = plan.loadgen_spec(qps).sample_count
    return f", {samples:,} samples, about {format_duration(samples / qps / plan.time_scale)}"
