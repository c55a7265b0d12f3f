"""Offline on one H200 with ever more of the plugin: the steps between kernels_offline.py's two runs. 12 minutes.

Usage: python -m benchmarks.plugin.parts LENGTHS.csv RUNS_FOLDER > benchmarks/results/parts_h200.json

Each step keeps stock's scheduler and engine options. A finished one in RUNS_FOLDER is used as it is.
"""

import json
import sys
from pathlib import Path

from benchmarks.plugin.offline import KIND, SYSTEMS, rehearse
from harness.config.layers import Choices, resolve

STEPS = {
    "attention": ("fusion", "attention"),
    "matmul": ("fusion", "attention", "matmul"),
    "fusion": ("fusion",),
}


def main(lengths: str, runs: str) -> None:
    tuned = resolve(Choices(SYSTEMS["tuned"]), "offline").engine.plugin
    steps = {}
    for name, parts in STEPS.items():
        options = ["--set", f"engine.plugin={json.dumps({part: tuned[part] for part in parts})}"]
        steps[name] = rehearse("offline", SYSTEMS["stock"], lengths, "synthetic", Path(runs, name), options)
    command = f"python -m benchmarks.plugin.parts {Path(lengths).name} RUNS_FOLDER"
    print(json.dumps({"kind": KIND, "command": command, **steps}, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
