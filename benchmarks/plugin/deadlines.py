"""The schedule against Poisson arrivals, in virtual time and on a CPU. Every figure is simulated.

    python -m benchmarks.plugin.deadlines BENCHMARK SCENARIO QPS [QPS ...]

A step costs what its kernels were measured to cost on an H200 (results/steps_h200.json), and is planned while the
one before runs, as in vLLM. Each rate is tried with deadlines and with whole tiles alone, over three seeds.
"""

import json
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.plugin.records import SYSTEMS
from harness.config.layers import Choices, resolve
from harness.config.plugin import ScheduleSettings, plugin_settings, with_limits
from harness.config.settings import Settings
from harness.data.lengths import draw_lengths
from harness.vllm_plugin.schedule import Capacity, Progress, StepTimes, plan_step

STEPS = Path(__file__).parents[1] / "results" / "steps_h200.json"
ARRIVALS_S, SEEDS = 600, (0, 1, 2)


@dataclass(slots=True)
class Query:
    arrival_ms: float
    prompt_tokens: int
    answer_tokens: int
    computed_tokens: int = 0
    seen_ms: float = 0
    first_token_ms: float = 0
    end_ms: float = 0

    def progress(self, start_ms: float) -> Progress:
        return Progress(self.prompt_tokens, self.computed_tokens, start_ms - (self.first_token_ms or self.seen_ms))


class StepCost:
    def __init__(self, benchmark: str, sizes: list[int]) -> None:
        self.facts = facts = json.loads(STEPS.read_text())[benchmark]
        measured = [
            (int(size), sum(min(us.values()) for us in each.values())) for size, each in facts["gemm_us"].items()
        ]
        self._gemm_us = {size: float(np.interp(size, *zip(*measured, strict=True))) for size in [64, *sizes]}

    def ms(self, served: list[tuple[Query, int]]) -> float:
        """`served` has each query with its new tokens. A step is padded to the next size."""
        facts, tokens = self.facts, sum(new for _, new in served)
        size = next(size for size in self._gemm_us if size >= tokens)
        layer_us = self._gemm_us[size] + facts["other_us"] + size * facts["other_us_per_token"]
        for query, new in served:
            each_us = facts["decode_us_per_context_token"] if new == 1 else new * facts["prefill_us_per_pair"]
            layer_us += query.computed_tokens * each_us
        return layer_us * facts["layers"] / 1e3


def draw_queries(settings: Settings, qps: float, seed: int, arrivals_s: float) -> list[Query]:
    lengths, rng = draw_lengths(settings.rules.benchmark, round(qps * arrivals_s)), np.random.default_rng(seed)
    order, arrivals_ms = rng.permutation(len(lengths)), rng.exponential(1e3 / qps, len(lengths)).cumsum()
    columns = (arrivals_ms, lengths.prompt_tokens[order], lengths.answer_tokens[order])
    return [Query(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def simulate(settings: Settings, schedule: ScheduleSettings, queries: list[Query]) -> dict[str, float]:
    times, max_running = StepTimes(schedule.step_tokens), settings.engine.options["max_num_seqs"]
    cost = StepCost(settings.benchmark, times.sizes)
    coming, waiting, running = deque(queries), deque[Query](), list[Query]()
    planned_ms = start_ms = 0.0
    while coming or waiting or running:
        if not (waiting or running):
            planned_ms = max(planned_ms, coming[0].arrival_ms)
            start_ms = max(start_ms, planned_ms)
        while coming and coming[0].arrival_ms <= planned_ms:
            waiting.append(coming.popleft())
            waiting[-1].seen_ms = planned_ms
        capacity = Capacity(cost.facts["kv_tokens"] - sum(q.computed_tokens for q in running), 16, max_running)
        queued = (query.progress(start_ms) for query in waiting)
        plan = plan_step(schedule, [query.progress(start_ms) for query in running], queued, capacity, times)

        served, left = [], plan.tokens
        for index in range(len(running) + plan.admitted):
            if not left:
                break
            if index == len(running):
                running.append(waiting.popleft())
            query = running[index]
            new = min(left, max(1, query.prompt_tokens - query.computed_tokens))
            query.computed_tokens += new
            left -= new
            served.append((query, new))
        step_ms = cost.ms(served)
        times.note(plan.tokens - left, step_ms)
        planned_ms, start_ms = start_ms, start_ms + step_ms
        for query, _ in served:
            if query.computed_tokens >= query.prompt_tokens:
                query.first_token_ms, query.end_ms = query.first_token_ms or start_ms, start_ms
        running = [q for q in running if q.computed_tokens + 1 < q.prompt_tokens + q.answer_tokens]
    return {
        "tokens_per_second": sum(q.answer_tokens for q in queries) / start_ms * 1e3,
        "ttft_p99_ms": np.quantile([q.first_token_ms - q.arrival_ms for q in queries], 0.99),
        "tpot_p99_ms": np.quantile([(q.end_ms - q.first_token_ms) / (q.answer_tokens - 1) for q in queries], 0.99),
    }


def main(benchmark: str, scenario: str, *rates: str) -> None:
    settings = resolve(Choices(SYSTEMS[benchmark]), scenario)
    for qps in map(float, rates):
        for name, limits in (("deadlines", settings.rules.limits_for(scenario)), ("tiles", None)):
            schedule = plugin_settings(with_limits(settings.engine.plugin, limits)).schedule
            runs = [simulate(settings, schedule, draw_queries(settings, qps, seed, ARRIVALS_S)) for seed in SEEDS]
            figures = {key: [round(float(run[key]), 1) for run in runs] for key in runs[0]}
            facts = {"kind": "simulated", "benchmark": benchmark, "scenario": scenario, "qps": qps, "schedule": name}
            print(json.dumps(facts | figures), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
