"""vLLM's scheduler, with each step's size and admissions set by `schedule.plan_step`."""

# mypy: allow-subclassing-any

import itertools
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from harness.config.plugin import CONFIG_KEY, ScheduleSettings
from harness.vllm_plugin.schedule import Capacity, Progress, plan_step


class TiledScheduler(Scheduler):
    running: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = ScheduleSettings.model_validate(self.vllm_config.additional_config[CONFIG_KEY]["schedule"])

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        prefilling = (request for request in self.running if request.is_prefill_chunk)
        oldest = next(itertools.chain(prefilling, self.waiting), None)
        plan = plan_step(
            self._settings,
            [_progress(request) for request in self.running],
            (request.num_tokens for request in self.waiting),
            Capacity(
                self.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size,
                self.block_size,
                self.scheduler_config.max_num_seqs,
            ),
            0 if oldest is None else (time.time() - oldest.arrival_time) * 1e3,
        )
        # vLLM serves `running` from the front until the rows are spent, and preempts from the back.
        if plan.rows < plan.decodes:
            # The run ends with its youngest long answer, so it is the oldest that can afford to wait.
            self.running.sort(key=lambda request: (request.is_prefill_chunk, request.num_output_tokens))
        else:
            # Attention starts its programs in this order, and a long context that starts last ends late.
            self.running.sort(key=lambda request: (request.is_prefill_chunk, -request.num_computed_tokens))
        self.max_num_scheduled_tokens = plan.rows
        # vLLM 0.35 admits up to the second of these, and 0.26 up to the first.
        self.max_num_running_reqs = self.max_num_active_reqs = len(self.running) + plan.admitted
        return super().schedule(*args, **kwargs)


class AsyncTiledScheduler(TiledScheduler, AsyncScheduler):
    """Plans a step while the GPU runs the one before."""


def _progress(request: Any) -> Progress:
    to_prefill = request.num_tokens if request.is_prefill_chunk else request.num_prompt_tokens
    return Progress(to_prefill, request.num_computed_tokens)
