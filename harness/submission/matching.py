"""Which runs belong together in one submission."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.config.layers import flatten, merge
from harness.config.settings import Settings
from harness.data.checkpoint import Checkpoint, changed_files
from harness.data.dataset import Dataset
from harness.rules.benchmarks import Rules
from harness.rules.rounds import Scenario
from harness.runs.plan import RunPlan, gpus_per_replica
from harness.runs.record import CheckpointRecord, DatasetRecord, RunRecord, without_secrets
from harness.submission.results import Run

# These change no answer and no score, or are compared in another form. Any other setting counts.
_UNCOMPARED = (
    *("system", "scenario", "description", "round", "benchmark", "model", "dataset"),
    *("warmup", "timeouts", "tune", "ceiling", "engine.vouch"),
)
_PACING = ("qps", "loadgen")
_UNKNOWN = object()

Values = dict[str, Any]


@dataclass(frozen=True)
class Identity:
    """Of a run, or of a plan for one."""

    name: str
    benchmark: str
    scenario: Scenario
    # Equal across a system, across one of its benchmarks, and across the three tests of a scenario.
    machine: Values
    model: Values
    settings: Values
    # The rate and LoadGen's overrides, which only a performance test is held to.
    pacing: Values
    # None from a release that did not record them.
    files_sha256: Mapping[str, str] | None

    @classmethod
    def of_run(cls, run: Run) -> Self:
        record, checkpoint = run.record, run.record.checkpoint
        # A setting that came after the run was made has its default.
        settings = merge(
            Settings(system=record.system, scenario=record.scenario).model_dump(mode="json"), record.settings
        )
        identity = cls._of(str(run.folder), settings, record.rules, checkpoint, record.dataset, record.eos_ids)
        identity.model["served model"] = served_models(record, "model") or _UNKNOWN
        identity.model["the model that answered"] = served_models(record, "answers_as") or _UNKNOWN
        identity.machine["GPUs"] = ", ".join(sorted(gpus_of(record))) or _UNKNOWN
        return identity

    @classmethod
    def of_plan(cls, plan: RunPlan) -> Self:
        settings, inputs = without_secrets(plan.settings.model_dump(mode="json")), plan.inputs
        name = f"{plan.settings.scenario.title()} on {plan.settings.system}"
        return cls._of(name, settings, plan.rules, inputs.checkpoint, inputs.dataset, plan.replicas[0].engine.eos_ids)

    @classmethod
    def _of(
        cls,
        name: str,
        settings: Values,
        rules: Rules,
        checkpoint: Checkpoint | CheckpointRecord | None,
        dataset: Dataset | DatasetRecord | None,
        eos_ids: Sequence[int],
    ) -> Self:
        flat = {key: value for key, value in flatten(settings).items() if not _is_among(key, _UNCOMPARED)}
        # The first release wrote 1 for "not given".
        flat["generation.min_new_tokens"] = max(flat["generation.min_new_tokens"] or 0, 2)
        gpus = settings["replicas"]["count"] * gpus_per_replica(settings["engine"]["options"])
        machine = {"round": rules.round.name, "engine": flat["engine.name"], "accelerators": gpus}
        model = {
            "checkpoint": checkpoint.fingerprint if checkpoint else settings["model"],
            "EOS ids": sorted(eos_ids) or _UNKNOWN,
            "dataset": dataset and dataset.content_sha256,
        }
        pacing = {key: flat.pop(key) for key in list(flat) if _is_among(key, _PACING)}
        files = checkpoint.files_sha256 if checkpoint else None
        return cls(name, rules.benchmark.name, settings["scenario"], machine, model, flat, pacing, files)

    def differences_from(self, other: Self, *, by_scenario: bool = True) -> str:
        found = _known_differences(self.machine, other.machine)
        if not found and self.benchmark == other.benchmark:
            found = _known_differences(self.model, other.model)
            found = found or ", ".join(changed_files(self.files_sha256, other.files_sha256))
            if not found and by_scenario and self.scenario == other.scenario:
                found = differences(self.settings, other.settings)
        return found


def _is_among(key: str, names: Sequence[str]) -> bool:
    return key in names or key.split(".")[0] in names


def _known_differences(ours: Values, theirs: Values) -> str:
    """A plan does not know what will answer it, and an older record holds less."""
    known = [key for key in ours if _UNKNOWN not in (ours[key], theirs.get(key, _UNKNOWN))]
    return differences({key: ours[key] for key in known}, {key: theirs[key] for key in known})


def differences(ours: Values, theirs: Values) -> str:
    """Empty if there are none."""
    return ", ".join(
        f"{key} ({ours.get(key)!s:.24} against {theirs.get(key)!s:.24})"
        for key in {**ours, **theirs}
        if ours.get(key) != theirs.get(key)
    )


def gpus_of(record: RunRecord) -> set[str]:
    return {name for engine in record.engines for name in engine.get("details", {}).get("gpus", ())}


def served_models(record: RunRecord, key: str) -> str:
    servers = [each for engine in record.engines for each in engine.get("details", {}).get("servers", ())]
    return ", ".join(sorted({str(each[key]) for each in servers if each.get(key)}))


def software_of(record: RunRecord) -> Values:
    engine_versions = record.engines[0].get("details", {}).get("versions", {}) if record.engines else {}
    return {**record.versions, **engine_versions}


def require_alike(identities: Sequence[Identity], *, by_scenario: bool = True) -> None:
    for ours, theirs in combinations(identities, 2):
        if different := ours.differences_from(theirs, by_scenario=by_scenario):
            raise InputError(
                f"{ours.name} and {theirs.name} cannot be mixed. They differ in {different}. For another system, give "
                "its own system_id in --description; to start afresh, choose another --out."
            )


def unlike_origins(runs: Sequence[Run]) -> list[Finding]:
    """Either may be harmless: a kernel update, or a system file that a search saved under a new name."""
    first, *others = ({"system": run.record.system, **software_of(run.record)} for run in runs)
    return [
        Finding.warning("unlike-runs", f"{run.folder} differs from {runs[0].folder} in {different}.")
        for run, origin in zip(runs[1:], others, strict=True)
        if (different := differences(origin, first))
    ]
