"""The tuned systems on one H200, in each benchmark and scenario, at the rates that they ship with. About 100 minutes.

    python -m benchmarks.plugin.records RUNS_FOLDER
    python -m benchmarks.plugin.records --add RUN_FOLDER [--stock RUN_FOLDER ...]

Each test replaces its own entry in results/records_h200.json as it ends, and one that RUNS_FOLDER already holds is
not repeated, so the time can be spent in parts. `--add` needs no GPU: it enters one rehearsal that has finished,
however it was started. `--stock` adds runs of the same samples on the same card without the plugin, and the
fastest of them counts. The others may have been ended once they had outlasted it.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.plugin.rehearsal import KIND, command_of, figures_of, new_session, rehearse
from harness.base.files import read_json_object, write_text
from harness.config.layers import CliOptions, resolve
from harness.config.settings import Settings
from harness.records.folder import read_samples
from harness.records.record import read_record
from harness.runs.session import Session

RECORDS = Path(__file__).parents[1] / "results" / "records_h200.json"
SYSTEMS = {
    "llama2-70b": "h200_x1_tuned_rehearsal",
    "llama3.1-8b": "h200_x1_8b_rehearsal",
    "gpt-oss-120b": "h200_x1_gpt_oss_rehearsal",
}
TESTS = [
    *(
        f"{benchmark}/{scenario}"
        for benchmark in ("llama2-70b", "llama3.1-8b")
        for scenario in ("offline", "server", "interactive")
    ),
    "gpt-oss-120b/offline",
    "gpt-oss-120b/server",
]
BESIDE_STOCK = "gpt-oss-120b/offline"
STOCK_STEP_TOKENS = (4096, 8192)
# The plugin has a graph for each size of step. Stock vLLM gets one for any batch that only decodes,
# and the harness adds the larger ones.
_STOCK_GRAPH_TOKENS = [1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 769, 64)]
OFFLINE_SAMPLES = {"llama2-70b": 4956, "llama3.1-8b": 13368, "gpt-oss-120b": 1600}
# LoadGen's arrivals are random, and at Llama's rates they take up to 4 s less than this.
ARRIVALS_S = 610
_MOST_SHORTFALL_S = 8


def arrival_gaps(settings: Settings, count: int) -> NDArray[np.float64]:
    """In seconds at one query a second, drawn from the round's seed as LoadGen's C++ draws them."""
    generator = np.random.RandomState(settings.rules.round.seeds.schedule_rng_seed % 2**32)
    low, high = generator.randint(2**32, size=(count, 2), dtype=np.uint32).T
    return -np.log1p(-(low / 2**64 + high / 2**32))


def arriving_samples(settings: Settings, arrivals_s: float) -> int:
    """The few of a slow model would fall short by 30 s, so it gets more."""
    by_rate = round(settings.qps * arrivals_s)
    next_arrivals_s = arrival_gaps(settings, 2 * by_rate).cumsum() / settings.qps
    # The first arrives at once, and the last must come after the time is up.
    enough = int(next_arrivals_s.searchsorted(arrivals_s - _MOST_SHORTFALL_S)) + 2
    return max(by_rate, enough)


def add(folder: Path, stock_folders: Sequence[Path], out: Path) -> None:
    """Replaces the entry of the run's benchmark and scenario, and leaves the others."""
    record = read_record(folder)
    test = f"{record.benchmark}/{record.scenario}"
    if test not in TESTS:
        raise SystemExit(f"{folder} is a run of {test}, and the tests are {', '.join(TESTS)}.")
    if record.setting("rehearsal.layers"):
        raise SystemExit(f"{folder} is a run of only some of the model's layers.")
    figures = figures_of(folder, SYSTEMS[record.benchmark])
    entry = {
        "benchmark": record.benchmark,
        "scenario": record.scenario,
        "vllm": figures["versions"]["vllm"],
        **figures,
    }
    if stock_folders:
        entry |= _stock_beside(entry, stock_folders)
    earlier = read_json_object(out)["results"] if out.exists() else []
    results = {f"{each['benchmark']}/{each['scenario']}": each for each in [*earlier, entry]}
    ordered = [results[name] for name in TESTS if name in results]
    write_text(out, json.dumps({"kind": KIND, "results": ordered}, indent=2) + "\n")


def _stock_beside(entry: dict[str, Any], folders: Sequence[Path]) -> dict[str, Any]:
    for folder in folders:
        _require_fair_stock(entry, folder)
    finished = [folder for folder in folders if read_record(folder).status == "finished"]
    if not finished:
        raise SystemExit("None of the stock runs has finished.")
    runs = [_stock_figures(entry, folder) for folder in finished]
    fastest, *slower = sorted(runs, key=lambda each: each["tokens_per_second"], reverse=True)
    ended = [_outlasting(fastest, folder) for folder in folders if folder not in finished]
    return {
        "stock_tokens_per_second": fastest["tokens_per_second"],
        "stock": fastest,
        "slower_stock": [*slower, *ended],
    }


def _require_fair_stock(entry: dict[str, Any], folder: Path) -> None:
    record = read_record(folder)
    if not record.engines:
        raise SystemExit(f"{folder} ended before its engine had loaded.")
    details = record.engines[0].details
    if details.plugin:
        raise SystemExit(f"{folder} ran with the plugin.")
    if any(each.rule == "compiled-in-test" for each in record.findings):
        raise SystemExit(f"{folder} stalled to compile kernels, which would flatter the plugin.")
    _require_same("gpus", details.gpus, entry.get("gpus"))


def _require_same(what: str, stock: object, other: object) -> None:
    if stock != other:
        raise SystemExit(f"The runs differ in their {what}: {stock} and {other}.")


def _stock_figures(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    stock = figures_of(folder, entry["system"])
    _require_same("tokens", stock["tokens"], entry["tokens"])
    return stock


def _outlasting(fastest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A run that was still answering when the fastest had finished is slower, whatever was left."""
    record = read_record(folder)
    samples = read_samples(folder)
    _require_same("samples", record.loadgen.sample_count, fastest["sample_count"])
    if not (samples["finished_s"] > fastest["duration_s"]).any():
        raise SystemExit(f"{folder} ended too early to show that it is slower.")
    return {
        "command": command_of(record, fastest["system"]),
        "started_at": record.started_at.isoformat(),
        "status": record.status,
        "answered": len(samples),
        "last_answer_s": float(samples["finished_s"].max()),
        "telemetry": asdict(record.observations.telemetry),
    }


def stock_assignments(step_tokens: int) -> list[str]:
    return [
        "engine.plugin=null",
        f"engine.options.max_num_batched_tokens={step_tokens}",
        f"engine.options.compilation_config.cudagraph_capture_sizes={_STOCK_GRAPH_TOKENS}",
    ]


def run(session: Session, test: str, runs: Path, arrivals_s: float, out: Path) -> None:
    benchmark, scenario = test.split("/")
    system = SYSTEMS[benchmark]
    samples = OFFLINE_SAMPLES[benchmark]
    if scenario != "offline":
        samples = arriving_samples(resolve(CliOptions(system), scenario), arrivals_s)
    assignments = [f"samples={samples}"]
    rehearse(session, runs / test, system, scenario, assignments)
    stock_folders = []
    if test == BESIDE_STOCK:
        for step_tokens in STOCK_STEP_TOKENS:
            folder = runs / f"{test}_stock_{step_tokens}"
            as_stock = [*assignments, *stock_assignments(step_tokens)]
            rehearse(session, folder, system, scenario, as_stock)
            stock_folders.append(folder)
    add(runs / test, stock_folders, out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("runs", type=Path, nargs="?")
    source.add_argument("--add", type=Path, metavar="RUN_FOLDER")
    parser.add_argument("--stock", type=Path, nargs="+", default=[], metavar="RUN_FOLDER")
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=TESTS)
    parser.add_argument(
        "--seconds", type=float, default=ARRIVALS_S, help="of arrivals; under 600 makes a trial"
    )
    parser.add_argument("--out", type=Path, default=RECORDS)
    arguments = parser.parse_args()
    if arguments.add:
        add(arguments.add, arguments.stock, arguments.out)
        return
    if arguments.stock:
        parser.error("--stock goes with --add")
    with new_session() as session:
        for test in arguments.tests:
            run(session, test, arguments.runs, arguments.seconds, arguments.out)


if __name__ == "__main__":
    main()
