"""What a run's record holds beyond its verdict: telemetry, a profile and the diagnosis."""

from dataclasses import dataclass, field

from rich.console import Console

from harness.runs import telemetry
from harness.runs.diagnosis import TtftSplit
from harness.runs.telemetry import Telemetry
from harness.telemetry.profile import StepProfile


@dataclass(frozen=True)
class Ceiling:
    """`basis` says what bounds it, or why it is unknown."""

    basis: str
    tokens_per_second: float | None = None
    share: float | None = None

    def __str__(self) -> str:
        if self.share is None:
            return f"unknown. {self.basis}"
        return f"{self.share:.0%} of {self.tokens_per_second:,.0f} tokens/s  ({self.basis})"


@dataclass(frozen=True, kw_only=True)
class Observations:
    telemetry: Telemetry = field(default_factory=Telemetry)
    profile: StepProfile | None = None
    ttft: list[TtftSplit] = field(default_factory=list)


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
