"""vLLM's answers to the preflight."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from harness.base.environment import LIBRARY_DEFAULTS
from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.config.parallelism import (
    MAX_PARALLEL_SIZE,
    PARALLEL_SIZES,
    data_parallel_size,
    is_parallel_size,
    replica_gpus,
)
from harness.config.plugin import plugin_settings
from harness.data.checkpoint import Checkpoint
from harness.data.quantization import Quantization
from harness.data.weights import Tensor
from harness.engines.hooks import EngineHooks, MemoryClaim
from harness.engines.protocol import EngineSpec
from harness.engines.vllm.caches import cache_variables
from harness.engines.vllm.combinations import check_combinations
from harness.engines.vllm.kv_scales import check_kv_scales
from harness.engines.vllm.model_options import check_options
from harness.engines.vllm.options import installed_package, option_names
from harness.engines.vllm.variables import check_variables, variable_names
from harness.vllm_plugin.names import check_names
from harness.vllm_plugin.releases import note_untried_release

# What vLLM takes, unless told, where it does not size its KV cache from the memory that is left.
_DEFAULT_MEMORY_SHARE = 0.92
_GFX950 = 90500


class VllmHooks(EngineHooks):
    def check(
        self, spec: EngineSpec, checkpoint: Checkpoint | None, tensors: Mapping[str, Tensor] | None
    ) -> list[Finding]:
        findings = check_variables(spec.env, os.environ, installed_package())
        findings += check_combinations(spec.options, installed_package())
        findings += _check_plugin(spec)
        if checkpoint is None:
            return findings
        try:
            findings += check_options(checkpoint, spec.options)
            if tensors is not None:
                findings += check_kv_scales(checkpoint, tensors, spec.options)
        except InputError as error:
            findings.append(Finding.error("model", str(error)))
        return findings

    def gpus_per_replica(self, options: Mapping[str, Any]) -> int:
        for name in PARALLEL_SIZES:
            size = options.get(name)
            if size is not None and not is_parallel_size(size):
                raise InputError(
                    f"engine.options.{name} must be a whole number from 1 to {MAX_PARALLEL_SIZE}, "
                    f"not {size!r}."
                )
        return replica_gpus(options)

    def inherited_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        package = installed_package()
        if package is None:
            return {}
        names = variable_names(package) - env.keys()
        set_by_user = sorted(os.environ.items() - LIBRARY_DEFAULTS.items())
        return {
            name: value for name, value in set_by_user if name in names and name.startswith("VLLM_")
        }

    def cache_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        return cache_variables(env)

    def ignored_variables(self, names: Iterable[str]) -> list[Finding]:
        return check_variables(dict.fromkeys(names, ""), {}, installed_package())

    def uses_gpus(self, spec: EngineSpec) -> bool:
        env = {**os.environ, **spec.env}
        return env.get("VLLM_TARGET_DEVICE") != "cpu"

    def memory_claim(self, spec: EngineSpec, quantization: Quantization) -> MemoryClaim:
        options = spec.options
        quantizes_at_load = bool(options.get("quantization")) and not quantization.method
        is_cap = _grows_kv_cache(options)
        default_share = 1 if is_cap else _DEFAULT_MEMORY_SHARE
        share = options.get("gpu_memory_utilization") or default_share
        if options.get("kv_cache_memory_bytes") or not isinstance(share, int | float):
            share = 0
        return MemoryClaim(
            share=share,
            is_cap=is_cap,
            holds_weights_as_stored=not (quantizes_at_load or options.get("cpu_offload_gb")),
            copies=data_parallel_size(options),
        )

    def why_cannot_share_gpu(self, spec: EngineSpec, replica_count: int) -> str | None:
        if spec.options.get("kv_cache_memory_bytes"):
            return None
        share = spec.options.get("gpu_memory_utilization")
        if isinstance(share, float) and share * replica_count <= 1:
            return None
        return (
            "the first replica there would leave the next no memory. Name each GPU once, or set "
            f"engine.options.gpu_memory_utilization under {1 / replica_count:.2f}."
        )

    def check_format(self, quantization: Quantization, gpu_name: str, gfx: int) -> list[Finding]:
        if quantization.quark_weights == "fp4" and gfx < _GFX950:
            message = (
                f"The checkpoint is MXFP4, which vLLM only emulates on the {gpu_name}. "
                "Use an FP8 one."
            )
            return [Finding.warning("slow-format", message)]
        if quantization.quark_weights == "fp8_e4m3" and gfx and not quantization.spares_attention:
            message = (
                "The checkpoint has `quant_method: quark`, whose weights vLLM does not pad for "
                "speed on ROCm. It pads AMD's, and those that `tokenrig quantize --recipe fp8` makes."
            )
            return [Finding.info("slow-format", message)]
        return []


def _check_plugin(spec: EngineSpec) -> list[Finding]:
    package = installed_package()
    if package is None or not spec.plugin:
        return []
    return check_names(plugin_settings(spec.plugin), package) + note_untried_release()


def _grows_kv_cache(options: Mapping[str, Any]) -> bool:
    """Whether vLLM sizes its KV cache from the memory that is left, as releases that can do."""
    package = installed_package()
    if package is None or "enable_extensible_kv_cache" not in option_names(package):
        return False
    return options.get("enable_extensible_kv_cache") is not False
