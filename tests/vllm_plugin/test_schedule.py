import json
import math

import pytest

from benchmarks.plugin.deadlines import loadgens_queries, simulate
from benchmarks.plugin.records import RECORDS
from harness.config.layers import CliOptions, resolve
from harness.config.plugin import ScheduleSettings
from harness.vllm_plugin.schedule import Capacity, Progress, StepTimes, cache_capacity, plan_step

SIZES = (128, 256, 512)
OFFLINE = ScheduleSettings(step_tokens=SIZES, defer_decodes=True, headroom_tokens=100)
TRIMMED = ScheduleSettings(step_tokens=SIZES)
DEADLINES = ScheduleSettings(step_tokens=SIZES, ttft_ms=450, tpot_ms=40)
ROOMY = Capacity(free_tokens=10**6, page_tokens=16, max_running=1024)


def decoding(count, steps=350, tpot_ms=30):
    return [Progress(prompt_tokens=50, computed_tokens=50 + steps, age_ms=steps * tpot_ms)] * count


def plan(settings, running, waiting, capacity=ROOMY, waited_ms=0):
    times = StepTimes(SIZES)
    for tokens, time_ms in zip(SIZES, (25, 37, 66), strict=True):
        times.note(tokens, time_ms)
    return plan_step(
        settings, running, (Progress(tokens, 0, waited_ms) for tokens in waiting), capacity, times
    )


@pytest.mark.parametrize(
    ("settings", "decodes", "waiting", "tokens", "admitted"),
    [
        (OFFLINE, 300, [200] * 9, 512, 2),
        (OFFLINE, 300, [], 256, 0),
        (OFFLINE, 300, [50], 350, 1),  # the last prompt does not wait for the batch to shrink
        (OFFLINE, 90, [], 90, 0),
        (OFFLINE, 0, [], 0, 0),
        (TRIMMED, 300, [], 300, 0),
        (TRIMMED, 200, [100], 256, 1),
        (TRIMMED, 256, [100], 356, 1),  # rounding down would leave the prompt no tokens at all
        (TRIMMED, 0, [1000], 512, 1),
        (DEADLINES, 300, [], 300, 0),
        (DEADLINES, 100, [50], 128, 1),  # two small steps are soon enough
        (DEADLINES, 100, [500], 256, 1),
        (DEADLINES, 100, [900, 900], 512, 2),
        (DEADLINES, 512, [50], 512, 1),
    ],
)
def test_step_sizes(settings, decodes, waiting, tokens, admitted):
    assert plan(settings, decoding(decodes), waiting) == (tokens, admitted, decodes)


def test_a_prompt_waits_for_a_whole_step_while_others_wait_for_the_cache():
    room_for_one = ROOMY._replace(free_tokens=300 * 16 + 200)
    assert plan(OFFLINE, decoding(300), [50, 50], room_for_one) == (256, 1, 300)


def test_a_prompt_that_has_waited_gets_a_larger_step():
    assert plan(DEADLINES, decoding(100), [50], waited_ms=180).tokens == 150


def test_an_answer_near_its_limit_keeps_steps_small_until_a_prompt_is_in_danger():
    running = [*decoding(99), *decoding(1, steps=100, tpot_ms=40.5)]
    assert plan(DEADLINES, running, [900]).tokens == 256
    assert plan(DEADLINES, running, [900], waited_ms=200).tokens == 512


def test_a_size_is_never_ruled_out_by_one_stall_or_for_want_of_a_try():
    times = StepTimes(SIZES)
    assert times.ms(512) == 0
    times.note(100, 25)
    times.note(256, 5000)
    assert [times.ms(size) for size in SIZES] == [25, 50, 100]
    times.note(250, 37)
    times.note(256, 37)
    assert times.ms(200) == 37


@pytest.mark.parametrize(
    ("tpot_ms", "prompt_tokens", "tokens"), [(200, 600, 512), (200, 300, 256), (60, 600, 256)]
)
def test_no_prompt_waits_for_a_step_smaller_than_is_safe_for_the_answers(
    tpot_ms, prompt_tokens, tokens
):
    relaxed = ScheduleSettings(step_tokens=SIZES, ttft_ms=2000, tpot_ms=tpot_ms)
    assert plan(relaxed, decoding(10), [prompt_tokens]).tokens == tokens


def test_the_rest_of_a_chunked_prompt_comes_before_new_ones():
    assert plan(OFFLINE, [*decoding(100), Progress(900, 300)], [50])[:2] == (512, 0)


@pytest.mark.parametrize(("free_tokens", "admitted"), [(237, 0), (238, 1), (403, 1), (404, 2)])
def test_admission_keeps_the_headroom_promised_to_young_requests(free_tokens, admitted):
    young = Progress(prompt_tokens=50, computed_tokens=94)  # owed 56 tokens and a page
    assert (
        plan(OFFLINE, [young], [50] * 3, ROOMY._replace(free_tokens=free_tokens)).admitted
        == admitted
    )


def test_an_idle_engine_admits_one_request_however_large_the_headroom():
    assert plan(OFFLINE, [], [50, 50], ROOMY._replace(free_tokens=64)).admitted == 1


@pytest.mark.parametrize(
    ("windows", "free_tokens", "window_tokens"),
    [
        ([0], 16_000, 0),
        ([127, 0], 16_000 - 512, 127 + 16),
        ([127, 127, 127, 0], 16_000 - 3 * 512, 3 * (127 + 16)),
        # A token takes a place in each full group.
        ([127, 0, 0], (16_000 - 512) // 2, (127 + 16) // 2),
        ([127], 16_000 - 512, 127 + 16),
    ],
)
def test_the_groups_of_a_mixed_cache_share_its_pages(windows, free_tokens, window_tokens):
    capacity = cache_capacity(1000, 16, windows, step_tokens=512, max_running=9)
    assert capacity == Capacity(free_tokens, 16, 9, window_tokens)


@pytest.mark.parametrize("prompt_tokens", [50, 333, 1000])
def test_what_a_mixed_cache_admits_fits_its_pages_and_nearly_fills_them(prompt_tokens):
    pages = 2000
    capacity = cache_capacity(pages, 16, [127, 0], step_tokens=512, max_running=1024)
    admitted = plan(DEADLINES, [], [prompt_tokens] * 1024, capacity).admitted
    full_pages = math.ceil((prompt_tokens + DEADLINES.headroom_tokens) / 16)
    # A window seldom begins with a page.
    window_pages = 128 // 16 + 1
    assert 0.9 * pages < admitted * (full_pages + window_pages) + 512 // 16 <= pages


def test_a_request_that_comes_with_its_context_takes_only_its_other_tokens():
    waiting = [Progress(900, 899)] * 5
    assert plan_step(OFFLINE, [], waiting, ROOMY, StepTimes(SIZES))[:2] == (5, 5)


def test_admission_stops_at_max_num_seqs():
    assert plan(OFFLINE, decoding(3), [5] * 9, ROOMY._replace(max_running=5)).admitted == 2


@pytest.mark.slow
def test_deadlines_hold_the_shipped_interactive_rate_on_a_slow_card_where_tiles_do_not():
    settings = resolve(CliOptions("h200_x1_tuned_rehearsal"), "interactive")
    limits = settings.rules.limits_for("interactive")
    queries = loadgens_queries("llama2-70b", "interactive", settings.qps)
    assert queries[-1].arrival_ms > settings.rules.round.min_duration_ms
    deadlines, tiles = (simulate(settings, given, queries, 1.05) for given in (limits, None))
    assert deadlines["ttft_p99_ms"] < limits.ttft_ms
    assert deadlines["tpot_p99_ms"] < limits.tpot_ms < tiles["tpot_p99_ms"]


@pytest.mark.slow
def test_the_simulation_agrees_with_the_interactive_test_recorded_on_an_h200():
    results = json.loads(RECORDS.read_text())["results"]
    [recorded] = [
        each
        for each in results
        if (each["benchmark"], each["scenario"]) == ("llama2-70b", "interactive")
    ]
    settings = resolve(CliOptions(recorded["system"]), "interactive")
    queries = loadgens_queries("llama2-70b", "interactive", recorded["target_qps"])
    simulated = simulate(settings, settings.rules.limits_for("interactive"), queries, 1)
    rate = recorded["loadgen_tokens_per_second"]
    assert simulated["tokens_per_second"] == pytest.approx(rate, rel=0.005)
    for latency in ("ttft_p99_ms", "tpot_p99_ms"):
        assert simulated[latency] == pytest.approx(recorded[latency], rel=0.1)
