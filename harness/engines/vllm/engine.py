"""vLLM, with its engine core in the replica's own process, so that no token crosses a process boundary."""

from collections.abc import Sequence
from typing import Any

import msgspec

from harness.base.findings import Finding
from harness.config.parallelism import data_parallel_size
from harness.config.plugin import plugin_settings
from harness.engines.protocol import Engine, EngineSpec, EngineStats, Event
from harness.engines.vllm import options as vllm_options
from harness.engines.vllm.compiling import Compilation, take_compilations, watch_compiling
from harness.engines.vllm.data_parallel import DataParallelEngine
from harness.engines.vllm.description import describe
from harness.engines.vllm.front_end import VllmFrontEnd
from harness.engines.vllm.plugin_check import check_plugin
from harness.engines.vllm.routing import count_experts_touched, routing_finding


def effective_options(spec: EngineSpec) -> dict[str, Any]:
    arguments = vllm_options.engine_arguments(spec)
    vllm_options.refuse_unknown(arguments, vllm_options.installed_package())
    return arguments


def load(spec: EngineSpec) -> Engine:
    if data_parallel_size(spec.options) > 1:
        return DataParallelEngine(spec)
    return VllmEngine(spec)


class VllmEngine(VllmFrontEnd):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        import vllm

        self._engine = vllm.LLMEngine.from_vllm_config(
            self._config, disable_log_stats=self._arguments.get("disable_log_stats", False)
        )
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        plugin_details = {}
        if spec.plugin:
            plugin_details = check_plugin(self._engine, plugin_settings(spec.plugin))
        self.info = describe(self._engine, self._arguments, plugin_details)
        self._routing_findings: tuple[Finding, ...] = ()
        if spec.random_weights and self._config.model_config.hf_config.model_type == "gpt_oss":
            counts = count_experts_touched(self._engine)
            self.info.details["experts_touched"] = [msgspec.to_builtins(each) for each in counts]
            self._routing_findings = (routing_finding(counts),)
        self._engine.collective_rpc(watch_compiling)
        self._preemptions = 0
        self._preempted: dict[str, int] = {}

    def step(self) -> list[Event]:
        return self._events_of(self._engine.step())

    def drop(self) -> None:
        self._engine.abort_request(list(self._open))
        self._open.clear()
        # Steps already on the GPU would otherwise be charged to the next test.
        core = self._engine.engine_core.engine_core
        while core.scheduler.has_requests() or core.batch_queue:
            self._engine.step()

    def stats(self) -> EngineStats:
        running, waiting = self._scheduler.get_request_counts()
        self._count_preemptions()
        computed_tokens = sum(request.num_computed_tokens for request in self._scheduler.running)
        return EngineStats(
            progress=self._outputs + computed_tokens,
            running=running,
            waiting=waiting,
            kv_usage=self._scheduler.kv_cache_manager.usage,
            preemptions=self._preemptions,
            findings=self._routing_findings,
        )

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _submit(self, name: str, prompt: Any, sampling: Any) -> None:
        self._engine.add_request(name, prompt, sampling)

    def _take_compilations(self) -> Sequence[Sequence[Compilation]]:
        return list(self._engine.collective_rpc(take_compilations))

    def _count_preemptions(self) -> None:
        """vLLM counts them only for each live request, so one that ends between two calls is missed."""
        preempted = {
            name: request.num_preemptions
            for name, request in self._scheduler.requests.items()
            if request.num_preemptions
        }
        for name, count in preempted.items():
            self._preemptions += count - self._preempted.get(name, 0)
        self._preempted = preempted
