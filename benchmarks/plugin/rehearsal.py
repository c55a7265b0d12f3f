"""The main job on a GPU: Offline, Server, a short test repeated for noise, and a profile. Prints their figures.

The engine loads again only where a scenario's settings differ. Tests already finished in OUT are not repeated.
"""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.base.console import make_console
from harness.base.environment import set_library_defaults
from harness.config.layers import Choices, changed, resolve
from harness.runs.folder import claim_folder
from harness.runs.plan import prepare
from harness.runs.progress import RunView
from harness.runs.record import read_record
from harness.runs.session import Session
from harness.runs.summary import KIND_LABELS, print_record

TESTS = ("offline", "server", "noise-0", "noise-1", "noise-2", "profile")


def run(arguments: argparse.Namespace, names: list[str]) -> None:
    set_library_defaults()
    choices = Choices(arguments.system, assignments=[f"rehearsal.lengths={arguments.lengths}", *arguments.assignments])
    offline = prepare(changed(resolve(choices, "offline"), {"samples": arguments.offline_samples}))
    server = changed(resolve(choices, "server"), {"samples": arguments.server_samples, "dataset": arguments.dataset})
    # A low output cap spares the long tail. Offline's replicas keep the context's size, so that none is reloaded.
    short = changed(offline.settings, {"samples": arguments.noise_samples, "generation.max_new_tokens": 32})
    profiled = changed(short, {"samples": 2 * arguments.noise_samples, "profile": True})
    noise, profile = (replace(prepare(settings), replicas=offline.replicas) for settings in (short, profiled))
    plans = {"offline": offline, "server": prepare(server), "profile": profile}
    view = RunView(make_console(stderr=True))
    with Session(view) as session:
        for name in names:
            folder = claim_folder(arguments.out / name, name)
            print_record(view.console, session.run(plans.get(name, noise), folder), folder)


def figures(folder: Path) -> dict[str, Any]:
    record = read_record(folder)
    if record.status != "finished":
        raise SystemExit(f"{folder} did not finish. Remove it to run that test again.")
    engine, seen = record.engines[0], record.observations
    return {
        "kind": KIND_LABELS[record.kind],
        "system": record.system,
        "started_at": record.started_at.isoformat(),
        "gpus": engine["details"]["gpus"],
        "versions": record.versions | engine["details"]["versions"],
        "kv_tokens": engine["kv_tokens"],
        "passed": record.passed,
        **asdict(record.figures),
        "queue": next((each.message for each in record.findings if each.rule.startswith("queue-")), None),
        "telemetry": asdict(seen.telemetry),
        "profile": seen.profile and asdict(seen.profile),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", help="CSV of prompt_tokens and generated_tokens")
    parser.add_argument("dataset", help="real prompts, for Server")
    parser.add_argument("out", type=Path)
    parser.add_argument("--system", default="h200_x1_rehearsal")
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=TESTS)
    parser.add_argument("--offline-samples", type=int, default=2478)
    parser.add_argument("--noise-samples", type=int, default=128)
    parser.add_argument("--server-samples", type=int, default=2140)
    arguments = parser.parse_args()
    if missing := [name for name in arguments.tests if not (arguments.out / name).exists()]:
        run(arguments, missing)
    print(json.dumps({name: figures(arguments.out / name) for name in arguments.tests}, indent=2))


if __name__ == "__main__":
    main()
