"""What kind of run some settings make, and why it cannot be submitted."""

from typing import Literal

from harness.base.findings import Finding
from harness.config.settings import Settings
from harness.data.dataset import OFFICIAL_SHA256
from harness.data.manifest import read_manifest
from harness.preflight.provenance import other_calibration
from harness.rules.benchmarks import Rules
from harness.runs.inputs import Inputs
from harness.runs.pacing import limits_in_force

Kind = Literal["full", "trial", "rehearsal", "simulated"]


def classify(settings: Settings, rules: Rules, inputs: Inputs) -> tuple[Kind, list[Finding]]:
    """Each finding bars a submission."""
    reasons = _other_inputs(settings, rules, inputs) + _relaxed_rules(settings, rules)
    if settings.engine.name == "simulated":
        return "simulated", [bar("simulated", "no model runs, and every figure comes from a cost model"), *reasons]
    if settings.rehearsal:
        return "rehearsal", [bar("rehearsal", "the weights are random and answer lengths are forced"), *reasons]
    return "trial" if reasons else "full", reasons


def bar(rule: str, reason: str) -> Finding:
    return Finding.warning(rule, f"Not submittable: {reason}.")


def _other_inputs(settings: Settings, rules: Rules, inputs: Inputs) -> list[Finding]:
    reasons = []
    if settings.samples is not None:
        reasons.append(bar("trial", f"it is a trial of {settings.samples:,} samples"))
    if settings.profile:
        reasons.append(bar("profile", "the profiler slows the engine"))
    dataset, checkpoint = inputs.dataset, inputs.checkpoint
    if dataset is not None and dataset.source_sha256 != OFFICIAL_SHA256:
        name = "the built-in, model-written sample" if settings.dataset == "sample" else dataset.name
        reasons.append(bar("dataset", f"the dataset is {name} ({dataset.rows:,} rows), not MLPerf's OpenORCA set"))
    if (
        checkpoint
        and not settings.rehearsal
        and not (checkpoint.has_shape_of(rules.benchmark.runner.model.shape) and checkpoint.has_llama2_tokenizer)
    ):
        reasons.append(
            bar("model", f"{checkpoint.name} does not have the shape and tokenizer of {rules.benchmark.name}")
        )
    manifest = read_manifest(checkpoint.folder) if checkpoint and not settings.rehearsal else None
    if manifest and (reason := other_calibration(manifest.calibration)):
        reasons.append(bar("calibration", f"the checkpoint is {reason}"))
    return reasons


def _relaxed_rules(settings: Settings, rules: Rules) -> list[Finding]:
    reasons = []

    def relaxed(key: str, value: object, rule: object) -> None:
        reasons.append(bar("relaxed-rule", f"{key} is {value}, where round {rules.round.name} has {rule}"))

    loadgen, max_new_tokens = settings.loadgen, settings.generation.max_new_tokens
    official, limits = rules.limits_for(settings.scenario), limits_in_force(settings, rules)
    if official and limits and limits.ttft_ms > official.ttft_ms:
        relaxed("loadgen.ttft_limit_ms", f"{limits.ttft_ms:g}", f"{official.ttft_ms:g}")
    if official and limits and limits.tpot_ms > official.tpot_ms:
        relaxed("loadgen.tpot_limit_ms", f"{limits.tpot_ms:g}", f"{official.tpot_ms:g}")
    if loadgen.min_duration_ms is not None and loadgen.min_duration_ms < rules.round.min_duration_ms:
        relaxed("loadgen.min_duration_ms", loadgen.min_duration_ms, rules.round.min_duration_ms)
    if (
        settings.scenario == "offline"
        and (loadgen.min_query_count or rules.benchmark.sample_count) < rules.benchmark.sample_count
    ):
        relaxed("loadgen.min_query_count", loadgen.min_query_count, rules.benchmark.sample_count)
    if not loadgen.equal_issue:
        relaxed("loadgen.equal_issue", "off", "it on")
    if max_new_tokens not in (None, rules.benchmark.runner.generation.max_new_tokens):
        relaxed("generation.max_new_tokens", max_new_tokens, rules.benchmark.runner.generation.max_new_tokens)
    # Two is what LoadGen needs of any answer; more would lengthen answers and so raise the score.
    if settings.generation.min_new_tokens > 2:
        relaxed("generation.min_new_tokens", settings.generation.min_new_tokens, "at most 2")
    return reasons
