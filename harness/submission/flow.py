"""From plans, or from finished runs, to a checked tree. Tests that are done are not run again."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from harness.accuracy.answers import Sources, read_answered_run, sources_for_scoring
from harness.accuracy.scoring import score_run
from harness.base.console import format_duration, print_findings
from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.check.tree import TreeCheck, check_tree
from harness.config.layers import changed
from harness.data.checkpoint import Checkpoint
from harness.rules.benchmarks import Rules
from harness.rules.rounds import Mode, Scenario
from harness.runs.plan import RunPlan
from harness.runs.progress import RunView
from harness.runs.record import RunRecord
from harness.runs.session import Session
from harness.runs.summary import print_record
from harness.submission import host
from harness.submission.description import Description, describe_weights
from harness.submission.matching import Identity, differences, gpus_of, require_alike, software_of, unlike_origins
from harness.submission.request import Request
from harness.submission.results import FLOOR_RULES, Run, ScenarioResult, Test
from harness.submission.tree import write_tree


@dataclass(frozen=True)
class Outcome:
    """`tree` is None if none was written."""

    findings: list[Finding]
    tree: TreeCheck | None = None
    runs: list[Run] = field(default_factory=list)


def submit(request: Request, plans: Mapping[Scenario, RunPlan], named: Mapping[Test, Run], view: RunView) -> Outcome:
    """Of `plans` and `named`, one is empty. All that can be refused is refused before the first engine loads."""
    flow, sources, notes = _Flow(request, view, dict(named)), request.sources, []
    for run in named.values():
        request.require_standing(str(run.folder), run.record.kind, run.record.submittable, run.record.findings)
    for scenario, plan in plans.items():
        request.require_standing(f"{scenario.title()} on {plan.settings.system}", plan.kind, not plan.bars, plan.bars)
        first = next(iter(plans.values()))
        if different := differences(Identity.of_plan(plan).shared, Identity.of_plan(first).shared):
            raise InputError(f"The scenarios of one submission may not differ in {different}.")
        sources, notes = sources_for_scoring(plan), [*notes, *plan.notes]
    records = [run.record for run in named.values()]
    rules = records[0].rules if records else first.rules
    request.require_tests(rules, [*named, *((scenario, mode) for scenario in plans for mode in get_args(Mode))])
    require_alike(list(named.values()))
    detected = _detected_after(records, sources) if records else _detected_before(list(plans.values()))
    description = request.describe(detected)
    notes = list(dict.fromkeys([*description.findings, *notes]))
    if request.dry_run:
        return Outcome(notes, runs=list(flow.survey(plans).values()))

    print_findings(view.console, notes if plans else [])
    with request.workspace.claimed():
        flow.survey(plans)
        flow.run(plans, sources)
        if flow.findings:
            advice = Finding.info("resume", "No tree was written. Run this again: tests that passed are kept.")
            return Outcome([*flow.findings, advice], runs=list(flow.done.values()))
        return flow.package(rules, description)


class _Flow:
    def __init__(self, request: Request, view: RunView, done: dict[Test, Run]) -> None:
        self._request, self._view, self.done = request, view, done
        self._scores: dict[Scenario, dict[str, float]] = {}
        self.findings: list[Finding] = []

    def survey(self, plans: Mapping[Scenario, RunPlan]) -> dict[Test, Run]:
        """Find the tests that need not run again, and show what is left."""
        finished = self._request.workspace.finished_runs()
        for run, plan in zip(finished, [*plans.values()][:1] * len(finished), strict=False):
            if different := differences(Identity.of_plan(plan).shared, Identity.of_record(run.record).shared):
                raise InputError(
                    f"{self._request.workspace.root} holds runs that cannot be mixed with these: {run.folder.name} "
                    f"differs in {different}. Choose another --out."
                )
        for scenario, plan in plans.items():
            for mode in get_args(Mode):
                earlier = [run for run in finished if run.test == (scenario, mode)]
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

    def run(self, plans: Mapping[Scenario, RunPlan], sources: Sources) -> None:
        """A failed test ends its scenario. A missed floor ends them all, since they share the checkpoint."""
        with Session(self._view) as session:
            for scenario, plan in plans.items():
                if (performance := self._test(session, plan, "performance")) is None:
                    continue
                # Where the warm-up chose the rate, the other tests keep it.
                plan = replace(plan, settings=changed(plan.settings, {"qps": performance.record.loadgen["target_qps"]}))
                # An earlier miss is tried again: batches differ from run to run, and with them the last digits.
                if (earlier := self.done.get((scenario, "accuracy"))) and self._score(earlier, sources):
                    del self.done[earlier.test]
                if (accuracy := self._test(session, plan, "accuracy")) is None:
                    return
                if accuracy is not earlier and (missed := self._score(accuracy, sources)):
                    self.findings += missed
                    del self.done[accuracy.test]
                    return
                self._test(session, plan, "test06")
        for (scenario, mode), run in self.done.items():
            if mode == "accuracy" and scenario not in plans:
                self.findings += self._score(run, sources)

    def package(self, rules: Rules, description: Description) -> Outcome:
        request, done = self._request, self.done
        results = {
            name: ScenarioResult(done[name, "performance"], done[name, "accuracy"], score, done.get((name, "test06")))
            for name, score in self._scores.items()
        }
        runs = [run for result in results.values() for run in result.runs]
        require_alike(runs)
        findings = [*description.findings, *unlike_origins(runs)]
        kept = request.workspace.install_tree(
            request.division,
            description.system["submitter"],
            lambda folder: write_tree(folder, rules, request.target, description, results),
        )
        if kept is not None:
            findings.append(Finding.info("earlier-tree", f"An earlier tree differed, and is now in {kept}."))
        tree = check_tree(request.workspace.root / request.division, rules.round.name)
        return Outcome(tree.findings + findings, tree, runs)

    def _score(self, run: Run, sources: Sources) -> list[Finding]:
        """Returns the floors that it misses. The open division has none."""
        with self._view.activity(f"Scoring {run.record.scenario.title()}"):
            score = score_run(read_answered_run(run.folder, sources), run.record.rules, self._request.target)
        self._view.console.print(", ".join(f"{name} {value}" for name, value in score.figures.items()))
        self._scores[run.record.scenario] = score.printed
        closed = self._request.division == "closed"
        return [finding for finding in score.findings if closed and finding.rule in FLOOR_RULES]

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
        errors = run.errors()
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


def _detected_after(records: list[RunRecord], sources: Sources) -> host.Fields:
    """The runs may have been copied from another machine, which this one cannot describe."""
    record, software = records[0], software_of(records[0])
    engine_versions = ", ".join(
        f"{name} {version}" for name, version in software.items() if name not in record.versions
    )
    fields = {
        "system_id": record.system,
        "other_software_stack": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        **({"framework": engine_versions} if engine_versions else {}),
    }
    if software.get("platform") == platform.platform() and host.runs_here(record.settings):
        fields |= host.describe_host()
    if len(gpus := gpus_of(record)) == 1:
        fields["accelerator_model_name"] = gpus.pop()
    if record.checkpoint is not None:
        checkpoint = Checkpoint(record.checkpoint.name, Path(sources.model or record.checkpoint.folder).expanduser())
        if (checkpoint.folder / "config.json").is_file() and checkpoint.fingerprint == record.checkpoint.fingerprint:
            fields |= describe_weights(checkpoint, [each.settings["engine"]["options"] for each in records])
    return fields
