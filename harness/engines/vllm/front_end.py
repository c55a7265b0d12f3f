"""What vLLM is asked and what it answers, wherever its engine cores run."""

import copy
import importlib.metadata
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.base.errors import Fault, InputError, first_line
from harness.base.findings import Finding
from harness.config.parallelism import replica_gpus
from harness.config.plugin import plugin_settings
from harness.engines.protocol import EngineSpec, Event, Finished, FirstToken, Request, Review
from harness.engines.reuse import CACHE_IS_OFF, CacheTally, speculation_note
from harness.engines.vllm import graphs
from harness.engines.vllm import options as vllm_options
from harness.engines.vllm.compiling import Compilation, stall_findings
from harness.vllm_plugin import entry

_MAX_REFUSAL_CHARACTERS = 400


@dataclass(slots=True)
class _Answer:
    request: Request
    tokens: list[int] = field(default_factory=list)


class VllmFrontEnd(ABC):
    """Making one checks the settings. A subclass then loads the weights, from `_config`."""

    def __init__(self, spec: EngineSpec) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        plugin_variables = vllm_options.engine_environment(spec)
        os.environ.update(plugin_variables)
        import vllm
        from vllm.inputs.engine import tokens_input
        from vllm.sampling_params import RequestOutputKind

        self._arguments = vllm_options.engine_arguments(spec)
        if plugin_variables:
            _register_plugin(spec, self._arguments)
        self._arguments, config = configure(spec, self._arguments)
        self._config = config
        self._tokens_input = tokens_input
        self._sampling_params = vllm.SamplingParams
        self._min_new_tokens = spec.min_new_tokens
        self._sampling = {
            **vllm_options.sampling_arguments(spec),
            "detokenize": False,
            "output_kind": RequestOutputKind.DELTA,
            # Without a tokenizer vLLM knows no EOS, so EOS goes in as a stop token, which it keeps and counts.
            "ignore_eos": True,
            "stop_token_ids": [] if spec.random_weights else list(spec.eos_ids),
        }
        self._is_custom = spec.custom
        self._caches = config.cache_config.enable_prefix_caching
        self._speculates = config.speculative_config is not None
        self._refuse_what_rules_forbid(spec)
        self._cache = CacheTally()
        # By vLLM's name for each. Names are never reused, so an aborted request's outputs match
        # nothing.
        self._open: dict[str, _Answer] = {}
        self._requests = 0
        self._outputs = 0
        self._test_start_s: float | None = None

    @abstractmethod
    def _submit(self, name: str, prompt: Any, sampling: Any) -> None: ...

    @abstractmethod
    def _take_compilations(self) -> Sequence[Sequence[Compilation]]:
        """Each worker's, since the last call."""

    def add(self, request: Request) -> None:
        if self._test_start_s is None and request.qsl_index is not None:
            self._test_start_s = time.time()
        self._requests += 1
        name = str(self._requests)
        self._open[name] = _Answer(request)
        min_tokens = min(self._min_new_tokens, request.max_tokens) - 1
        sampling = self._sampling_params(
            max_tokens=request.max_tokens, min_tokens=min_tokens, **self._sampling
        )
        salt = str(request.lap) if self._caches else None
        prompt = self._tokens_input(request.prompt, cache_salt=salt)
        self._submit(name, prompt, sampling)

    def review(self) -> Review:
        return Review(findings=(*self._stall_findings(), *self._reuse_notes()))

    def _stall_findings(self) -> list[Finding]:
        start_s = self._test_start_s
        self._test_start_s = None
        if start_s is None:
            return []
        return stall_findings(self._take_compilations(), start_s)

    def _reuse_notes(self) -> list[Finding]:
        if not self._is_custom:
            return []
        cache_note = self._cache.note() if self._caches else CACHE_IS_OFF
        self._cache = CacheTally()
        return [cache_note, speculation_note(self._speculates)]

    def _events_of(self, outputs: Iterable[Any]) -> list[Event]:
        events: list[Event] = []
        for output in outputs:
            answer = self._open.get(output.request_id)
            if answer is None:
                continue
            self._outputs += 1
            delta = output.outputs[0]
            if delta.token_ids and not answer.tokens:
                prefill_s = _prefill_s(output.metrics)
                events.append(FirstToken(answer.request.id, delta.token_ids[0], prefill_s))
            answer.tokens += delta.token_ids
            if output.finished:
                if delta.finish_reason not in ("stop", "length"):
                    raise Fault(
                        f"vLLM ended {answer.request} with finish_reason={delta.finish_reason!r}."
                    )
                del self._open[output.request_id]
                if self._caches and answer.request.qsl_index is not None:
                    self._cache.add(len(answer.request.prompt), output.num_cached_tokens or 0)
                events.append(Finished(answer.request.id, answer.tokens, delta.finish_reason))
        return events

    def _refuse_what_rules_forbid(self, spec: EngineSpec) -> None:
        if spec.custom:
            return
        if self._caches or (self._speculates and spec.speculation is None):
            raise InputError(
                "vLLM turned on prefix caching or speculation, which the rules forbid."
            )


def _prefill_s(times: Any) -> float | None:
    """vLLM keeps no times under disable_log_stats."""
    if not times or not times.scheduled_ts:
        return None
    return float(times.first_token_ts - times.scheduled_ts)


def _register_plugin(spec: EngineSpec, arguments: dict[str, Any]) -> None:
    """This process needs no entry point, so that a bare checkout works. The workers of a sharded model do."""
    if plugin_settings(spec.plugin).kernels:
        from harness.kernels.device import supported_gpu

        supported_gpu("engine.plugin's attention and fusion")
    is_installed = "tokenrig" in importlib.metadata.entry_points(group="vllm.general_plugins").names
    is_allowed = "tokenrig" in os.environ.get("VLLM_PLUGINS", "tokenrig").split(",")
    if replica_gpus(arguments) > 1 and not (is_installed and is_allowed):
        raise InputError(
            "vLLM's worker processes would not find tokenrig's plugin. Install tokenrig with pip, and "
            "if VLLM_PLUGINS is set, add tokenrig to it."
        )
    entry.register()


def configure(spec: EngineSpec, arguments: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The final arguments and their configuration. Only vLLM knows which graphs it would take."""
    # vLLM writes into the arguments that it is given.
    as_given = copy.deepcopy(arguments)
    config = _engine_config(arguments)
    has_our_experts = plugin_settings(spec.plugin).fusion
    if has_our_experts or not graphs.compiles_by_step_size(config):
        return arguments, config
    widened = graphs.with_large_graphs(as_given, config)
    if widened is None:
        return arguments, config
    return widened, _engine_config(widened)


def _engine_config(arguments: dict[str, Any]) -> Any:
    """vLLM validates values here, before it loads any weights."""
    import torch
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    needed = replica_gpus(arguments)
    if not current_platform.is_cpu() and torch.cuda.device_count() < needed:
        raise InputError(
            f"vLLM needs {needed} GPU(s) and finds {torch.cuda.device_count()} among those numbered "
            f"{os.environ.get('CUDA_VISIBLE_DEVICES')}. Choose the --system that matches this machine."
        )
    try:
        return EngineArgs(**arguments).create_engine_config()
    except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
        # Pydantic ends its message with its own particulars.
        message, _, _ = str(error).partition("[type=")
        detail = " ".join(message.split())[:_MAX_REFUSAL_CHARACTERS] or first_line(error)
        raise InputError(f"vLLM refuses the engine options or the model: {detail}") from error
