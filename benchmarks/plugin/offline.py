"""Offline through LoadGen on one H200: stock vLLM, then the plugin, on the same samples. About 12 minutes.

Usage: python -m benchmarks.plugin.offline LENGTHS.csv RUNS_FOLDER > benchmarks/results/offline_h200.json

Each is rehearsal.py's Offline test, in RUNS_FOLDER/stock and RUNS_FOLDER/tuned. A finished one is used as it is.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.runs.folder import read_samples
from harness.runs.record import read_record

KIND = "rehearsal on random weights, not verified by MLCommons"
SYSTEMS = {"stock": "h200_x1_rehearsal", "tuned": "h200_x1_tuned_rehearsal"}


def rehearse(
    test: str, system: str, lengths: str, dataset: str, out: Path, options: Sequence[str] = ()
) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("rehearsal.py")), lengths, dataset, str(out)]
    figures = json.loads(subprocess.check_output([*command, "--system", system, "--tests", test, *options]))[test]
    if figures["system"] != system:
        sys.exit(f"{out} holds a run of {figures['system']}, not of {system}.")
    return {
        **{key: value for key, value in figures.items() if value is not None},
        "tokens": int(read_samples(out / test)["output_tokens"].sum()),
        "plugin": read_record(out / test).engines[0]["details"]["plugin"],
    }


def main(lengths: str, runs: str) -> None:
    stock, tuned = (
        rehearse("offline", system, lengths, "synthetic", Path(runs, name)) for name, system in SYSTEMS.items()
    )
    if stock["tokens"] != tuned["tokens"]:
        sys.exit(f"The runs differ in their work: {stock['tokens']} and {tuned['tokens']} tokens.")
    result = {
        "kind": KIND,
        "command": f"python -m benchmarks.plugin.offline {Path(lengths).name} RUNS_FOLDER",
        "versions": tuned["versions"],
        "stock_tokens_per_second": stock["tokens_per_second"],
        "tuned_tokens_per_second": tuned["tokens_per_second"],
        "ratio": round(tuned["tokens_per_second"] / stock["tokens_per_second"], 3),
        "stock": stock,
        "tuned": tuned,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
