"""What a run's record holds beyond its verdict: telemetry, a profile and the diagnosis."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from harness.base.errors import first_line
from harness.base.findings import Finding
from harness.runs import telemetry
from harness.runs.diagnosis import Evidence, TtftSplit, bottleneck, split_ttft
from harness.runs.folder import read_samples
from harness.runs.telemetry import Telemetry
from harness.telemetry.profile import StepProfile
from harness.telemetry.series import with_latencies

if TYPE_CHECKING:
    from harness.loadgen.supervise import Trace
    from harness.runs.record import RunRecord


@dataclass(frozen=True, kw_only=True)
class Observations:
    telemetry: Telemetry = field(default_factory=Telemetry)
    profile: StepProfile | None = None
    ttft: list[TtftSplit] = field(default_factory=list)


def observed(record: "RunRecord", trace: "Trace", folder: Path) -> "RunRecord":
    """Store the test's telemetry in its folder, and add to the record what it shows. This never costs a verdict."""
    observations, findings = Observations(profile=trace.profile), []
    if record.settings.get("profile") and record.status == "finished" and trace.profile is None:
        message = (
            "No profile was captured: the test ended too soon, or the engine computes in other processes, as with "
            "tensor parallelism. See replica_0.log, and try more --samples."
        )
        findings.append(Finding.warning("no-profile", message))
    try:
        if trace.heartbeats:
            engines, gpus = (table(trace, record.time_scale) for table in (telemetry.engine_table, telemetry.gpu_table))
            summary = telemetry.summarize(engines, gpus, trace, record.time_scale, len(record.engines))
            observations = replace(observations, telemetry=summary)
            telemetry.write_table(folder / telemetry.ENGINES_FILE, engines)
            telemetry.write_table(folder / telemetry.GPUS_FILE, gpus)
            if trace.samples and record.mode == "performance" and record.status in ("finished", "stopped"):
                evidence = Evidence(
                    samples=with_latencies(read_samples(folder)),
                    engines=engines,
                    gpus=gpus,
                    limits=record.limits,
                    max_sequences=record.engines[0]["max_sequences"],
                    kv_tokens=record.engines[0]["kv_tokens"],
                    profile=trace.profile,
                )
                observations = replace(observations, ttft=split_ttft(evidence.samples) if record.limits else [])
                findings += filter(None, [bottleneck(evidence)])
    except Exception as error:
        findings.append(Finding.warning("telemetry", f"Telemetry is incomplete: {first_line(error)}"))
    return record.updated(observations=observations, findings=record.findings + findings)


def print_observations(console: Console, observations: Observations) -> None:
    seen, profile, splits = observations.telemetry, observations.profile, observations.ttft
    # The two overall rows, then the worst replica if there are several. The report has them all.
    worst = [max(splits[2:], key=lambda split: split.ttft_p99_ms)] if len(splits) > 3 else []
    for index, split in enumerate(splits[:2] + worst):
        engine = f"queue and prefill {split.queue_ms:,.1f}"
        if split.prefill_ms is not None:
            engine = f"queue {split.queue_ms:,.1f} + prefill {split.prefill_ms:,.1f}"
        group = split.group + (", the worst" if index == 2 else "")
        console.print(f"  {'' if index else 'Mean TTFT':12}dispatch {split.dispatch_ms:,.1f} + {engine} ms  ({group})")
    if seen.power_w and seen.tokens_per_joule:
        power = f"{seen.power_w:,.0f} W, {seen.tokens_per_joule:,.2f} tokens/J"
        console.print(f"  Power       {power}  ({telemetry.NOT_MLPERF_POWER})")
    if profile is not None:
        total_ms = sum(profile.time_ms.values())
        shares = ", ".join(f"{kind} {time_ms / total_ms:.1%}" for kind, time_ms in profile.time_ms.items())
        console.print(f"  {profile.device} time    {shares}  ({profile.steps} steps, {total_ms:,.0f} ms)")
