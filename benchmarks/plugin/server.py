"""Server through LoadGen on one H200: stock vLLM, then the plugin, on the same arrivals. About 15 minutes.

Usage: python -m benchmarks.plugin.server LENGTHS.csv DATASET RUNS_FOLDER > benchmarks/results/server_h200.json

Each is rehearsal.py's Server test, in RUNS_FOLDER/stock and RUNS_FOLDER/tuned. A finished one is used as it is.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.plugin.offline import KIND, SYSTEMS, rehearse
from harness.runs.folder import read_samples

QPS = 12  # above the 10.6 samples a second that stock reaches in Offline
SAMPLES = 3000


def trial(system: str, lengths: str, dataset: str, out: Path) -> dict[str, Any]:
    options = ["--server-samples", str(SAMPLES), "--set", f"server.qps={QPS}"]
    figures = rehearse("server", system, lengths, dataset, out, options)
    samples = read_samples(out / "server")
    issued_s, finished_s = samples["issued_s"], samples["finished_s"]
    moments_s = np.arange(30, issued_s.max(), 30)
    return {
        **figures,
        "arrivals_s": round(float(issued_s.max()), 1),
        "in_flight_every_30_s": [int(((issued_s <= now_s) & (finished_s > now_s)).sum()) for now_s in moments_s],
    }


def main(lengths: str, dataset: str, runs: str) -> None:
    trials = {name: trial(system, lengths, dataset, Path(runs, name)) for name, system in SYSTEMS.items()}
    command = f"python -m benchmarks.plugin.server {Path(lengths).name} {Path(dataset).name} RUNS_FOLDER"
    print(json.dumps({"kind": KIND, "command": command, **trials}, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
