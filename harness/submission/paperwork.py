"""The texts of a submission: configuration files and READMEs, each made from what really ran."""

from collections.abc import Mapping
from typing import Any

import yaml

from harness.base.text import markdown
from harness.config.layers import SYSTEM_FORMAT_VERSION
from harness.rules.benchmarks import Rules
from harness.rules.floors import parse_accuracy_file
from harness.rules.rounds import Scenario
from harness.runs.record import RunRecord
from harness.runs.summary import UNVERIFIED
from harness.submission.description import Description
from harness.submission.matching import served_models, software_of
from harness.submission.results import Run, ScenarioResult

_TRADEMARK = "The MLPerf name and logo are trademarks of MLCommons Association."
_ID_BYTES = 4
_CONF_NOTE = "# tokenrig sets these through LoadGen's API. The detail log shows that they were in effect."


def user_conf(record: RunRecord, rules: Rules) -> str:
    keys = {
        "target_qps": "target_qps",
        "min_duration": "min_duration_ms",
        "min_query_count": "min_query_count",
    } | ({"coalesce_queries": "coalesce_queries"} if record.loadgen["coalesce_queries"] else {})
    prefix = f"{_loadgen_model(rules, record.scenario)}.{'Offline' if record.scenario == 'offline' else 'Server'}"
    return "\n".join([_CONF_NOTE, *(f"{prefix}.{key} = {record.loadgen[name]:.12g}" for key, name in keys.items()), ""])


def mlperf_conf(rules: Rules) -> str:
    round_, benchmark = rules.round, rules.benchmark
    lines = [f"# Round {round_.name}'s settings for {benchmark.loadgen_name}.", _CONF_NOTE]
    lines += [f"*.*.{name} = {seed}" for name, seed in round_.seeds.model_dump().items()]
    lines += [f"*.{scenario}.min_duration = {round_.min_duration_ms}" for scenario in ("Offline", "Server")]
    lines += [
        "*.Server.target_latency_percentile = 99",
        f"{benchmark.loadgen_name}.Offline.min_query_count = {benchmark.sample_count}",
    ]
    for scenario, limits in benchmark.limits.items():
        model = _loadgen_model(rules, scenario)
        lines += [
            f"{model}.*.performance_sample_count_override = {benchmark.sample_count}",
            f"{model}.*.sample_concatenate_permutation = 1",
            f"{model}.*.use_token_latencies = 1",
            f"{model}.Server.target_latency = 0",
            f"{model}.Server.ttft_latency = {limits.ttft_ms:g}",
            f"{model}.Server.tpot_latency = {limits.tpot_ms:g}",
        ]
    return "\n".join([*lines, ""])


def system_file(results: Mapping[Scenario, ScenarioResult]) -> str:
    """The settings of the performance runs, as a file for `--system`."""
    sections: dict[str, Any] = {"format_version": SYSTEM_FORMAT_VERSION}
    for scenario, result in sorted(results.items()):
        record = result.performance.record
        settings = {key: value for key, value in record.settings.items() if key not in ("system", "scenario")}
        sections[scenario] = {**settings, "qps": record.loadgen["target_qps"]}
    return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)


def result_readme(result: ScenarioResult, description: Description, source: str) -> str:
    """`source` is the implementation's folder, from the submitter's."""
    record = result.performance.record
    figures, checkpoint, dataset = record.figures, record.checkpoint, record.dataset
    rows = {
        "tokens/s": figures.tokens_per_second,
        "target queries/s": figures.target_qps,
        "samples": figures.sample_count,
        "TTFT p99, ms": figures.ttft_p99_ms and round(figures.ttft_p99_ms, 1),
        "TPOT p99, ms": figures.tpot_p99_ms and round(figures.tpot_p99_ms, 1),
        **{name: f"{value:.10g}" for name, value in parse_accuracy_file(result.score).figures.items()},
        "checkpoint": checkpoint and f"{checkpoint.name}, fingerprint {checkpoint.fingerprint}",
        "dataset": dataset and f"{dataset.rows:,} rows, SHA-256 {dataset.source_sha256}",
        "served model": served_models(record, "model") or None,
        "token ids in the logs": f"little-endian {record.token_dtype}",
        **software_of(record),
    }
    table = "\n".join(f"| {markdown(name)} | {markdown(value)} |" for name, value in rows.items() if value is not None)
    commands = "\n".join(
        f"tokenrig run {record.scenario} --system {description.system_id}.yaml --mode {run.record.mode}"
        for run in result.runs
    )
    system = description.system
    texts = (system["hw_notes"], system["sw_notes"], vouching(result.runs), f"{UNVERIFIED} {_TRADEMARK}")
    notice = "".join(f"{markdown(text)}\n\n" for text in texts if text)
    return (
        f"# {record.scenario.title()} on {markdown(description.system['system_name'])}\n\n"
        f"{notice}| item | value |\n|---|---|\n{table}\n\n"
        f"## Running it again\n\nIn `{source}`, set up as its README says, then:\n\n```sh\n{commands}\n"
        "tokenrig score FOLDER_OF_THE_ACCURACY_RUN\n```\n"
    )


def source_readme(rules: Rules) -> str:
    return (
        "# tokenrig\n\nThe harness that ran these tests. For each system, `SYSTEM.yaml` holds every setting of the "
        "performance runs; point its `model` and `dataset` at your copies. Each result's README has the versions.\n\n"
        f"```sh\npip install .\ntokenrig data --benchmark {rules.benchmark.name}\n"
        "tokenrig submit --system SYSTEM.yaml\n```\n\n"
        "`documentation/calibration.md` in the submitter's folder says how the checkpoint was made.\n"
    )


def vouching(runs: list[Run]) -> str:
    keys = ", ".join(dict.fromkeys(key for run in runs for key in run.record.vouched))
    return keys and f"The submitter vouches that these settings leave the model and its answers alone: {keys}."


def bandwidth(description: Description, results: Mapping[Scenario, ScenarioResult]) -> str:
    """The rules' formula: samples a second, times the longest sequence, times the size of an id."""
    records = [result.performance.record for _, result in sorted(results.items())]
    runner, system = records[0].rules.benchmark.runner, description.system
    tokens = max(runner.dataset.max_prompt_tokens, runner.generation.max_new_tokens)
    rows = "".join(
        f"| {record.scenario.title()} | {rate:,.2f} | {rate * tokens * _ID_BYTES / 1e6:,.2f} |\n"
        for record in records
        if (rate := record.figures.samples_per_second)
    )
    return (
        f"A sample needs at most {tokens:,} token ids of {_ID_BYTES} bytes in each direction.\n\n"
        f"| scenario | samples/s | MB/s needed |\n|---|---|---|\n{rows}\n"
        f"Network cards: {markdown(system['host_network_card_count'])}, {markdown(system['host_networking'])}. "
        f"Host to accelerator: {markdown(system['accelerator_host_interconnect'])}.\n\n{description.bandwidth}"
    )


def _loadgen_model(rules: Rules, scenario: Scenario) -> str:
    return rules.benchmark.loadgen_name + "-interactive" * (scenario == "interactive")
