"""vLLM with several copies of attention in one replica, which share out the model's experts.

The copies must step together, so each has a process of its own, under the coordinator and load
balancer that `vllm serve` uses. vLLM offers those only to asyncio.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import msgspec

from harness.base.errors import Fault, first_line
from harness.base.findings import Finding
from harness.engines.protocol import EngineInfo, EngineSpec, EngineStats, Event
from harness.engines.stepped_loop import SteppedLoop
from harness.engines.vllm.compiling import Compilation
from harness.engines.vllm.description import describe
from harness.engines.vllm.front_end import VllmFrontEnd

_UNCOUNTED_EXPERTS = Finding.warning(
    "experts-touched",
    "The experts that a step touches are not counted under data parallelism. To count them, "
    "rehearse once without engine.options.data_parallel_size.",
)


class DataParallelEngine(VllmFrontEnd):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._loop = SteppedLoop()
        self._arrived: list[Any] = []
        self._failure: BaseException | None = None
        self._copies: list[_CopyStats] = []
        self._engine = self._loop.wait_for(self._start())
        self.info = self._describe()
        self._loop.wait_for(self._engine.collective_rpc("tokenrig_watch_compiling"))
        self._findings: tuple[Finding, ...] = ()
        if spec.random_weights and self._config.model_config.hf_config.model_type == "gpt_oss":
            self._findings = (_UNCOUNTED_EXPERTS,)

    def step(self) -> list[Event]:
        self._loop.step()
        if self._failure is not None:
            raise Fault(
                f"A data-parallel copy of vLLM failed: {first_line(self._failure)}"
            ) from self._failure
        outputs = self._arrived
        self._arrived = []
        return self._events_of(outputs)

    def wake_on(self, descriptor: int) -> None:
        self._loop.wake_on(descriptor)

    def drop(self) -> None:
        """vLLM aborts a request whose reader is cancelled."""
        self._loop.cancel_tasks()
        # Each copy answers any question between two steps, and only after it has taken the aborts.
        self._loop.wait_for(self._engine.is_sleeping())
        self._open.clear()
        self._arrived = []
        for copy in self._copies:
            copy.note_idle()

    def stats(self) -> EngineStats:
        copies = self._copies
        return EngineStats(
            progress=sum(copy.progress for copy in copies),
            running=sum(copy.running for copy in copies),
            waiting=sum(copy.waiting for copy in copies),
            kv_usage=sum(copy.kv_usage for copy in copies) / len(copies),
            preemptions=sum(copy.preemptions for copy in copies),
            findings=self._findings,
        )

    def close(self) -> None:
        self._engine.shutdown()

    async def _start(self) -> Any:
        from vllm.v1.engine.async_llm import AsyncLLM

        from harness.engines.vllm import copy_worker

        def watch_copy(_config: Any, _index: int) -> _CopyStats:
            self._copies.append(_CopyStats())
            return self._copies[-1]

        self._config.parallel_config.worker_extension_cls = f"{copy_worker.__name__}.WorkerCalls"
        engine = AsyncLLM.from_vllm_config(
            self._config,
            stat_loggers=[watch_copy],
            disable_log_stats=self._arguments.get("disable_log_stats", False),
        )
        # The first request would otherwise wait for this, and be overtaken.
        await engine.get_supported_tasks()
        return engine

    def _describe(self) -> EngineInfo:
        """The limits are the whole replica's. vLLM has already added up the copies' caches."""
        workers = self._loop.wait_for(self._engine.collective_rpc("tokenrig_describe"))
        as_if_local = SimpleNamespace(
            vllm_config=self._config,
            collective_rpc=lambda _call: workers,
            engine_core=SimpleNamespace(engine_core=SimpleNamespace(scheduler=None)),
        )
        info = describe(as_if_local, self._arguments, plugin={})
        parallel = self._config.parallel_config
        scheduler = self._config.scheduler_config.get_scheduler_cls()
        info.details["scheduler"] = f"{scheduler.__module__}.{scheduler.__qualname__}"
        info.details["effective"]["data_parallel_size"] = parallel.data_parallel_size
        info.details["effective"]["enable_expert_parallel"] = parallel.enable_expert_parallel
        return msgspec.structs.replace(
            info,
            max_sequences=info.max_sequences * parallel.data_parallel_size,
            max_step_tokens=info.max_step_tokens * parallel.data_parallel_size,
        )

    def _submit(self, name: str, prompt: Any, sampling: Any) -> None:
        self._loop.start(self._follow(name, prompt, sampling))

    def _take_compilations(self) -> Sequence[Sequence[Compilation]]:
        """vLLM asks every copy, and passes on only the first one's answer."""
        return list(self._loop.wait_for(self._engine.collective_rpc("tokenrig_take_compilations")))

    async def _follow(self, name: str, prompt: Any, sampling: Any) -> None:
        try:
            async for output in self._engine.generate(prompt, sampling, name):
                # Those that we abort are not read. vLLM aborts the rest when it loses a copy.
                if output.outputs[0].finish_reason == "abort":
                    raise Fault("its process ended, and vLLM stopped the others.")
                self._arrived.append(output)
                self._loop.end_step()
        except Exception as error:
            self._failure = self._failure or error.__cause__ or error


class _CopyStats:
    """A stat logger, to vLLM, which hands it one copy's counts after each of its steps."""

    def __init__(self) -> None:
        self.progress = 0
        self.preemptions = 0
        self.note_idle()

    def note_idle(self) -> None:
        self.running = 0
        self.waiting = 0
        self.kv_usage = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, **_others: Any) -> None:
        if scheduler_stats is None:
            return
        # A step in the middle of a long prompt gives no token, but fills the cache.
        if iteration_stats is not None or scheduler_stats.kv_cache_usage != self.kv_usage:
            self.progress += 1
        self.running = scheduler_stats.num_running_reqs
        self.waiting = scheduler_stats.num_waiting_reqs
        self.kv_usage = scheduler_stats.kv_cache_usage
        # Releases differ in which of the two holds the count.
        for stats in (scheduler_stats, iteration_stats):
            self.preemptions += getattr(stats, "num_preempted_reqs", 0)

    def log_engine_initialized(self) -> None:
        """vLLM calls it, and there is nothing to log."""
