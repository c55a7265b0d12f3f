"""The entries of records_h200.json, from run folders that are made to look like an H200's."""

import dataclasses
import json
import re
import shlex
import shutil

import pytest

from benchmarks.plugin import records
from benchmarks.plugin.rehearsal import figures_of
from harness.config.layers import CliOptions, resolve
from harness.engines.vllm.compiling import stall_findings
from harness.records.folder import SAMPLES_FILE, read_samples
from harness.records.record import read_record
from tests.support import tokenrig

SYSTEM = records.SYSTEMS["gpt-oss-120b"]
PLUGIN = 'engine.plugin={"attention": true, "schedule": {"step_tokens": [64]}}'


@pytest.fixture
def rehearsal(tmp_path):
    arguments = ("--system", "instant", "--benchmark", "gpt-oss-120b", "--samples", 4)
    simulated = tokenrig("run", "offline", *arguments).folder

    def rehearsal(name, tokens_per_second, *assignments, gpu="NVIDIA H200"):
        folder = shutil.copytree(simulated, tmp_path / name)
        record = json.loads((folder / "run.json").read_text())
        settings = resolve(CliOptions(SYSTEM, assignments=assignments), "offline")
        record |= {"kind": "rehearsal", "settings": settings.model_dump(mode="json")}
        record["figures"]["tokens_per_second"] = tokens_per_second
        details = {"gpus": [gpu], "versions": {"vllm": "0.36.0"}, "plugin": settings.engine.plugin}
        record["engines"][0]["details"] = details
        (folder / "run.json").write_text(json.dumps(record))
        return folder

    return rehearsal


def settings_of(command):
    words = shlex.split(command)
    return resolve(CliOptions(words[4], assignments=words[6::2]), words[2])


def test_a_finished_run_replaces_only_its_own_entry(rehearsal, tmp_path):
    out = shutil.copy(records.RECORDS, tmp_path / "records.json")
    earlier = json.loads(out.read_text())["results"]
    tuned = rehearsal("tuned", 7000, "samples=1600", PLUGIN)
    stock = rehearsal("stock", 4000, "samples=1600", "engine.plugin=null")

    for _ in range(2):
        records.add(tuned, [stock], out)

    results = json.loads(out.read_text())["results"]
    [entry] = [each for each in results if each not in earlier]
    assert [each for each in results if "llama" in each["benchmark"]] == [
        each for each in earlier if "llama" in each["benchmark"]
    ]
    assert (entry["benchmark"], entry["scenario"]) == ("gpt-oss-120b", "offline")
    assert (entry["tokens_per_second"], entry["stock_tokens_per_second"]) == (7000, 4000)
    repeated = settings_of(entry["command"])
    assert (repeated.samples, repeated.engine.plugin["schedule"]["step_tokens"]) == (1600, [64])
    assert not settings_of(entry["stock"]["command"]).engine.plugin


def test_a_server_trial_has_loadgens_rate_beside_its_own(tmp_path):
    folder = tokenrig("run", "server", "--system", "instant", "--samples", 20).folder
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"kind": "rehearsal"}))

    figures = figures_of(folder, "instant")

    summary = (folder / "mlperf_log_summary.txt").read_text()
    [printed] = re.findall(r"Completed tokens per second: (\S+)", summary)
    assert figures["loadgen_tokens_per_second"] == pytest.approx(float(printed), rel=1e-4)
    assert figures["tokens_per_second"] == record["figures"]["tokens_per_second"]


@pytest.mark.parametrize("order", [1, -1])
def test_stock_counts_at_its_better_step_size(rehearsal, tmp_path, order):
    folders = [
        rehearsal(f"stock_{step_tokens}", rate, *records.stock_assignments(step_tokens))
        for step_tokens, rate in [(4096, 4000), (8192, 4500)]
    ]

    records.add(rehearsal("tuned", 7000, PLUGIN), folders[::order], tmp_path / "records.json")

    [entry] = json.loads((tmp_path / "records.json").read_text())["results"]
    assert entry["stock_tokens_per_second"] == 4500
    assert [each["tokens_per_second"] for each in entry["slower_stock"]] == [4000]
    options = settings_of(entry["stock"]["command"]).engine.options
    assert (options["max_num_batched_tokens"], options["kv_cache_dtype"]) == (8192, "fp8")
    assert max(options["compilation_config"]["cudagraph_capture_sizes"]) >= options["max_num_seqs"]


def test_a_stopped_stock_run_is_slower_only_if_it_outlasted_the_fastest(rehearsal, tmp_path):
    out = tmp_path / "records.json"
    tuned = rehearsal("tuned", 7000, PLUGIN)
    fastest = rehearsal("fastest", 4500, *records.stock_assignments(8192))
    duration_s = read_record(fastest).figures.duration_s

    def stopped(name, last_answer_s):
        folder = rehearsal(name, None, *records.stock_assignments(4096))
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps(record | {"status": "stopped"}))
        answered = read_samples(folder).head(3).assign(finished_s=[0, 0, last_answer_s])
        answered.to_parquet(folder / SAMPLES_FILE)
        return folder

    late = stopped("late", duration_s + 1)
    with pytest.raises(SystemExit, match="too early"):
        records.add(tuned, [fastest, stopped("early", duration_s / 2)], out)
    with pytest.raises(SystemExit, match="None of the stock runs has finished"):
        records.add(tuned, [late], out)
    records.add(tuned, [late, fastest], out)

    [entry] = json.loads(out.read_text())["results"]
    [slower] = entry["slower_stock"]
    assert entry["stock_tokens_per_second"] == 4500
    assert (slower["answered"], slower["last_answer_s"]) == (3, duration_s + 1)
    assert settings_of(slower["command"]).engine.options["max_num_batched_tokens"] == 4096


def test_a_run_that_is_no_record_is_refused(rehearsal, tmp_path):
    tuned = rehearsal("tuned", 7000, PLUGIN)
    other_card = rehearsal("h100", 3000, "engine.plugin=null", gpu="NVIDIA H100")
    stalled = rehearsal("stalled", 3000, "engine.plugin=null")
    record = json.loads((stalled / "run.json").read_text())
    (stall,) = stall_findings([[("topk", 1, 100)]], start_s=0)
    record["findings"].append(dataclasses.asdict(stall))
    (stalled / "run.json").write_text(json.dumps(record))
    for folder, stock, message in [
        (tuned, stalled, "stalled to compile"),
        (tuned, tuned, "ran with the plugin"),
        (tuned, other_card, "differ in their gpus"),
        (rehearsal("cut", 50000, "rehearsal.layers=4"), other_card, "only some"),
    ]:
        with pytest.raises(SystemExit, match=message):
            records.add(folder, [stock], tmp_path / "records.json")
    assert not (tmp_path / "records.json").exists()


@pytest.mark.parametrize("qps", [2, 3.5, 10.6])
def test_arrivals_last_for_the_rules_duration_at_any_rate(qps):
    settings = resolve(CliOptions(SYSTEM).plus(qps=qps), "server")
    samples = records.arriving_samples(settings, records.ARRIVALS_S)
    assert 600 < records.arrival_gaps(settings, samples - 1).sum() / qps < 615
