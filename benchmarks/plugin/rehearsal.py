"""What the GPU benchmarks share: one test through LoadGen, and its figures."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.base.console import make_console
from harness.base.environment import set_library_defaults
from harness.config.layers import CliOptions, flatten, resolve
from harness.logs.detail_log import DETAIL_LOG, read_detail_log
from harness.records.folder import claim_folder, read_samples
from harness.records.record import RunRecord, read_record
from harness.rules.rounds import Scenario
from harness.runs.plan import prepare
from harness.runs.progress import RunView
from harness.runs.session import Session

KIND = "rehearsal on random weights, not verified by MLCommons"
_DETAILS = {"gpus", "workers", "scheduler", "plugin", "experts_touched"}
_KEYS_THAT_DECIDE_NOTHING = ("system", "description")


def new_session() -> Session:
    set_library_defaults()
    return Session(RunView(make_console(stderr=True)))


def rehearse(
    session: Session, folder: Path, system: str, scenario: Scenario, assignments: Sequence[str]
) -> dict[str, Any]:
    """A test that is already in `folder` is not repeated. One that can no longer pass ends early."""
    if not folder.exists():
        plan = prepare(resolve(CliOptions(system, assignments=assignments), scenario))
        session.run(plan, claim_folder(folder, scenario), fail_fast=True)
    record = read_record(folder)
    if record.system != system or record.status != "finished":
        raise SystemExit(
            f"{folder} holds no finished run of {system}. Remove it to run that test again."
        )
    return figures_of(folder, system)


def figures_of(folder: Path, system: str) -> dict[str, Any]:
    """`system` is the shipped one, with which the command repeats the run."""
    record = read_record(folder)
    if (record.kind, record.status) != ("rehearsal", "finished"):
        raise SystemExit(f"{folder} holds no finished rehearsal.")
    engine = record.engines[0]
    figures = {
        "kind": KIND,
        "command": command_of(record, system),
        "system": system,
        "started_at": record.started_at.isoformat(),
        "versions": record.versions | record.engine_versions,
        "kv_tokens": engine.kv_tokens,
        "passed": record.passed,
        **asdict(record.figures),
        "loadgen_tokens_per_second": _loadgens_rate(record, folder),
        "tokens": int(read_samples(folder)["output_tokens"].sum()),
        "queue": next(
            (each.message for each in record.findings if each.rule.startswith("queue-")), None
        ),
        "telemetry": asdict(record.observations.telemetry),
        **engine.details.model_dump(include=_DETAILS),
    }
    return {key: value for key, value in figures.items() if value is not None}


def _loadgens_rate(record: RunRecord, folder: Path) -> float | None:
    """Published results are by LoadGen's clock, whereas a trial is timed to its last answer."""
    if record.figures.last_answer_s is None:
        return None
    log = read_detail_log(folder / DETAIL_LOG)
    return log.number(log.score_key)


def command_of(record: RunRecord, system: str) -> str:
    """It sets whatever the run had that the system, as it now ships, does not."""
    shipped = resolve(CliOptions(system), record.scenario).model_dump(mode="json")
    by_key = flatten(shipped)
    ran = flatten(record.settings)
    changes = {key: value for key, value in ran.items() if by_key.get(key) != value}
    changes |= dict.fromkeys(_keys_removed(shipped, record.settings))
    words = ["tokenrig", "run", record.scenario, "--system", system]
    for key, value in changes.items():
        if key not in _KEYS_THAT_DECIDE_NOTHING:
            words += ["--set", f"{key}={json.dumps(value)}"]
    return shlex.join(words)


def _keys_removed(shipped: dict[str, Any], ran: dict[str, Any]) -> list[str]:
    """A run without the plugin stores an empty section, which only `null` asks for."""
    removed = []
    for key, value in shipped.items():
        if not isinstance(value, dict) or not isinstance(ran.get(key), dict):
            if key not in ran and value is not None:
                removed.append(key)
        elif value and not ran[key]:
            removed.append(key)
        else:
            removed += [f"{key}.{inner}" for inner in _keys_removed(value, ran[key])]
    return removed
