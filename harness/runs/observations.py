"""What a run's record holds beyond its verdict: telemetry, a profile and the diagnosis."""

from dataclasses import dataclass, field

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
