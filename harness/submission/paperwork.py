"""The texts of a submission: configuration files and READMEs, each made from what really ran."""

from collections.abc import Mapping
from typing import Any

import yaml

from harness.config.layers import SYSTEM_FORMAT_VERSION
from harness.rules.benchmarks import Rules
from harness.rules.rounds import Scenario
from harness.runs.record import RunRecord
from harness.runs.summary import UNVERIFIED
from harness.submission.description import Description
from harness.submission.matching import software_of
from harness.submission.results import ScenarioResult

_TRADEMARK = "The MLPerf name and logo are trademarks of MLCommons Association."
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
    for scenario, result in results.items():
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
        **{name: result.accuracy_figures[name] for name in record.rules.benchmark.accuracy.judged},
        "checkpoint": checkpoint and f"{checkpoint.name}, fingerprint {checkpoint.fingerprint}",
        "dataset": dataset and f"{dataset.rows:,} rows, SHA-256 {dataset.source_sha256}",
        "token ids in the logs": f"little-endian {record.token_dtype}",
        **software_of(record),
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items() if value is not None)
    commands = "\n".join(
        f"tokenrig run {record.scenario} --system {description.system_id}.yaml --mode {run.record.mode}"
        for run in result.runs
    )
    return (
        f"# {record.scenario.title()} on {description.system['system_name']}\n\n"
        f"{_notice(description)}| item | value |\n|---|---|\n{table}\n\n"
        f"## Running it again\n\nIn `{source}`, set up as its README says, then:\n\n```sh\n{commands}\n"
        "tokenrig score FOLDER_OF_THE_ACCURACY_RUN\n```\n"
    )


def source_readme(description: Description, engine: str) -> str:
    return (
        f"# tokenrig\n\n{_notice(description)}"
        f"The harness that ran these tests, with the {engine} engine. `{description.system_id}.yaml` holds every "
        "setting of the performance runs; point its `model` and `dataset` at your copies.\n\n"
        f"It ran on {description.system['framework']}; {description.system['other_software_stack']}.\n\n"
        "```sh\npip install .\ntokenrig data\n"
        f"tokenrig submit --system {description.system_id}.yaml\n```\n\n"
        "`documentation/calibration.md` in the submitter's folder says how the checkpoint was made.\n"
    )


def calibration_notes(description: Description) -> str:
    return f"# Calibration and quantization\n\n{description.calibration}\n"


def _notice(description: Description) -> str:
    return "".join(f"{text}\n\n" for text in (description.system["hw_notes"], f"{UNVERIFIED} {_TRADEMARK}") if text)


def _loadgen_model(rules: Rules, scenario: Scenario) -> str:
    return rules.benchmark.loadgen_name + "-interactive" * (scenario == "interactive")
