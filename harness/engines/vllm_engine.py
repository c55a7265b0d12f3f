"""vLLM, with its engine core in the replica's own process, so that no token crosses a process boundary."""

import os
from dataclasses import dataclass, field
from typing import Any

from harness.base.errors import Fault, InputError, first_line
from harness.engines import vllm_options
from harness.engines.protocol import EngineInfo, EngineSpec, EngineStats, Event, Finished, FirstToken, Request


def effective_options(spec: EngineSpec) -> dict[str, Any]:
    arguments = vllm_options.engine_arguments(spec)
    vllm_options.refuse_unknown(arguments, vllm_options.installed_package())
    return arguments


def load(spec: EngineSpec) -> "VllmEngine":
    return VllmEngine(spec)


@dataclass(slots=True)
class _Answer:
    id: int
    tokens: list[int] = field(default_factory=list)


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm
        from vllm.inputs.engine import tokens_input
        from vllm.sampling_params import RequestOutputKind

        arguments = vllm_options.engine_arguments(spec)
        if spec.random_weights:
            from harness.vllm_plugin import random_weights as vllm_random_weights

            arguments |= vllm_random_weights.ENGINE_ARGUMENTS
        plugin = {}
        if spec.plugin:
            from harness.vllm_plugin.install import install

            plugin = install(spec.plugin, arguments)
        config = _engine_config(arguments)
        self._engine = vllm.LLMEngine.from_vllm_config(
            config, disable_log_stats=arguments.get("disable_log_stats", False)
        )
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._tokens_input = tokens_input
        self._sampling_params = vllm.SamplingParams
        self._min_new_tokens = spec.min_new_tokens
        self._sampling = {
            "temperature": 0,
            "detokenize": False,
            "output_kind": RequestOutputKind.DELTA,
            # Without a tokenizer vLLM knows no EOS, so EOS goes in as a stop token, which it keeps and counts.
            "ignore_eos": True,
            "stop_token_ids": [] if spec.random_weights else list(spec.eos_ids),
        }
        self.info = _describe(self._engine.vllm_config, arguments, plugin)
        # By vLLM's name for each. Names are never reused, so an aborted request's outputs match nothing.
        self._open: dict[str, _Answer] = {}
        self._requests = self._outputs = self._preemptions = 0
        self._preempted: dict[str, int] = {}

    def add(self, request: Request) -> None:
        self._requests += 1
        name = str(self._requests)
        self._open[name] = _Answer(request.id)
        min_tokens = min(self._min_new_tokens, request.max_tokens) - 1
        sampling = self._sampling_params(max_tokens=request.max_tokens, min_tokens=min_tokens, **self._sampling)
        self._engine.add_request(name, self._tokens_input(request.prompt), sampling)

    def step(self) -> list[Event]:
        events: list[Event] = []
        for output in self._engine.step():
            answer = self._open.get(output.request_id)
            if answer is None:
                continue
            self._outputs += 1
            delta = output.outputs[0]
            if delta.token_ids and not answer.tokens:
                times = output.metrics
                prefill_s = times.first_token_ts - times.scheduled_ts if times and times.scheduled_ts else None
                events.append(FirstToken(answer.id, delta.token_ids[0], prefill_s))
            answer.tokens += delta.token_ids
            if output.finished:
                if delta.finish_reason not in ("stop", "length"):
                    raise Fault(f"vLLM ended query {answer.id} with finish_reason={delta.finish_reason!r}.")
                del self._open[output.request_id]
                events.append(Finished(answer.id, answer.tokens, delta.finish_reason))
        return events

    def drop(self) -> None:
        self._engine.abort_request(list(self._open))
        self._open.clear()
        # Steps already on the GPU would otherwise be charged to the next test.
        core = self._engine.engine_core.engine_core
        while core.scheduler.has_requests() or core.batch_queue:
            self._engine.step()

    def stats(self) -> EngineStats:
        running, waiting = self._scheduler.get_request_counts()
        live = self._scheduler.requests
        # vLLM counts preemptions only for each live request, so one that ends between two calls is missed.
        preempted = {name: request.num_preemptions for name, request in live.items() if request.num_preemptions}
        self._preemptions += sum(count - self._preempted.get(name, 0) for name, count in preempted.items())
        self._preempted = preempted
        return EngineStats(
            progress=self._outputs + sum(request.num_computed_tokens for request in self._scheduler.running),
            running=running,
            waiting=waiting,
            kv_usage=self._scheduler.kv_cache_manager.usage,
            preemptions=self._preemptions,
        )

    def close(self) -> None:
        self._engine.engine_core.shutdown()


def _engine_config(arguments: dict[str, Any]) -> Any:
    """vLLM validates values here, before it loads any weights."""
    import torch
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    needed = arguments.get("tensor_parallel_size", 1) * arguments.get("pipeline_parallel_size", 1)
    if not current_platform.is_cpu() and torch.cuda.device_count() < needed:
        raise InputError(
            f"vLLM needs {needed} GPU(s) and finds {torch.cuda.device_count()} among those numbered "
            f"{os.environ.get('CUDA_VISIBLE_DEVICES')}. Choose the --system that matches this machine."
        )
    try:
        return EngineArgs(**arguments).create_engine_config()
    except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
        detail = " ".join(str(error).split("[type=")[0].split())[:400] or first_line(error)
        raise InputError(f"vLLM refuses the engine options or the model: {detail}") from error


def _describe(config: Any, arguments: dict[str, Any], plugin: dict[str, Any]) -> EngineInfo:
    import torch
    import vllm

    cache, scheduler = config.cache_config, config.scheduler_config
    if cache.enable_prefix_caching or config.speculative_config is not None:
        raise InputError("vLLM turned on prefix caching or speculation, which the rules forbid.")
    return EngineInfo(
        max_sequences=scheduler.max_num_seqs,
        max_step_tokens=scheduler.max_num_batched_tokens,
        kv_tokens=cache.num_gpu_blocks and cache.num_gpu_blocks * cache.block_size,
        details={
            "options": {name: _plain(value) for name, value in arguments.items()},
            "effective": {
                "dtype": str(config.model_config.dtype).removeprefix("torch."),
                "quantization": config.model_config.quantization,
                "kv_cache_dtype": cache.cache_dtype,
                "block_size": cache.block_size,
                "enable_prefix_caching": cache.enable_prefix_caching,
                "async_scheduling": scheduler.async_scheduling,
                "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
            },
            "plugin": plugin,
            "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
            "versions": {"vllm": vllm.__version__, "torch": str(torch.__version__)},
        },
    )


def _plain(value: Any) -> Any:
    """vLLM and the plugin leave objects of their own among the arguments."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or type(value) in (bool, int, float, str) else str(value)
