"""The simulated engine against the planner and against AMD's v5.1 result, on a clock that is not the host's."""

import numpy as np
import pytest

from harness.config.layers import Choices, resolve
from harness.data.lengths import openorca_lengths
from harness.engines import simulated
from harness.engines.protocol import EngineSpec, Finished, Request
from tests.support import tokenrig

REPLICAS = 8


class Clock:
    now_s = 1.0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


def simulate(monkeypatch, system, scenario, samples, qps=None):
    """One replica of eight. Returns all eight's tokens/s, and p99 TTFT and TPOT in ms."""
    clock = Clock()
    monkeypatch.setattr(simulated, "time", clock)
    options = resolve(Choices(system), scenario).engine.options
    engine = simulated.load(EngineSpec(name="simulated", model=None, options=options))
    gaps_s = np.random.default_rng(0).exponential(1 / qps, samples * REPLICAS) if qps else np.zeros(samples * REPLICAS)
    arrivals_s = clock.now_s + gaps_s.cumsum()[::REPLICAS]
    lengths = openorca_lengths(samples).prompt_tokens
    added, first_s, tpots_s, tokens = 0, {}, [], 0
    while len(tpots_s) < samples:
        while added < samples and arrivals_s[added] <= clock.now_s:
            engine.add(Request(added, [added] * int(lengths[added]), 1024))
            added += 1
        for event in engine.step():
            if isinstance(event, Finished):
                tpots_s.append((clock.now_s - first_s[event.id]) / (len(event.tokens) - 1))
                tokens += len(event.tokens)
            else:
                first_s[event.id] = clock.now_s
    ttfts_s = [first_s[number] - arrivals_s[number] for number in range(samples)]
    p99s_ms = [1e3 * np.quantile(times_s, 0.99) for times_s in (ttfts_s, tpots_s)]
    return REPLICAS * tokens / (clock.now_s - arrivals_s[0]), *p99s_ms


def test_the_built_in_simulation_has_the_planners_costs():
    written = tokenrig("plan", "--gpu", "mi300x", "--gpus", REPLICAS, "--simulated", "--out", "planned").result
    for scenario in ("offline", "server", "interactive"):
        planned, built_in = (resolve(Choices(name), scenario) for name in (written["system_file"], "simulated"))
        assert (planned.engine, planned.replicas) == (built_in.engine, built_in.replicas)


def test_offline_is_near_the_published_score(monkeypatch):
    assert simulate(monkeypatch, "simulated", "offline", 9216)[0] == pytest.approx(27_804, rel=0.05)


def test_server_reaches_its_limits_near_the_published_rate(monkeypatch):
    def meets_limits(qps):
        _, ttft_p99_ms, tpot_p99_ms = simulate(monkeypatch, "simulated", "server", 9216, qps)
        return ttft_p99_ms < 2000 and tpot_p99_ms < 200

    assert meets_limits(82)
    assert not meets_limits(90)


def test_a_simulation_of_another_machine_agrees_with_its_estimate(monkeypatch):
    plan = tokenrig("plan", "--gpu", "h100", "--gpus", 16, "--simulated", "--out", "h100.yaml").result
    assert (plan["replicas"], plan["tensor_parallel"]) == (REPLICAS, 2)
    tokens_per_second = simulate(monkeypatch, "h100.yaml", "offline", 20_000)[0]
    assert tokens_per_second == pytest.approx(plan["estimated_tokens_per_second"], rel=0.08)
