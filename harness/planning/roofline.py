"""Rates and latencies that follow from a step's cost."""

import bisect
from dataclasses import dataclass
from functools import partial

from harness.planning.step_cost import StepCost
from harness.planning.traffic import Traffic


@dataclass(frozen=True)
class Duration:
    ms: float
    # Each part's share of it.
    shares: dict[str, float]
    bound: str


@dataclass(frozen=True)
class SteadyState:
    """One replica that keeps so many sequences decoding, and takes on prompts as fast as answers end."""

    sequences: int
    tokens_per_second: float
    step: Duration


def steady_state(
    cost: StepCost, traffic: Traffic, max_sequences: int, step_limit_ms: float | None = None
) -> SteadyState | None:
    """With the largest batch whose step keeps to the limit, or None if not even one sequence does."""
    step = partial(steady_step, cost, traffic)
    batch = max_sequences
    if step_limit_ms is not None:
        batch = bisect.bisect_right(range(1, batch + 1), step_limit_ms, key=lambda sequences: step(sequences).ms)
    return SteadyState(batch, 1e3 * batch / step(batch).ms, step(batch)) if batch else None


def steady_step(cost: StepCost, traffic: Traffic, sequences: float) -> Duration:
    prompts = sequences / traffic.mean_answer_tokens
    # A prompt's own step gives its answer's first token.
    decoding = sequences - prompts
    new_tokens = decoding + prompts * traffic.mean_prompt_tokens
    context_tokens = sequences * traffic.mean_context_tokens - prompts * traffic.mean_prompt_tokens
    return _duration(cost.parts_s(new_tokens, context_tokens, sequences, prompts * traffic.mean_prompt_pairs))


def prefill(cost: StepCost, prompt_tokens: float) -> Duration:
    """One prompt on an idle replica."""
    return _duration(cost.parts_s(prompt_tokens, 0, 1, prompt_tokens**2 / 2))


def decode(cost: StepCost, context_tokens: float, sequences: int = 1) -> Duration:
    return _duration(cost.parts_s(sequences, sequences * context_tokens, sequences))


def _duration(parts_s: dict[str, float]) -> Duration:
    total_s = sum(parts_s.values())
    shares = {name: part_s / total_s for name, part_s in parts_s.items()}
    return Duration(1e3 * total_s, shares, max(shares, key=shares.__getitem__))
