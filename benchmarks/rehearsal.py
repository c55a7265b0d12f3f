"""The main job on a GPU, with one model load: Offline, Server, a short test repeated for noise, and a profile."""

import argparse
from dataclasses import replace
from pathlib import Path

from harness.config.layers import Choices, changed, resolve
from harness.environment import keep_libraries_private
from harness.reporting.console import make_console
from harness.reporting.progress import ProgressView
from harness.reporting.summary import print_record
from harness.runs.folder import claim_folder
from harness.runs.plan import prepare
from harness.runs.session import Session

NOISE_REPEATS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", help="CSV of prompt_tokens and generated_tokens")
    parser.add_argument("dataset", help="real prompts, for Server")
    parser.add_argument("out", type=Path)
    parser.add_argument("--system", default="h200_x1_rehearsal")
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    parser.add_argument("--offline-samples", type=int, default=2478)
    parser.add_argument("--noise-samples", type=int, default=128)
    parser.add_argument("--server-samples", type=int, default=2140)
    arguments = parser.parse_args()

    keep_libraries_private()
    choices = Choices(arguments.system, assignments=[f"rehearsal.lengths={arguments.lengths}", *arguments.assignments])
    offline = changed(resolve(choices, "offline"), {"samples": arguments.offline_samples})
    server = changed(resolve(choices, "server"), {"samples": arguments.server_samples, "dataset": arguments.dataset})
    # A low output cap spares the long tail; the context keeps its size, so that the engine is not reloaded.
    short = changed(offline, {"samples": arguments.noise_samples, "generation.max_new_tokens": 32})
    tests = {"offline": offline, "server": server} | {f"noise-{number}": short for number in range(NOISE_REPEATS)}
    tests["profile"] = changed(short, {"samples": 2 * arguments.noise_samples, "profile": True})
    plans = {name: prepare(settings) for name, settings in tests.items()}
    view = ProgressView(make_console())
    with Session(view) as session:
        for name, plan in plans.items():
            folder = claim_folder(arguments.out / name, name)
            record = session.run(replace(plan, replicas=plans["offline"].replicas), folder)
            print_record(view.console, record, folder)


if __name__ == "__main__":
    main()
