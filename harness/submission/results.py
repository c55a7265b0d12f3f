"""The finished runs that a tree is made of."""

from dataclasses import dataclass
from pathlib import Path

from harness.runs.record import RunRecord


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord


@dataclass(frozen=True)
class ScenarioResult:
    performance: Run
    accuracy: Run
    # The keys of accuracy.txt.
    accuracy_figures: dict[str, float]
    # The open division does not need it.
    test06: Run | None

    @property
    def runs(self) -> list[Run]:
        return [self.performance, self.accuracy, *([self.test06] if self.test06 else [])]
