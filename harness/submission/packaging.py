"""Make a checked tree of finished runs, whether `submit` ran them or the user did."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from harness.accuracy.answers import Sources, read_answered_run
from harness.accuracy.scoring import score_run
from harness.base.errors import InputError
from harness.base.findings import Finding, has_errors
from harness.base.progress import ProgressView
from harness.check.check_logs import check_log_folder
from harness.check.check_tree import TreeCheck, check_tree
from harness.data.checkpoint import Checkpoint
from harness.rules.rounds import Mode, Round, Scenario, load_round
from harness.runs.record import RUN_FILE, RunRecord, read_record
from harness.submission import host
from harness.submission.description import Description, describe_weights
from harness.submission.matching import Identity, differences, gpus_of, software_of
from harness.submission.request import Request
from harness.submission.results import Run, ScenarioResult
from harness.submission.tree import write_tree

_FLOOR_RULES = ("accuracy-floor", "answer-length")


@dataclass(frozen=True)
class Outcome:
    """`tree` is None if none was written."""

    findings: list[Finding]
    tree: TreeCheck | None = None
    runs: list[Run] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not has_errors(self.findings)


def package_folders(request: Request, folders: Sequence[Path], sources: Sources, view: ProgressView) -> Outcome:
    runs = _by_test(folders)
    rules = load_round(next(iter(runs.values())).record.round)
    for run in runs.values():
        if errors := errors_in(run):
            raise InputError("\n  ".join([f"Refused: {run.folder} did not pass.", *(e.message for e in errors)]))
        request.require_standing(str(run.folder), run.record.kind, run.record.submittable, run.record.findings)
    scenarios = [scenario for scenario in get_args(Scenario) if any(key[0] == scenario for key in runs)]
    modes = get_args(Mode) if request.division == "closed" else ("performance", "accuracy")
    if lacking := [f"{name.title()} {mode}" for name in scenarios for mode in modes if (name, mode) not in runs]:
        raise InputError(f"The runs lack these tests: {', '.join(lacking)}. Make them with `tokenrig run --mode`.")
    request.require_scenarios(rules, scenarios)
    require_alike(list(runs.values()))
    description = request.describe(_detected_after([run.record for run in runs.values()], sources))
    if request.dry_run:
        return Outcome(description.findings, runs=list(runs.values()))
    with request.workspace.claimed():
        results, findings = {}, []
        for scenario in scenarios:
            figures, missed = score_for_submission(request, runs[scenario, "accuracy"], sources, view)
            findings += missed
            results[scenario] = ScenarioResult(
                runs[scenario, "performance"], runs[scenario, "accuracy"], figures, runs.get((scenario, "test06"))
            )
        if findings:
            return Outcome(findings, runs=list(runs.values()))
        return package(request, rules, description, results)


def errors_in(run: Run) -> list[Finding]:
    """By the logs as they are now. The floors are left to the scoring, which knows the division and the target."""
    findings = check_log_folder(run.folder).findings
    return [finding for finding in findings if finding.severity == "error" and finding.rule not in _FLOOR_RULES]


def score_for_submission(
    request: Request, run: Run, sources: Sources, view: ProgressView
) -> tuple[dict[str, float], list[Finding]]:
    """Always from the log, never from a stored figure. The open division has no floors."""
    with view.activity(f"Scoring {run.record.scenario.title()}"):
        score = score_run(read_answered_run(run.folder, sources), load_round(run.record.round), request.target)
    view.console.print(", ".join(f"{name} {value}" for name, value in score.figures.items() if "gen" not in name))
    missed = [finding for finding in score.findings if finding.rule in _FLOOR_RULES]
    return score.figures, missed if request.division == "closed" else []


def package(
    request: Request, rules: Round, description: Description, results: Mapping[Scenario, ScenarioResult]
) -> Outcome:
    runs = [run for result in results.values() for run in result.runs]
    require_alike(runs)
    findings = [*description.findings, *_unlike_origins(runs)]
    kept = request.workspace.install_tree(
        request.division,
        description.system["submitter"],
        lambda folder: write_tree(folder, rules, request.target, description, results),
    )
    if kept is not None:
        findings.append(Finding.info("earlier-tree", f"An earlier tree differed from this one, and is now in {kept}."))
    tree = check_tree(request.workspace.root / request.division, rules)
    return Outcome(tree.findings + findings, tree, runs)


def require_alike(runs: Sequence[Run]) -> None:
    identities = [Identity.of_record(run.record) for run in runs]
    for index, run in enumerate(runs):
        for other, theirs in zip(runs[:index], identities, strict=False):
            ours = identities[index]
            different = differences(ours.shared, theirs.shared)
            if gpus_of(run.record) != gpus_of(other.record):
                different = "their GPUs"
            if not different and run.record.scenario == other.record.scenario:
                different = differences(ours.scenario, theirs.scenario)
            if different:
                raise InputError(f"{run.folder} and {other.folder} cannot be mixed. They differ in {different}.")


def _by_test(folders: Sequence[Path]) -> dict[tuple[Scenario, Mode], Run]:
    runs: dict[tuple[Scenario, Mode], Run] = {}
    for folder in map(Path.expanduser, folders):
        if not (folder / RUN_FILE).is_file():
            raise InputError(f"{folder} has no {RUN_FILE}. Only the folders of `tokenrig run` can be packaged.")
        record = read_record(folder)
        other = runs.setdefault((record.scenario, record.mode), Run(folder, record)).folder
        if not other.samefile(folder):
            raise InputError(f"{other} and {folder} are both {record.scenario.title()} {record.mode}. Name only one.")
    return runs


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


def _unlike_origins(runs: Sequence[Run]) -> list[Finding]:
    """Either may be harmless: a kernel update, or a system file that a search saved under a new name."""
    first, *others = ({"system": run.record.system, **software_of(run.record)} for run in runs)
    return [
        Finding.warning("unlike-runs", f"{run.folder} differs from {runs[0].folder} in {different}.")
        for run, origin in zip(runs[1:], others, strict=True)
        if (different := differences(origin, first))
    ]
