import pytest

from harness.config.plugin import ScheduleSettings
from harness.vllm_plugin.schedule import Capacity, Progress, plan_step

OFFLINE = ScheduleSettings(step_rows=(128, 256, 512), defer_decodes=True, headroom_tokens=100)
SERVER = ScheduleSettings(step_rows=(128, 256, 512), max_prefill_delay_ms=500)
ROOMY = Capacity(free_tokens=10**6, page_tokens=16, max_running=1024)


def decoding(count):
    return [Progress(prompt_tokens=50, computed_tokens=400)] * count


@pytest.mark.parametrize(
    ("settings", "decodes", "waiting", "rows", "admitted"),
    [
        (OFFLINE, 300, [200] * 9, 512, 2),
        (OFFLINE, 300, [], 256, 0),
        (OFFLINE, 90, [], 90, 0),
        (OFFLINE, 0, [], 0, 0),
        (SERVER, 300, [], 300, 0),
        (SERVER, 200, [100], 256, 1),
        (SERVER, 256, [100], 356, 1),  # rounding down would leave the prompt no rows at all
        (SERVER, 0, [1000], 512, 1),
    ],
)
def test_step_sizes(settings, decodes, waiting, rows, admitted):
    assert plan_step(settings, decoding(decodes), waiting, ROOMY) == (rows, admitted, decodes)


def test_the_rest_of_a_chunked_prompt_comes_before_new_ones():
    plan = plan_step(OFFLINE, [*decoding(100), Progress(900, 300)], [50], ROOMY)
    assert (plan.rows, plan.admitted) == (512, 0)


def test_an_overdue_prompt_is_not_trimmed():
    assert plan_step(SERVER, decoding(200), [100], ROOMY, oldest_prefill_wait_ms=501).rows == 300


@pytest.mark.parametrize(("free_tokens", "admitted"), [(237, 0), (238, 1), (403, 1), (404, 2)])
def test_admission_keeps_the_headroom_promised_to_young_requests(free_tokens, admitted):
    young = Progress(prompt_tokens=50, computed_tokens=94)  # owed 56 tokens and a page
    assert plan_step(OFFLINE, [young], [50] * 3, ROOMY._replace(free_tokens=free_tokens)).admitted == admitted


def test_an_idle_engine_admits_one_request_however_large_the_headroom():
    assert plan_step(OFFLINE, [], [50, 50], ROOMY._replace(free_tokens=64)).admitted == 1


def test_admission_stops_at_max_num_seqs():
    assert plan_step(OFFLINE, decoding(3), [5] * 9, ROOMY._replace(max_running=5)).admitted == 2
