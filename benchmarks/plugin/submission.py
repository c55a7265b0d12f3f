"""A whole Offline submission of Llama-3.1-8B, rehearsed on one H200. About 16 minutes.

    python -m benchmarks.plugin.submission OUT CHECKER > benchmarks/results/submission_h200.json

CHECKER is a checkout of mlcommons/inference. Tests that OUT already holds are not repeated. Any
further arguments go to `tokenrig submit`. With --from-runs, the runs in that folder are packaged
and nothing is run, which needs no GPU.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.plugin.rehearsal import KIND
from harness.records.folder import read_samples
from harness.records.record import RUN_FILE, read_record

REHEARSAL = ["--system", "h200_x1_8b_rehearsal", "--scenario", "offline"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out")
    parser.add_argument("checker")
    parser.add_argument("--from-runs", type=Path, metavar="FOLDER")
    arguments, further = parser.parse_known_args()
    what = REHEARSAL
    if arguments.from_runs:
        what = [str(path.parent) for path in sorted(arguments.from_runs.glob(f"*/{RUN_FILE}"))]
        if not what:
            sys.exit(f"{arguments.from_runs} holds no run.")
    paths = ["--official-checker", arguments.checker, "--out", arguments.out]
    words = ["submit", "--mock", *what, *further, *paths, "--json"]

    # With -P, a checkout in the working folder cannot stand in for the installed wheel.
    command = [sys.executable, "-P", "-m", "harness", *words]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    answer = json.loads(process.stdout)
    if not answer.get("runs"):
        sys.exit(process.returncode)

    folders = [Path(run["folder"]) for run in answer["runs"]]
    record = read_record(folders[0])
    findings = answer["findings"]
    official = [finding for finding in findings if finding["rule"] == "official-checker"]
    result = {
        "kind": KIND,
        "command": shlex.join(
            [
                "tokenrig",
                "submit",
                "--mock",
                *REHEARSAL,
                *further,
                "--official-checker",
                "path/to/inference",
            ]
        ),
        "system": record.system,
        "gpus": record.gpu_names,
        "vllm": record.engine_versions["vllm"],
        "versions": record.versions | record.engine_versions,
        "passed": answer["passed"],
        "submittable": answer["submittable"],
        "official_checker_passed": [finding["severity"] for finding in official] == ["info"],
        "errors": sorted({each["rule"] for each in findings if each["severity"] == "error"}),
        "warnings": sorted({each["rule"] for each in findings if each["severity"] == "warning"}),
        "runs": [describe_run(folder) for folder in folders],
    }
    print(json.dumps(result, indent=2))
    sys.exit(process.returncode)


def describe_run(folder: Path) -> dict[str, Any]:
    """LoadGen scores only a performance test. The others' figures are from the SUT's own table."""
    record = read_record(folder)
    if record.mode == "performance":
        duration_s = record.figures.duration_s
        sample_count = record.figures.sample_count
        tokens_per_second = record.figures.tokens_per_second
    else:
        samples = read_samples(folder)
        duration_s = float(samples["finished_s"].max() - samples["issued_s"].min())
        sample_count = len(samples)
        tokens_per_second = round(float(samples["output_tokens"].sum()) / duration_s, 2)
    return {
        "scenario": record.scenario,
        "mode": record.mode,
        "started_at": record.started_at.isoformat(),
        "duration_s": duration_s,
        "sample_count": sample_count,
        "tokens_per_second": tokens_per_second,
    }


if __name__ == "__main__":
    main()
