"""Which runs belong together in one submission."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.config.layers import flatten, merge
from harness.config.settings import Settings
from harness.runs.plan import RunPlan, gpus_per_replica
from harness.runs.record import RunRecord, without_secrets
from harness.submission.results import Run

# These change no answer and no score, or are compared in another form. Any other setting counts.
_UNCOMPARED = (
    "system",
    "scenario",
    "description",
    "round",
    "model",
    "dataset",
    "warmup",
    "timeouts",
    "tune",
    "ceiling",
)
_PACING = ("qps", "loadgen")

Values = dict[str, Any]


@dataclass(frozen=True)
class Identity:
    """`shared` must be equal across a submission, and `scenario` across the three tests of a scenario."""

    shared: Values
    scenario: Values
    # The rate and LoadGen's overrides, which only a performance test is held to.
    pacing: Values

    @classmethod
    def of_record(cls, record: RunRecord) -> Self:
        # A setting that came after the run was made has its default.
        defaults = Settings(system=record.system, scenario=record.scenario).model_dump(mode="json")
        return cls._of(
            merge(defaults, record.settings),
            record.round,
            record.checkpoint.fingerprint if record.checkpoint else None,
            record.dataset.content_sha256 if record.dataset else None,
        )

    @classmethod
    def of_plan(cls, plan: RunPlan) -> Self:
        checkpoint, dataset = plan.inputs.checkpoint, plan.inputs.dataset
        return cls._of(
            without_secrets(plan.settings.model_dump(mode="json")),
            plan.rules.round.name,
            checkpoint.fingerprint if checkpoint else None,
            dataset.content_sha256 if dataset else None,
        )

    @classmethod
    def _of(cls, settings: Values, round_name: str, checkpoint: str | None, dataset: str | None) -> Self:
        flat = flatten(settings)
        shared = {
            "round": round_name,
            "checkpoint": checkpoint or settings["model"],
            "dataset": dataset,
            "engine": flat.get("engine.name"),
            "accelerators": settings["replicas"]["count"] * gpus_per_replica(settings["engine"]["options"]),
        }
        scenario = {key: value for key, value in flat.items() if key.split(".")[0] not in _UNCOMPARED + _PACING}
        return cls(shared, scenario, {key: value for key, value in flat.items() if key.split(".")[0] in _PACING})


def differences(ours: Values, theirs: Values) -> str:
    """Empty if there are none."""
    return ", ".join(
        f"{key} ({ours.get(key)!s:.16} against {theirs.get(key)!s:.16})"
        for key in {**ours, **theirs}
        if ours.get(key) != theirs.get(key)
    )


def gpus_of(record: RunRecord) -> set[str]:
    return {name for engine in record.engines for name in engine.get("details", {}).get("gpus", ())}


def software_of(record: RunRecord) -> Values:
    engine_versions = record.engines[0].get("details", {}).get("versions", {}) if record.engines else {}
    return {**record.versions, **engine_versions}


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


def unlike_origins(runs: Sequence[Run]) -> list[Finding]:
    """Either may be harmless: a kernel update, or a system file that a search saved under a new name."""
    first, *others = ({"system": run.record.system, **software_of(run.record)} for run in runs)
    return [
        Finding.warning("unlike-runs", f"{run.folder} differs from {runs[0].folder} in {different}.")
        for run, origin in zip(runs[1:], others, strict=True)
        if (different := differences(origin, first))
    ]
