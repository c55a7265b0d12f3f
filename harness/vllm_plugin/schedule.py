"""How many tokens the next step gets, and how many waiting requests join it.

Pure. It sees prompt lengths, progress and the clock, and nothing about how long an answer will be.
"""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harness.config.plugin import ScheduleSettings

# Prompts are spread over steps until they would take this share of their limit. The rest is kept
# for bursts.
TTFT_AIM = 0.5
# Past this share a prompt is in danger, since it may have waited a step before we saw it.
TTFT_DANGER = 0.75
TPOT_AIM = 0.97
# A step within this share of the limit endangers no answer, so no prompt waits for a smaller one.
TPOT_SAFE = 0.65
# An answer is taken to last so many more steps, in which to make up for a slow one: few, unless a
# prompt is in danger.
GRACE_STEPS = 4
GRACE_STEPS_IN_DANGER = 48
_REMEMBERED_STEPS = 9


class Progress(NamedTuple):
    prompt_tokens: int  # for a preempted request, also the answer that it must compute again
    computed_tokens: int = 0
    # When the step will start: since the request's first token, or since its arrival if it has had none.
    age_ms: float = 0

    @property
    def tokens_left(self) -> int:
        """Of its prompt."""
        return self.prompt_tokens - self.computed_tokens


class Capacity(NamedTuple):
    free_tokens: int
    page_tokens: int
    max_running: int
    # What each request holds beside its tokens, for layers that see only a window.
    window_tokens: int = 0


def cache_capacity(
    free_pages: int, page_tokens: int, windows: Sequence[int], step_tokens: int, max_running: int
) -> Capacity:
    """Groups of layers draw on one pool of pages. `windows` has each group's, or 0 for no window.

    A full group keeps every token. A windowed one keeps its window for each request, and a prompt's
    tokens until their step has ended. `step_tokens` is the most that can be under way at once.
    """
    limited = [window for window in windows if window]
    full_groups = max(1, len(windows) - len(limited))
    free_tokens = free_pages * page_tokens - len(limited) * step_tokens
    window_tokens = sum(window + page_tokens for window in limited)
    return Capacity(
        free_tokens // full_groups, page_tokens, max_running, window_tokens // full_groups
    )


class StepPlan(NamedTuple):
    tokens: int
    admitted: int
    decodes: int  # ready to decode; more than `tokens` means that some must wait a step


class StepTimes:
    """How long a step of each size has lately taken on this engine."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = sorted(sizes)
        self._recent_ms = {size: deque[float](maxlen=_REMEMBERED_STEPS) for size in self.sizes}
        self._ms: dict[int, float] = {}

    def size_of(self, tokens: int) -> int:
        return next((size for size in self.sizes if size >= tokens), self.sizes[-1])

    def note(self, tokens: int, time_ms: float) -> None:
        size = self.size_of(tokens)
        self._recent_ms[size].append(time_ms)
        self._ms[size] = statistics.median(self._recent_ms[size])

    def ms(self, tokens: int) -> float:
        """No size costs more a token than a smaller one, which bounds one untried or stalled."""
        size = self.size_of(tokens)
        return min(
            (ms * max(1, size / seen) for seen, ms in self._ms.items() if seen <= size), default=0.0
        )


def plan_step(
    settings: ScheduleSettings,
    running: Sequence[Progress],
    waiting: Iterable[Progress],
    capacity: Capacity,
    times: StepTimes,
) -> StepPlan:
    prompts = [request for request in running if request.computed_tokens < request.prompt_tokens]
    decodes = len(running) - len(prompts)
    ready_tokens = decodes + sum(request.tokens_left for request in prompts)
    max_tokens = times.sizes[-1]

    # Deadlines need the whole queue in view. Otherwise one step's worth will do.
    wanted_tokens = math.inf if settings.ttft_ms else max_tokens - ready_tokens
    admitted, more_are_waiting = _admit(settings, running, waiting, capacity, wanted_tokens)
    prompts += admitted
    ready_tokens += sum(request.tokens_left for request in admitted)

    tokens = min(ready_tokens, max_tokens)
    if settings.ttft_ms and settings.tpot_ms:
        if prompts:
            size = _size_by_deadline(settings.ttft_ms, settings.tpot_ms, running, prompts, times)
            tokens = min(tokens, size)
    else:
        filled = max((size for size in times.sizes if size <= tokens), default=tokens)
        # Decodes are served first, so deferring some also holds up every prompt. The last prompts
        # must not wait: no others will come to fill a step, and the test ends with their answers.
        has_last_prompts = bool(prompts) and not more_are_waiting
        may_defer = settings.defer_decodes and not has_last_prompts
        if may_defer or filled > decodes:
            tokens = filled
    return StepPlan(tokens, len(admitted), decodes)


def _admit(
    settings: ScheduleSettings,
    running: Sequence[Progress],
    waiting: Iterable[Progress],
    capacity: Capacity,
    wanted_tokens: float,
) -> tuple[list[Progress], bool]:
    """The waiting requests that join, and whether any is left.

    They join in order, until they bring the wanted tokens or the cache is full.

    Young requests grow for a while before any of them finishes, so each is promised headroom past
    its prompt. Among older ones, those that finish pay for those that grow, give or take a page.
    """
    headroom = settings.headroom_tokens
    page = capacity.page_tokens
    promised = sum(max(0, prompt + headroom - computed) + page for prompt, computed, _ in running)
    room = capacity.free_tokens - promised
    admitted: list[Progress] = []
    for request in waiting:
        active = len(running) + len(admitted)
        if wanted_tokens <= 0 or active >= capacity.max_running:
            return admitted, True
        room -= request.prompt_tokens + headroom + page + capacity.window_tokens
        # An idle engine takes a request whatever its size, or it would wait for ever.
        if room < 0 and active:
            return admitted, True
        admitted.append(request)
        wanted_tokens -= request.tokens_left
    return admitted, False


def _size_by_deadline(
    ttft_ms: float,
    tpot_ms: float,
    running: Sequence[Progress],
    prompts: Sequence[Progress],
    times: StepTimes,
) -> int:
    """The smallest step that clears the prompts in good time, or the largest that answers afford."""
    aim_ms = TPOT_AIM * tpot_ms
    # How far each answer is ahead of its limit. Lighter steps to come would add to that.
    slacks_ms = [
        (computed - prompt) * aim_ms - age_ms
        for prompt, computed, age_ms in running
        if computed >= prompt
    ]
    least_slack_ms = min(slacks_ms, default=math.inf)
    decodes = len(slacks_ms)
    sizes = [size for size in times.sizes if size > decodes] or times.sizes[-1:]
    gain_ms = max(0.0, aim_ms - times.ms(sizes[0]))
    queued = list(itertools.accumulate(prompt - computed for prompt, computed, _ in prompts))

    def worst_ttft_ms(size: int) -> float:
        prompt_tokens = max(1, size - decodes)
        step_ms = times.ms(size)
        return max(
            each.age_ms + math.ceil(tokens / prompt_tokens) * step_ms
            for each, tokens in zip(prompts, queued, strict=True)
        )

    ready_tokens = decodes + queued[-1]
    safe = [
        size for size in sizes if size <= ready_tokens and times.ms(size) <= TPOT_SAFE * tpot_ms
    ]
    chosen = max(safe, default=sizes[0])
    chosen_ttft_ms = worst_ttft_ms(chosen)
    for size in sizes[sizes.index(chosen) + 1 :]:
        if chosen_ttft_ms <= TTFT_AIM * ttft_ms:
            break
        grace = GRACE_STEPS_IN_DANGER if chosen_ttft_ms > TTFT_DANGER * ttft_ms else GRACE_STEPS
        affordable_ms = aim_ms + max(0.0, least_slack_ms + grace * gain_ms)
        if times.ms(size) > affordable_ms:
            break
        size_ttft_ms = worst_ttft_ms(size)
        if size_ttft_ms < chosen_ttft_ms:
            chosen = size
            chosen_ttft_ms = size_ttft_ms
    return chosen
