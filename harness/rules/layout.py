"""Where things stand in a submission tree. The writer and the checker both ask here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from harness.base.errors import InputError
from harness.rules.benchmarks import Rules, Target
from harness.rules.compliance import ComplianceTest
from harness.rules.rounds import LatencyLimits, Scenario

# Edge systems have SingleStream, which tokenrig judges and does not run.
AnyScenario = Scenario | Literal["singlestream"]
Division = Literal["closed", "open"]
DIVISIONS = ("closed", "open", "network")
MODEL_MAPPING_FILE = "model_mapping.json"
PERFORMANCE_RUN = "performance/run_1"
IMPLEMENTATION = "tokenrig"

_SCENARIOS_BY_FOLDER: dict[str, AnyScenario] = {
    "offline": "offline",
    "server": "server",
    "interactive": "interactive",
    "singlestream": "singlestream",
}


class Placement(NamedTuple):
    """The folders that a scenario's results go to."""

    scenario: Scenario
    benchmark_folder: str
    scenario_folder: str


@dataclass(frozen=True)
class ResultPaths:
    """One result: a scenario of a benchmark on a system. The names are those of its folders."""

    submitter_folder: Path
    rules: Rules
    system: str
    benchmark: str
    scenario: str

    @property
    def submitter(self) -> str:
        return self.submitter_folder.resolve().name

    @property
    def results(self) -> Path:
        return self._under("results")

    @property
    def performance(self) -> Path:
        return self.results / PERFORMANCE_RUN

    @property
    def accuracy(self) -> Path:
        return self.results / "accuracy"

    @property
    def compliance(self) -> Path:
        return self._under("compliance" if self.rules.round.layout == "A" else "results")

    def compliance_answers(self, test: ComplianceTest) -> Path:
        return self.compliance / test.name / "accuracy"

    def compliance_logs(self, test: ComplianceTest) -> Path:
        return self.compliance / test.name / PERFORMANCE_RUN

    @property
    def measurements(self) -> Path:
        return self._under("measurements" if self.rules.round.layout == "A" else "results")

    @property
    def measurements_json(self) -> Path:
        """In layout A, the official checker reads the implementation's name from this file's."""
        if self.rules.round.layout == "B":
            return self.measurements / "measurements.json"
        return self.measurements / f"{self.system}_{IMPLEMENTATION}_{self.scenario}.json"

    @property
    def system_json(self) -> Path:
        return self.submitter_folder / "systems" / f"{self.system}.json"

    @property
    def documentation(self) -> Path:
        return self.submitter_folder / "documentation"

    @property
    def source(self) -> Path:
        return self.submitter_folder / ("code" if self.rules.round.layout == "A" else "src")

    def _under(self, top: str) -> Path:
        return self.submitter_folder / top / self.system / self.benchmark / self.scenario


def is_submitter_folder(folder: Path) -> bool:
    has_results = (folder / "results").is_dir()
    has_systems = (folder / "systems").is_dir()
    if folder.resolve().parent.name in DIVISIONS:
        return has_results or has_systems
    return has_results and has_systems


def benchmark_name(rules: Rules, target: Target, *, interactive: bool = False) -> str:
    folders = rules.benchmark.folders
    for name in folders:
        if target_of(name) == target and ("interactive" in name) == interactive:
            return name
    raise InputError(
        f"Round {rules.round.name} has no {target}% target, only {', '.join(folders)}."
    )


def target_of(benchmark: str) -> Target:
    return "99.9" if benchmark.endswith("99.9") else "99"


def scenario_of(benchmark: str, folder: str) -> AnyScenario | None:
    """Whose limits apply in a folder. LoadGen's logs say Server for Interactive too."""
    scenario = _SCENARIOS_BY_FOLDER.get(folder.lower())
    if scenario == "server" and "interactive" in benchmark:
        return "interactive"
    return scenario


def limits_of(rules: Rules, scenario: AnyScenario) -> LatencyLimits | None:
    return None if scenario == "singlestream" else rules.limits_for(scenario)


def placements(rules: Rules, target: Target, scenarios: list[Scenario]) -> list[Placement]:
    """Where Interactive is a benchmark of its own, Offline's results go to both benchmarks."""
    benchmark = benchmark_name(rules, target)
    if "interactive" not in scenarios or _has_interactive_folder(rules):
        return [Placement(scenario, benchmark, scenario.title()) for scenario in scenarios]
    interactive_benchmark = benchmark_name(rules, target, interactive=True)
    places = [Placement("interactive", interactive_benchmark, "Server")]
    if "offline" in scenarios:
        places.append(Placement("offline", interactive_benchmark, "Offline"))
    if "server" in scenarios:
        others: list[Scenario] = [each for each in scenarios if each != "interactive"]
        places += placements(rules, target, others)
    return places


def scenario_folders(rules: Rules) -> list[tuple[str, ...]]:
    """The closed division needs one of each group."""
    if rules.benchmark.system_type == "edge":
        return [("Offline",), ("SingleStream",)]
    if _has_interactive_folder(rules):
        return [("Offline",), ("Server", "Interactive")]
    return [("Offline",), ("Server",)]


def missing_scenarios(rules: Rules, folders: set[str]) -> list[str]:
    """What a closed-division benchmark with these scenario folders still needs."""
    present = {folder.lower() for folder in folders}
    missing = []
    for group in scenario_folders(rules):
        if not any(name.lower() in present for name in group):
            missing.append(" or ".join(group))
    return missing


def _has_interactive_folder(rules: Rules) -> bool:
    """In v5.0, Interactive was a benchmark of its own, whose scenarios were Offline and Server."""
    is_own_benchmark = any("interactive" in name for name in rules.benchmark.folders)
    return "interactive" in rules.benchmark.limits and not is_own_benchmark
