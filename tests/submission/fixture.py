"""A synthetic test fixture: runs that look like a closed-division result, and are none.

The real LoadGen runs all 24,576 rows against the simulated engine, in seconds. The settings and latencies in its
logs are then rewritten to those of a ten-minute test, and the references are cut from the answers themselves.
`tokenrig submit` refuses these runs, so the tests give them to the tree writer directly.
"""

import json
import re
from dataclasses import replace

from harness.accuracy.answers import Sources, read_answered_run
from harness.accuracy.scoring import score_run
from harness.base.console import make_console
from harness.config.layers import Choices, resolve
from harness.rules.benchmarks import load_rules
from harness.rules.fields import MEASUREMENT_FIELDS, SYSTEM_FIELDS
from harness.runs.folder import claim_folder
from harness.runs.plan import prepare
from harness.runs.progress import RunView
from harness.runs.session import Session
from harness.submission.description import describe
from harness.submission.results import Run, ScenarioResult
from harness.submission.tree import write_tree

DETAIL = "mlperf_log_detail.txt"
FIELDS = {
    **dict.fromkeys([*SYSTEM_FIELDS, *MEASUREMENT_FIELDS, "calibration"], "N/A"),
    "division": "closed",
    "submitter": "Fixture",
    "system_id": "synthetic_fixture",
    "system_name": "Synthetic test fixture",
    "hw_notes": "A synthetic test fixture. No model ran, and no figure means anything.",
    "system_type": "datacenter",
    "status": "rdi",
    "number_of_nodes": "1",
    "accelerators_per_node": "0",
    "weight_transformations": "quantization",
}
_SETTINGS = (
    "qps=20000",
    "engine.options.answer_tokens=294",
    "loadgen={min_duration_ms: 0, min_query_count: 24576, ttft_limit_ms: 600000, tpot_limit_ms: 600000}",
)
_AS_IF_FULL = {
    "effective_min_duration_ms": 600_000,
    "requested_server_ttft_latency": 2_000_000_000,
    "requested_server_tpot_latency": 200_000_000,
    "result_first_token_99.00_percentile_latency_ns": 1_500_000_000,
    "result_time_per_output_token_99.00_percentile_ns": 150_000_000,
}


def edit_log(path, **values):
    """Change the values of a detail log's keys. None removes the line."""
    lines = []
    for line in path.read_text().splitlines():
        key = re.search(r'"key": "([^"]*)"', line)[1]
        if key not in values:
            lines.append(line)
        elif values[key] is not None:
            lines.append(":::MLLOG " + json.dumps({**json.loads(line[9:]), "value": values[key]}))
    path.write_text("\n".join(lines) + "\n")


def make_results(folder):
    results, figures = {}, None
    with Session(RunView(make_console(stderr=True))) as session:
        for scenario in ("offline", "server"):
            runs = {}
            for mode in ("performance", "accuracy", "test06"):
                plan = prepare(resolve(Choices("instant", assignments=_SETTINGS), scenario), mode)
                run_folder = claim_folder(folder / f"{scenario}-{mode}", "")
                runs[mode] = Run(run_folder, session.run(plan, run_folder))
                assert runs[mode].record.passed, runs[mode].record.findings
            edit_log(runs["performance"].folder / DETAIL, **_AS_IF_FULL)
            figures = figures or _score(runs["accuracy"].folder)  # both scenarios give the same answers
            results[scenario] = ScenarioResult(runs["performance"], runs["accuracy"], figures, runs["test06"])
    return results


def write_closed_tree(root, results, round_name):
    """Returns the submitter's folder."""
    rules, folder = load_rules(round_name), root / "closed" / FIELDS["submitter"]
    write_tree(folder, rules, "99.9", describe(None, FIELDS, "closed"), results)
    for path in folder.rglob(DETAIL):
        edit_log(path, **{f"effective_{name}": seed for name, seed in rules.round.seeds.model_dump().items()})
    return folder


def _score(folder):
    run = read_answered_run(folder, Sources())
    references = [" ".join(answer.split()[:90]) for answer in run.answers]
    return score_run(replace(run, references=references), load_rules("v6.1"), "99.9").figures
