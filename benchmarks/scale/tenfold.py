"""Time and memory of `run`, `check` and `report` at the usual size and at ten times that. Writes results/tenfold.json.

The engine is `instant`, and the dataset a Parquet file of random ids. score.py does the same for `score`.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

from harness.data.lengths import openorca_lengths
from harness.data.prompts import LLAMA2_VOCAB_SIZE, synthetic_dataset

SIZES = (24_576, 245_760)
RUN = "run offline --system instant --dataset rows.parquet --qps 1000 --samples {samples}"
COMMANDS = {
    "run": f"{RUN} --out performance",
    "run, accuracy mode": f"{RUN} --mode accuracy --out accuracy",
    "check of the accuracy run": "check accuracy",
    "report": "report performance",
}


def measure(arguments: str, folder: str) -> dict[str, float]:
    """Memory is the peak of the resident sets of all the command's processes together."""
    start_s, peak_bytes = time.monotonic(), 0
    command = [sys.executable, "-m", "harness", *arguments.split()]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in [process, *process.children(True)]))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"tokenrig {arguments} ended with status {process.returncode}.")
    return {"wall_s": round(time.monotonic() - start_s, 1), "peak_memory_mb": round(peak_bytes / 1e6)}


def main() -> None:
    figures: dict[str, dict[int, dict[str, float]]] = {name: {} for name in COMMANDS}
    for samples in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            rows = synthetic_dataset(openorca_lengths(samples), LLAMA2_VOCAB_SIZE).llama2_ids
            assert rows is not None
            table = pyarrow.table({"tok_input": pyarrow.LargeListArray.from_arrays(rows.offsets, rows.ids)})
            pyarrow.parquet.write_table(table, Path(folder, "rows.parquet"))
            for name, arguments in COMMANDS.items():
                figures[name][samples] = measure(arguments.format(samples=samples), folder)
    results = {
        "kind": "simulated engine, real LoadGen",
        "command": "python -m benchmarks.scale.tenfold",
        "host": f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}",
        **figures,
    }
    text = json.dumps(results, indent=2) + "\n"
    (Path(__file__).parents[1] / "results" / "tenfold.json").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
