"""Where things stand in a submission tree. The writer and the checker both ask here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.base.errors import InputError
from harness.rules.benchmarks import Rules, Target
from harness.rules.rounds import Scenario

Division = Literal["closed", "open"]
DIVISIONS = ("closed", "open", "network")
MODEL_MAPPING_FILE = "model_mapping.json"
IMPLEMENTATION = "tokenrig"


@dataclass(frozen=True)
class Slot:
    """One result: a scenario of a benchmark on a system. The names are those of its folders."""

    submitter_folder: Path
    rules: Rules
    system: str
    benchmark: str
    scenario: str

    @property
    def results(self) -> Path:
        return self._under("results")

    @property
    def performance(self) -> Path:
        return self.results / "performance" / "run_1"

    @property
    def accuracy(self) -> Path:
        return self.results / "accuracy"

    @property
    def test06(self) -> Path:
        return self._under("compliance" if self.rules.round.layout == "A" else "results") / "TEST06"

    @property
    def measurements(self) -> Path:
        return self._under("measurements" if self.rules.round.layout == "A" else "results")

    @property
    def measurements_json(self) -> Path:
        """Layout A takes any name that begins with the system's; v4.1 reads the implementation from it."""
        if self.rules.round.layout == "B":
            return self.measurements / "measurements.json"
        return self.measurements / f"{self.system}_{IMPLEMENTATION}_{self.scenario}.json"

    @property
    def system_json(self) -> Path:
        return self.submitter_folder / "systems" / f"{self.system}.json"

    @property
    def source(self) -> Path:
        return self.submitter_folder / ("code" if self.rules.round.layout == "A" else "src")

    def _under(self, top: str) -> Path:
        return self.submitter_folder / top / self.system / self.benchmark / self.scenario


def has_interactive_benchmark(rules: Rules) -> bool:
    """In v5.0, Interactive was a benchmark of its own, whose scenarios were Offline and Server."""
    return any("interactive" in name for name in rules.benchmark.folders)


def has_interactive_folder(rules: Rules) -> bool:
    return "interactive" in rules.benchmark.limits and not has_interactive_benchmark(rules)


def benchmark_name(rules: Rules, target: Target) -> str:
    name = f"{rules.benchmark.name}-{target}"
    if name not in rules.benchmark.folders:
        raise InputError(
            f"Round {rules.round.name} has no {target}% target, only {', '.join(rules.benchmark.folders)}."
        )
    return name


def target_of(benchmark: str) -> Target:
    return "99.9" if benchmark.endswith("99.9") else "99"


def scenario_of(benchmark: str, folder: str) -> Scenario | None:
    """Whose limits apply in a folder. LoadGen's logs say Server for Interactive too."""
    match folder.lower():
        case "offline":
            return "offline"
        case "server":
            return "interactive" if "interactive" in benchmark else "server"
        case "interactive":
            return "interactive"
    return None


def placements(rules: Rules, target: Target, scenarios: list[Scenario]) -> list[tuple[Scenario, str, str]]:
    """Each scenario with a benchmark and a scenario folder that its results go to."""
    benchmark = benchmark_name(rules, target)
    if not has_interactive_benchmark(rules) or "interactive" not in scenarios:
        return [(scenario, benchmark, scenario.title()) for scenario in scenarios]
    interactive = f"{rules.benchmark.name}-interactive-{target}"
    places: list[tuple[Scenario, str, str]] = [("interactive", interactive, "Server")]
    if "offline" in scenarios:
        places.append(("offline", interactive, "Offline"))
    if "server" in scenarios:
        places += placements(rules, target, [scenario for scenario in scenarios if scenario != "interactive"])
    return places


def missing_scenarios(rules: Rules, folders: set[str]) -> list[str]:
    """What a closed-division benchmark with these scenario folders still needs."""
    present = {folder.lower() for folder in folders}
    online = ["server", "interactive"] if has_interactive_folder(rules) else ["server"]
    return [" or ".join(map(str.title, group)) for group in (["offline"], online) if present.isdisjoint(group)]
