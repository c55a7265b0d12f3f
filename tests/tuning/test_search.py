"""The command, through real LoadGen."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import COMMAND, sets, tokenrig, wait_until


def rate_in(system, scenario):
    return tokenrig("run", scenario, "--system", system, "--dry-run").result["loadgen"]["target_qps"]


def test_a_search_loads_once_and_writes_a_system_that_accumulates(small_system):
    outcome = tokenrig("search", "--system", small_system, "--samples", 60, "--confirm")
    found = outcome.result
    assert outcome.status == 0 and found["confirmed"]
    assert outcome.stderr.count("Loading 1 simulated replica(s)...") == 1
    assert 20 < found["qps"] <= found["offline_qps"] < 100
    passed = [probe for probe in found["probes"] if probe["passed"] and probe["qps"] == found["qps"]][-1]
    assert passed["confirmation"] and passed["samples"] == 600
    assert tokenrig("check", outcome.folder / passed["folder"]).status == 0

    small_system.unlink()
    second = tokenrig("search", "interactive", "--system", found["system_file"], "--samples", 40).result
    assert Path(second["system_file"]).name == small_system.name
    assert "unconfirmed" in {finding["rule"] for finding in second["findings"]}
    assert rate_in(second["system_file"], "server") == found["qps"]
    assert rate_in(second["system_file"], "interactive") == second["qps"]

    page = Path(tokenrig("report", outcome.folder).result["report"]).read_text()
    assert "TTFT by rate" in page and f"{found['qps']:g}" in page


def test_confirming_steps_down_from_a_rate_that_only_a_short_probe_passes(small_system):
    limit = sets("loadgen.ttft_limit_ms=400")
    outcome = tokenrig("search", "--system", small_system, "--samples", 99, "--qps", 100, "--confirm", *limit)
    short = max(probe["qps"] for probe in outcome.result["probes"] if probe["passed"] and not probe["confirmation"])
    first = next(probe for probe in outcome.result["probes"] if probe["confirmation"])
    assert first["qps"] == short and not first["passed"] and not first["complete"] and first["samples"] < 600
    assert outcome.result["confirmed"] and outcome.result["qps"] < short
    assert "bottleneck-batch-limit" in outcome.rules("info")


def test_an_engine_too_slow_at_any_rate_gets_no_file_and_a_reason(small_system):
    outcome = tokenrig("search", "--system", small_system, "--samples", 30, *sets("loadgen.tpot_limit_ms=1"))
    assert (outcome.status, outcome.result["qps"], outcome.result["system_file"]) == (1, None, None)
    assert "must get faster" in outcome.message("no-rate")


def test_a_budget_too_short_for_any_probe_says_so():
    outcome = tokenrig("search", "--system", "simulated", "--budget", 1, *sets("replicas.count=1", "warmup.samples=0"))
    assert outcome.status == 1 and "--budget" in outcome.message("no-rate")
    assert outcome.result["offline_qps"] is None


def test_an_interrupted_search_keeps_its_probes_and_gives_no_answer(small_system):
    record = Path("out/search.json")
    arguments = ["search", "--system", small_system, "--qps", "200", "--out", "out"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: record.exists() and json.loads(record.read_text())["probes"])
        process.send_signal(signal.SIGINT)
    stored = json.loads(record.read_text())
    assert (process.returncode, stored["status"], stored["qps"]) == (130, "interrupted", None)
    assert not list(Path("out").glob("*.yaml"))
    assert "did not finish" in Path(tokenrig("report", "out").result["report"]).read_text()


@pytest.mark.parametrize(
    "arguments",
    [["offline"], ["--budget", "nan"], ["--budget", "0"], ["--qps", "1e9"], ["interactive", "--round", "v4.1"]],
)
def test_bad_input_is_refused_before_anything_is_written(arguments):
    assert tokenrig("search", "--system", "instant", *arguments).status == 2
    assert not Path("results").exists()


@pytest.mark.slow
def test_search_and_tune_run_on_a_real_engine(small_model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    common = ["--model", small_model, "--samples", 6, *sets("generation.max_new_tokens=4")]
    tuned = tokenrig("tune", "offline", "--trials", 2, *common)
    assert [trial["status"] for trial in tuned.result["trials"]] == ["scored", "scored"]
    searched = tokenrig("search", "--system", tuned.result["system_file"], "--samples", 6)
    assert searched.status == 0 and searched.result["kind"] == "trial"
    assert rate_in(searched.result["system_file"], "server") == searched.result["qps"]
