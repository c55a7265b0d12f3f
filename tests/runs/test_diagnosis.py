"""Each bottleneck, provoked in a real LoadGen test, gets its own diagnosis and no other."""

import pytest

from tests.support import sets, tokenrig
from tests.telemetry.support import with_gpu

# Steps of 4 ms and answers of 50 tokens: a test takes about three seconds.
BASE = ["engine.options.cost={overhead_ms: 4}", "engine.options.answer_tokens=50", "warmup.samples=0"]
STEADY = ["server", "--qps", 100, "--samples", 400]


def diagnose(arguments, assignments=(), env=None):
    outcome = tokenrig("run", *arguments, "--system", "instant", *sets(*BASE, *assignments), env=env)
    assert "telemetry" not in outcome.rules("warning")
    return outcome, {rule.removeprefix("bottleneck-") for rule in outcome.rules("info") if "bottleneck" in rule}


@pytest.mark.parametrize(
    ("name", "arguments", "assignments", "env", "advice"),
    [
        ("kv-cache", STEADY, ["engine.options.kv_tokens=4000"], None, "gpu_memory_utilization"),
        ("batch-limit", STEADY, ["engine.options.max_num_seqs=16"], None, "raise engine.options.max_num_seqs"),
        ("batch-limit", ["offline", "--samples", 500], ["engine.options.max_num_seqs=32"], None, "max_num_seqs"),
        (
            "batch-limit",
            ["offline", "--samples", 600],
            ["engine.options.max_num_seqs=32", "engine.options.kv_tokens=8800"],
            None,
            "the KV cache filled too",
        ),
        (
            "prefill",
            ["server", "--qps", 25, "--samples", 150],
            [
                "engine.options.cost={overhead_ms: 10, compute_us_per_token: 70}",
                "engine.options.answer_tokens=8",
                "loadgen.tpot_limit_ms=25",
            ],
            None,
            "lower engine.options.max_num_batched_tokens",
        ),
        ("slow-replica", STEADY, ["replicas.count=3", "engine.options.slowdown.1=2"], None, "replica 1 "),
        ("host", STEADY, [], with_gpu("starved"), "enforce_eager"),
        ("throttled", STEADY, [], with_gpu("hot"), "cooling"),
        ("long-tail", ["offline", "--samples", 300], ["engine.options.answer_tokens=null"], None, "--samples"),
    ],
)
def test_a_provoked_bottleneck_is_named_alone(name, arguments, assignments, env, advice):
    outcome, names = diagnose(arguments, assignments, env)
    assert names == {name}
    assert advice in outcome.message(f"bottleneck-{name}")


def test_a_healthy_run_at_its_power_limit_has_no_bottleneck_and_its_ttft_is_split():
    cost = "engine.options.cost={overhead_ms: 20}"
    outcome, names = diagnose(STEADY, ["replicas.count=2", cost], with_gpu(""))
    assert names == set()
    splits = {split["group"]: split for split in outcome.result["observations"]["ttft"]}
    assert list(splits) == ["all samples", "slowest 1%", "replica 0", "replica 1"]
    assert splits["replica 0"]["samples"] + splits["replica 1"]["samples"] == 400
    # A prefill takes one step, after a wait for the step under way.
    assert 15 < splits["all samples"]["prefill_ms"] < 60
    assert splits["all samples"]["queue_ms"] > 5
    assert "Mean TTFT" in outcome.stderr
