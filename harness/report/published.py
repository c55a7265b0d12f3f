"""Set a result beside the published ones, and say how they differ."""

import re
from dataclasses import dataclass
from functools import cache

from harness.base.files import SHIPPED, read_yaml
from harness.base.schema import Strict, validate
from harness.report.result import Result


class Entry(Strict):
    round: str
    submitter: str
    gpu: str
    chips: int
    engine: str | None = None
    offline: float | None = None
    server: float | None = None
    interactive: float | None = None
    note: str | None = None


class Published(Strict):
    sources: dict[str, str]
    # Each by benchmark.
    results: dict[str, list[Entry]]
    best_per_chip: dict[str, dict[str, dict[str, str]]]


@dataclass(frozen=True)
class Neighbour:
    entry: Entry
    tokens_per_second: float
    per_chip: float
    # The result's figure a chip over this one's. None where that would mean nothing.
    ratio: float | None
    differences: list[str]


@dataclass(frozen=True)
class Standing:
    # None if no published entry has the result's GPU; the neighbours are then the best on each GPU.
    gpu: str | None
    neighbours: list[Neighbour]
    # True of the result against every entry.
    differences: list[str]
    best_per_chip: str | None
    sources: dict[str, str]


@cache
def load_published() -> Published:
    path = SHIPPED / "configs" / "published.yaml"
    return validate(Published, read_yaml(path), path)


@cache
def known_gpu(name: str | None) -> str | None:
    """As the published results call it. A GH200 is no H200."""
    names = {entry.gpu for entries in load_published().results.values() for entry in entries}
    return next((gpu for gpu in sorted(names) if re.search(rf"(?<![a-z]){gpu}(?![a-z\d])", name or "", re.I)), None)


def standing_of(result: Result) -> Standing | None:
    """None if no result of its benchmark and scenario is listed."""
    published, scenario, gpu = load_published(), result.check.scenario, known_gpu(result.gpu)
    entries = [entry for entry in published.results.get(result.benchmark or "", []) if getattr(entry, scenario, None)]
    if not entries:
        return None
    entries.sort(key=lambda entry: getattr(entry, scenario) / entry.chips)
    if alike := [entry for entry in entries if entry.gpu == gpu]:
        entries = alike
    else:
        gpu, best = None, {entry.gpu: entry for entry in entries}
        entries = [entry for entry in entries if best[entry.gpu] is entry]
    is_comparable = result.is_benchmark_model and result.kind != "simulated"
    neighbours = []
    for entry in reversed(entries):
        score = getattr(entry, scenario)
        ratio = result.per_chip * entry.chips / score if result.per_chip and is_comparable else None
        neighbours.append(Neighbour(entry, score, score / entry.chips, ratio, _differences(result, entry)))
    return Standing(
        gpu=gpu,
        neighbours=neighbours,
        differences=_own_differences(result),
        best_per_chip=published.best_per_chip.get(result.benchmark or "", {}).get(gpu or "", {}).get(scenario),
        sources={name: source for name, source in published.sources.items() if any(e.round == name for e in entries)},
    )


def _differences(result: Result, entry: Entry) -> list[str]:
    differences = []
    if entry.round != result.check.round:
        differences.append(f"round {entry.round}, not {result.check.round}")
    if result.chips and entry.chips != result.chips:
        differences.append(f"{entry.chips} chip{'s' * (entry.chips > 1)}, not {result.chips}")
    return [*differences, entry.note] if entry.note else differences


def _own_differences(result: Result) -> list[str]:
    kinds = {
        "trial": "is a trial, not a full run",
        "rehearsal": "is a rehearsal on random weights, with forced answer lengths",
        "simulated": "is simulated, so its figures say nothing of any hardware",
    }
    short = result.record is not None and result.record.short and result.kind != "trial"
    reasons = {
        kinds.get(result.kind or "", ""): result.kind in kinds,
        "is shorter than the rules require": short,
        f"is of another model than {result.benchmark_title}": not result.is_benchmark_model,
        "did not pass": not result.check.passed,
        "has no known count of GPUs": result.chips is None,
    }
    return [reason for reason, holds in reasons.items() if holds]
