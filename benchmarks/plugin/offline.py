"""Llama-2-70B Offline through LoadGen on one H200: the plugin, then stock vLLM, on the same samples. 12 minutes.

Usage: python -m benchmarks.plugin.offline RUNS_FOLDER > benchmarks/results/offline_h200.json
"""

import json
import sys
from pathlib import Path

from benchmarks.plugin.rehearsal import KIND, new_session, rehearse

SYSTEMS = {"tuned": "h200_x1_tuned_rehearsal", "stock": "h200_x1_rehearsal"}
SAMPLES = 2478


def main(runs: Path) -> None:
    with new_session() as session:
        tuned, stock = (
            rehearse(session, runs / name, system, "offline", [f"samples={SAMPLES}"])
            for name, system in SYSTEMS.items()
        )
    if stock["tokens"] != tuned["tokens"]:
        sys.exit(f"The runs differ in their work: {stock['tokens']} and {tuned['tokens']} tokens.")
    result = {
        "kind": KIND,
        "command": "python -m benchmarks.plugin.offline RUNS_FOLDER",
        "versions": tuned["versions"],
        "stock_tokens_per_second": stock["tokens_per_second"],
        "tuned_tokens_per_second": tuned["tokens_per_second"],
        "ratio": round(tuned["tokens_per_second"] / stock["tokens_per_second"], 3),
        "stock": stock,
        "tuned": tuned,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
