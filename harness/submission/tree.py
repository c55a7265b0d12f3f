"""Write a submission tree. Which runs deserve one is decided elsewhere, and their folders are only read."""

import importlib.metadata
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import harness
from harness.base.files import SHIPPED
from harness.logs.accuracy_log import truncated
from harness.logs.detail_log import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG
from harness.logs.test06 import REPORT_FILE, verify_test06
from harness.rules.benchmarks import Rules, Target
from harness.rules.floors import ACCURACY_FILE, format_accuracy_file
from harness.rules.layout import IMPLEMENTATION, MODEL_MAPPING_FILE, Slot, placements
from harness.rules.rounds import Scenario
from harness.submission import paperwork
from harness.submission.description import Description
from harness.submission.results import Run, ScenarioResult


def write_tree(
    folder: Path, rules: Rules, target: Target, description: Description, results: Mapping[Scenario, ScenarioResult]
) -> None:
    """`folder` is to be <division>/<submitter>. Raises OSError."""
    record = next(iter(results.values())).performance.record
    mapping = {}
    for scenario, benchmark, scenario_folder in placements(rules, target, list(results)):
        # Only the reference model may go by the benchmark's own name.
        name = f"simulated-{benchmark}" if description.mock else benchmark
        slot = Slot(folder, rules, description.system_id, name, scenario_folder)
        source = slot.source / name / IMPLEMENTATION
        if name not in mapping:
            mapping[name] = benchmark
            _write_source(source)
            _write(source / "README.md", paperwork.source_readme(description, record.settings["engine"]["name"]))
            _write(source / f"{description.system_id}.yaml", paperwork.system_file(results))
        result = results[scenario]
        _write_logs(slot, result)
        _write_json(slot.system_json, description.system)
        _write_json(slot.measurements_json, description.measurements)
        _write(slot.measurements / "user.conf", paperwork.user_conf(result.performance.record, rules))
        _write(slot.measurements / "mlperf.conf", paperwork.mlperf_conf(rules))
        readme = paperwork.result_readme(result, description, str(source.relative_to(folder)))
        _write(slot.measurements / "README.md", readme)
    _write(folder / "documentation" / "calibration.md", paperwork.calibration_notes(description))
    if list(mapping) != list(mapping.values()):
        _write_json(folder / MODEL_MAPPING_FILE, mapping)


def _write_logs(slot: Slot, result: ScenarioResult) -> None:
    _copy(result.performance, slot.performance, DETAIL_LOG, SUMMARY_LOG, ACCURACY_LOG)
    _copy(result.accuracy, slot.accuracy, DETAIL_LOG, SUMMARY_LOG)
    ends, sha256 = truncated(result.accuracy.folder / ACCURACY_LOG)
    (slot.accuracy / ACCURACY_LOG).write_bytes(ends)
    _write(slot.accuracy / ACCURACY_FILE, format_accuracy_file(result.accuracy_figures, sha256))
    if (run := result.test06) is not None:
        _copy(run, slot.test06 / "accuracy", ACCURACY_LOG)
        offline = run.record.scenario == "offline"
        verification = verify_test06(run.folder / ACCURACY_LOG, offline=offline, eos_ids=run.record.eos_ids)
        _write(slot.test06 / REPORT_FILE, verification.report)


def _write_source(folder: Path) -> None:
    """The code that is running, installable as it stands, whether it came from a checkout or a wheel."""
    packages = Path(harness.__file__).parents[1]
    # Systems are left out: a user's own may hold secrets, and the one that ran is written beside the code.
    ignore = shutil.ignore_patterns(".*", "__pycache__", "_shipped", "systems")
    for source in (packages / "harness", packages / "quantize", SHIPPED / "configs", SHIPPED / "scenarios"):
        shutil.copytree(source, folder / source.name, ignore=ignore, copy_function=shutil.copyfile)
    for path in folder.rglob("*/"):
        path.chmod(folder.stat().st_mode)  # an installation may be read-only
    requirements = [line for line in importlib.metadata.requires("tokenrig") or () if "extra ==" not in line]
    project = (
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n\n'
        f'[project]\nname = "tokenrig"\nversion = "{harness.__version__}"\n'
        f"dependencies = {json.dumps(requirements, indent=4)}\n"
        'scripts = { tokenrig = "harness.cli.main:main" }\n\n'
        '[tool.hatch.build.targets.wheel]\npackages = ["harness", "quantize"]\n'
        'force-include = { configs = "harness/_shipped/configs", scenarios = "harness/_shipped/scenarios" }\n'
    )
    _write(folder / "pyproject.toml", project)


def _copy(run: Run, folder: Path, *names: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copyfile(run.folder / name, folder / name)


def _write_json(path: Path, fields: Mapping[str, str]) -> None:
    _write(path, json.dumps(fields, indent=4) + "\n")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
