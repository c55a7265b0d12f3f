"""Offline through LoadGen on one H200: stock vLLM, then the plugin, on the same samples. About 13 minutes.

Usage: python benchmarks/kernels_offline.py LENGTHS.csv RUNS_FOLDER > benchmarks/results/offline_h200.json

A finished run in RUNS_FOLDER/stock or RUNS_FOLDER/tuned is used as it is.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness.runs.folder import read_samples
from harness.runs.record import read_record

SYSTEMS = {"stock": "h200_x1_rehearsal", "tuned": "h200_x1_tuned_rehearsal"}
SAMPLES = 2478


def run(system: str, lengths: str, folder: Path) -> dict[str, Any]:
    command = ["run", "offline", "--system", system, "--samples", str(SAMPLES), "--set"]
    if not folder.exists():
        arguments = [*command, f"rehearsal.lengths={lengths}", "--out", str(folder)]
        subprocess.run([sys.executable, "-m", "harness", *arguments], stdout=sys.stderr, check=True)
    record = read_record(folder)
    if (record.status, record.system, record.figures.sample_count) != ("finished", system, SAMPLES):
        sys.exit(f"{folder} is not a finished run of {SAMPLES} samples on {system}.")
    engine, samples = record.engines[0], read_samples(folder)
    return {
        "command": shlex.join(["tokenrig", *command, f"rehearsal.lengths={Path(lengths).name}"]),
        "started_at": record.started_at.isoformat(),
        "gpus": engine["details"]["gpus"],
        "versions": record.versions | engine["details"]["versions"],
        "plugin": engine["details"]["plugin"],
        "kv_tokens": engine["kv_tokens"],
        "tokens": int(samples["output_tokens"].sum()),
        "duration_s": record.figures.duration_s,
        "tokens_per_second": record.figures.tokens_per_second,
    }


def main(lengths: str, runs: str) -> None:
    stock, tuned = (run(system, lengths, Path(runs, name)) for name, system in SYSTEMS.items())
    if stock["tokens"] != tuned["tokens"]:
        sys.exit(f"The runs differ in their work: {stock['tokens']} and {tuned['tokens']} tokens.")
    result = {
        "kind": "rehearsal on random weights, not verified by MLCommons",
        "command": f"python benchmarks/kernels_offline.py {Path(lengths).name} RUNS_FOLDER",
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
