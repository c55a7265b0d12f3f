"""What a run's record holds beyond its verdict: telemetry, a profile and the diagnosis."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from harness.errors import first_line
from harness.findings import Finding
from harness.reporting import telemetry
from harness.reporting.profile import StepProfile
from harness.reporting.telemetry import Telemetry

if TYPE_CHECKING:
    from harness.loadgen.supervise import Trace
    from harness.runs.record import RunRecord


@dataclass(frozen=True, kw_only=True)
class Observations:
    telemetry: Telemetry = field(default_factory=Telemetry)
    profile: StepProfile | None = None


def observed(record: "RunRecord", trace: "Trace", folder: Path) -> "RunRecord":
    """Store the test's telemetry in its folder, and add to the record what it shows. This never costs a verdict."""
    observations, findings = Observations(profile=trace.profile), []
    if record.settings.get("profile") and record.status == "finished" and trace.profile is None:
        message = (
            "No profile was captured: the test ended too soon, or the engine computes in other processes, as with "
            "tensor parallelism. See replica_0.log, and try more --samples."
        )
        findings.append(Finding.warning("profile", message))
    try:
        if trace.heartbeats:
            engines, gpus = (table(trace, record.time_scale) for table in (telemetry.engine_table, telemetry.gpu_table))
            telemetry.write_table(folder / telemetry.ENGINES_FILE, engines)
            telemetry.write_table(folder / telemetry.GPUS_FILE, gpus)
            summary = telemetry.summarize(engines, gpus, trace, record.time_scale, len(record.engines))
            observations = replace(observations, telemetry=summary)
    except Exception as error:
        findings.append(Finding.warning("telemetry", f"Telemetry is incomplete: {first_line(error)}"))
    return record.updated(observations=observations, findings=record.findings + findings)


def print_observations(console: Console, observations: Observations) -> None:
    seen, profile = observations.telemetry, observations.profile
    if seen.power_w and seen.tokens_per_joule:
        power = f"{seen.power_w:,.0f} W, {seen.tokens_per_joule:,.2f} tokens/J"
        console.print(f"  Power       {power}  ({telemetry.NOT_MLPERF_POWER})")
    if profile is not None:
        total_ms = sum(profile.time_ms.values())
        shares = ", ".join(f"{kind} {time_ms / total_ms:.1%}" for kind, time_ms in profile.time_ms.items())
        console.print(f"  {profile.device} time    {shares}  ({profile.steps} steps, {total_ms:,.0f} ms)")
