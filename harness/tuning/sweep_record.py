"""sweep.json and sweep.csv: a sweep's points so far."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from harness.base.files import write_text
from harness.base.schema import read_versioned
from harness.base.text import to_csv
from harness.rules.rounds import LatencyLimits, Scenario
from harness.runs.eligibility import Kind
from harness.tuning.ladder import Probe

SWEEP_FILE, SWEEP_CSV, SWEEP_PAGE = "sweep.json", "sweep.csv", "sweep.html"
_COLUMNS = ("qps", "tokens_per_second", "ttft_p99_ms", "tpot_p99_ms", "passed", "complete", "samples", "folder")


class Point(Probe):
    """If it is complete, its figures are LoadGen's, over all samples."""

    tokens_per_second: float


class SweepRecord(BaseModel):
    format_version: int = 1
    finished: bool = False
    kind: Kind
    system: str
    benchmark: str
    scenario: Scenario
    round: str
    limits: LatencyLimits
    identity: dict[str, Any]
    # As the user gave them; none if the sweep chooses.
    rates: list[float]
    offline_qps: float | None = None
    # By rate.
    points: list[Point] = Field(default_factory=list)

    @property
    def best(self) -> Point | None:
        return max((point for point in self.points if point.passed), key=lambda point: point.qps, default=None)

    def write(self, folder: Path) -> None:
        write_text(folder / SWEEP_FILE, self.model_dump_json(indent=2) + "\n")
        rows = ([self.kind, *(getattr(point, name) for name in _COLUMNS)] for point in self.points)
        write_text(folder / SWEEP_CSV, to_csv([["kind", *_COLUMNS], *rows]))


def read_sweep(folder: Path) -> SweepRecord:
    return read_versioned(folder / SWEEP_FILE, SweepRecord)
