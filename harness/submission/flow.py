"""Run every test that a submission needs, skipping those that are done, and package them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from harness.accuracy.answers import sources_for_scoring
from harness.base.console import format_duration, print_findings
from harness.base.errors import InputError
from harness.base.findings import Finding, has_errors
from harness.config.layers import changed
from harness.config.settings import Settings
from harness.rules.rounds import Mode, Scenario
from harness.runs.plan import RunPlan, prepare
from harness.runs.progress import RunView
from harness.runs.session import Session
from harness.runs.summary import print_record
from harness.submission import host
from harness.submission.description import describe_weights
from harness.submission.matching import Identity, differences
from harness.submission.packaging import Outcome, errors_in, package, score_for_submission
from harness.submission.request import Request
from harness.submission.results import Run, ScenarioResult


def submit(request: Request, settings: Mapping[Scenario, Settings], view: RunView) -> Outcome:
    """All that can be refused is refused before the first engine loads."""
    plans = {scenario: prepare(values) for scenario, values in settings.items()}
    first = next(iter(plans.values()))
    for scenario, plan in plans.items():
        request.require_standing(f"{scenario.title()} on {plan.settings.system}", plan.kind, not plan.bars, plan.bars)
        if different := differences(Identity.of_plan(plan).shared, Identity.of_plan(first).shared):
            raise InputError(f"The scenarios of one submission may not differ in {different}.")
    request.require_scenarios(first.rules, list(plans))
    description = request.describe(_detected_before(list(plans.values())))
    sources_for_scoring(first)
    notes = [*description.findings, *dict.fromkeys(note for plan in plans.values() for note in plan.notes)]
    if request.dry_run:
        return Outcome(notes, runs=list(_Flow(request, view).survey(plans).values()))

    print_findings(view.console, notes)
    with request.workspace.claimed():
        flow = _Flow(request, view)
        flow.survey(plans)
        results = flow.run(plans)
        if has_errors(flow.findings):
            advice = Finding.info("resume", "No tree was written. Run this again: tests that passed are kept.")
            return Outcome([*flow.findings, advice], runs=list(flow.done.values()))
        return package(request, first.rules, description, results)


class _Flow:
    def __init__(self, request: Request, view: RunView) -> None:
        self._request = request
        self._view = view
        self.done: dict[tuple[Scenario, Mode], Run] = {}
        self.findings: list[Finding] = []

    def survey(self, plans: Mapping[Scenario, RunPlan]) -> dict[tuple[Scenario, Mode], Run]:
        """Find the tests that need not run again, and show what is left."""
        finished = self._request.workspace.finished_runs()
        identity = Identity.of_plan(next(iter(plans.values())))
        for run in finished:
            if different := differences(identity.shared, Identity.of_record(run.record).shared):
                raise InputError(
                    f"{self._request.workspace.root} holds runs that cannot be mixed with these: {run.folder.name} "
                    f"differs in {different}. Choose another --out."
                )
        for scenario, plan in plans.items():
            for mode in get_args(Mode):
                earlier = [run for run in finished if (run.record.scenario, run.record.mode) == (scenario, mode)]
                obstacles = []
                for run in earlier:
                    if not (obstacle := self._obstacle(run, plan)):
                        self.done[scenario, mode] = run
                        state = f"done, in {run.folder}"
                        break
                    obstacles.append(f"; {run.folder.name} {obstacle}")
                else:
                    state = f"to run{_expected_length(replace(plan, mode=mode))}{''.join(obstacles[:1])}"
                self._view.console.print(f"{scenario.title()} {mode}: {state}")
        return self.done

    def run(self, plans: Mapping[Scenario, RunPlan]) -> dict[Scenario, ScenarioResult]:
        """A failed test ends its scenario. A missed floor ends them all, since they share the checkpoint."""
        results = {}
        with Session(self._view) as session:
            for scenario, plan in plans.items():
                if (performance := self._test(session, plan, "performance")) is None:
                    continue
                # Where the warm-up chose the rate, the other tests keep it.
                settings = changed(plan.settings, {"qps": performance.record.loadgen["target_qps"]})
                plan = replace(plan, settings=settings)
                scored = self._accuracy(session, plan)
                if scored is None:
                    break
                if (test06 := self._test(session, plan, "test06")) is not None:
                    results[scenario] = ScenarioResult(performance, *scored, test06)
        return results

    def _accuracy(self, session: Session, plan: RunPlan) -> tuple[Run, dict[str, float]] | None:
        key: tuple[Scenario, Mode] = (plan.settings.scenario, "accuracy")
        is_earlier = key in self.done
        if (run := self._test(session, plan, "accuracy")) is None:
            return None
        figures, missed = score_for_submission(self._request, run, sources_for_scoring(plan), self._view)
        if not missed:
            return run, figures
        del self.done[key]
        # Batches differ from run to run, and with them the last digits.
        if is_earlier:
            return self._accuracy(session, plan)
        self.findings += missed
        return None

    def _test(self, session: Session, plan: RunPlan, mode: Mode) -> Run | None:
        scenario = plan.settings.scenario
        if (scenario, mode) not in self.done:
            self._view.console.print(f"\n{scenario.title()} {mode}", style="bold")
            folder = self._request.workspace.new_run_folder(f"{scenario}-{mode}")
            record = session.run(replace(plan, mode=mode), folder)
            print_record(self._view.console, record, folder, plan.findings)
            if not record.passed:
                errors = [finding for finding in record.findings if finding.severity == "error"]
                self.findings += [replace(error, message=f"{folder}: {error.message}") for error in errors]
                return None
            self._request.require_standing(str(folder), record.kind, record.submittable, record.findings)
            self.done[scenario, mode] = Run(folder, record)
        return self.done[scenario, mode]

    def _obstacle(self, run: Run, plan: RunPlan) -> str:
        """Why an earlier run will not do; empty if it will."""
        ours, theirs = Identity.of_plan(plan), Identity.of_record(run.record)
        different = differences(ours.scenario, theirs.scenario)
        if not different and run.record.mode == "performance":
            different = differences(ours.pacing, theirs.pacing)
        if different:
            return f"differs in {different}"
        if not (run.record.submittable or self._request.mock):
            return "did not pass"
        errors = errors_in(run)
        return f"did not pass ({errors[0].rule})" if errors else ""


def _expected_length(plan: RunPlan) -> str:
    qps = plan.settings.qps
    if qps is None:
        return ", at a rate that the warm-up will measure"
    samples = plan.loadgen_spec(qps).sample_count
    return f", {samples:,} samples, about {format_duration(samples / qps / plan.time_scale)}"


def _detected_before(plans: list[RunPlan]) -> host.Fields:
    plan, options = plans[0], [plan.settings.engine.options for plan in plans]
    engine, checkpoint = plan.settings.engine, plan.inputs.checkpoint
    fields = {"system_id": plan.settings.system}
    if host.runs_here(plan.settings.model_dump()):
        fields |= host.describe_host() | host.describe_software(engine.name)
        if checkpoint is not None:
            fields |= host.describe_gpus([gpu for replica in plan.replicas for gpu in replica.devices], engine.env)
    return fields | (describe_weights(checkpoint, options) if checkpoint else {})
