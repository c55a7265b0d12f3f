"""How many rows the next step gets, and how many waiting requests join it.

Pure. It sees prompt lengths and progress so far, and nothing about how long an answer will be.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harness.config.plugin import ScheduleSettings


class Progress(NamedTuple):
    prompt_tokens: int  # for a preempted request, also the answer that it must compute again
    computed_tokens: int


class Capacity(NamedTuple):
    free_tokens: int
    page_tokens: int
    max_running: int


class StepPlan(NamedTuple):
    rows: int
    admitted: int
    decodes: int  # ready to decode; more than `rows` means that some must wait a step


def plan_step(
    settings: ScheduleSettings,
    running: Sequence[Progress],
    waiting_prompt_tokens: Iterable[int],
    capacity: Capacity,
    oldest_prefill_wait_ms: float = 0,
) -> StepPlan:
    max_rows = max(settings.step_rows)
    decodes = sum(computed >= prompt for prompt, computed in running)
    ready = decodes + sum(prompt - computed for prompt, computed in running if computed < prompt)

    # Young requests grow for a while before any of them finishes, so each is promised headroom past its
    # prompt. Among older ones, those that finish pay for those that grow, give or take a page each.
    headroom, page = settings.headroom_tokens, capacity.page_tokens
    room = capacity.free_tokens - sum(max(0, prompt + headroom - computed) + page for prompt, computed in running)
    admitted = 0
    for prompt in waiting_prompt_tokens:
        room -= prompt + headroom + page
        active = len(running) + admitted
        if ready >= max_rows or active >= capacity.max_running or (room < 0 and active):
            break
        admitted += 1
        ready += prompt

    rows = min(ready, max_rows)
    filled = max((size for size in settings.step_rows if size <= rows), default=rows)
    limit_ms = settings.max_prefill_delay_ms
    overdue = limit_ms is not None and oldest_prefill_wait_ms > limit_ms
    if not overdue and (settings.defer_decodes or filled > decodes):
        rows = filled
    return StepPlan(rows, admitted, decodes)
