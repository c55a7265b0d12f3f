import pytest

from harness.base.errors import InputError
from harness.engines import simulated
from harness.engines.protocol import EngineSpec, Finished, FirstToken, Request


def run(options, requests, context_tokens=2048):
    engine = simulated.load(EngineSpec(name="simulated", model=None, options=options, context_tokens=context_tokens))
    for request in requests:
        engine.add(request)
    events, stats = [], []
    while sum(isinstance(event, Finished) for event in events) < len(requests):
        events += engine.step()
        stats.append(engine.stats())
        assert len(stats) < 100_000
    return events, stats


def requests(count, prompt_tokens=10, max_tokens=1024):
    return [Request(number, [number + 3] * prompt_tokens, max_tokens) for number in range(count)]


def test_answer_lengths_follow_openorca():
    events, _ = run({}, requests(4000))
    lengths = [len(event.tokens) for event in events if isinstance(event, Finished)]
    assert sum(lengths) / len(lengths) == pytest.approx(294.45, rel=0.03)


def test_a_full_cache_preempts_without_changing_any_answer():
    options = {"answer_tokens": 40, "cost": {"overhead_ms": 0.001}, "max_num_batched_tokens": 16}
    roomy, _ = run(options, requests(12), context_tokens=64)
    cramped, stats = run({**options, "kv_tokens": 120}, requests(12), context_tokens=64)

    assert stats[-1].preemptions > 0
    assert max(stat.kv_usage for stat in stats) <= 1
    assert stats[-1].kv_usage == 0
    assert sum(isinstance(event, FirstToken) for event in cramped) == 12
    answers = [{e.id: e.tokens for e in events if isinstance(e, Finished)} for events in (roomy, cramped)]
    assert answers[0] == answers[1]


def test_the_batch_limit_and_the_output_cap_hold():
    events, stats = run({"max_num_seqs": 3, "answer_tokens": 50}, requests(10, max_tokens=7))
    assert max(stat.running for stat in stats) == 3
    assert {(len(e.tokens), e.reason) for e in events if isinstance(e, Finished)} == {(7, "length")}


def test_a_cache_too_small_for_one_sequence_is_refused():
    with pytest.raises(InputError, match="one sequence may need 2048"):
        run({"kv_tokens": 100}, [])
