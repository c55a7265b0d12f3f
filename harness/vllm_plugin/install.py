"""Switches the kernels and the scheduler on in stock vLLM, through its extension points."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.base.errors import InputError, require
from harness.base.schema import validate
from harness.config.plugin import CONFIG_KEY, PluginSettings, ScheduleSettings
from harness.data.checkpoint import read_json_object

# These interfaces are private to vLLM, and change between releases.
KERNEL_RELEASES = ("0.26",)
SCHEDULER_RELEASES = ("0.26", "0.35")

_GRAPH_ROWS = [1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
_PARTS = ("attention", "fusion", "schedule")


def install(settings: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Change the EngineArgs keywords in `options`, and return what to record in run.json."""
    plugin = validate(PluginSettings, settings, "The system's settings", "engine.plugin.")
    require("vllm", "vllm", "engine.plugin")
    from vllm import __version__ as version

    record: dict[str, Any] = plugin.model_dump(mode="json")
    if plugin.attention or plugin.fusion:
        _check_release(version, KERNEL_RELEASES, "attention and fusion")
        _check_kernel_options(plugin, options)
        _check_model(Path(options["model"]), options.get("hf_overrides") or {})
        _check_gpu(plugin)
    if plugin.schedule:
        _check_release(version, SCHEDULER_RELEASES, "schedule")
        _install_scheduler(plugin.schedule, options)
    if plugin.attention:
        _install_attention(options)
    if plugin.fusion:
        _install_model(plugin, options)
    options["additional_config"] = {**options.get("additional_config", {}), CONFIG_KEY: record}
    off = {part: "not switched on in engine.plugin" for part in _PARTS if not record[part]}
    return {**record, "off": off, "vllm": version}


def _check_release(version: str, supported: tuple[str, ...], what: str) -> None:
    if ".".join(version.split(".")[:2]) not in supported:
        raise InputError(
            f"engine.plugin supports {what} on vLLM {' and '.join(supported)}, and this is vLLM {version}. "
            f"Install a supported release, or switch {what} off."
        )


def _refuse_options(options: Mapping[str, Any], part: str, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    for name, values in allowed.items():
        if options.get(name) not in values:
            wanted = " or ".join("unset" if value is None else str(value) for value in values)
            raise InputError(
                f"engine.plugin.{part} needs engine.options.{name} to be {wanted}, not {options.get(name)}. "
                f"Change it, or switch {part} off."
            )


def _check_kernel_options(plugin: PluginSettings, options: Mapping[str, Any]) -> None:
    # Workers in other processes would not see what is registered in this one.
    one_process = {
        "tensor_parallel_size": (None, 1),
        "pipeline_parallel_size": (None, 1),
        "data_parallel_size": (None, 1),
        "distributed_executor_backend": (None, "uni"),
        "speculative_config": (None,),
        "calculate_kv_scales": (None, False),
        "dtype": (None, "auto", "float16", "half", "bfloat16"),
    }
    if plugin.attention:
        own_cache = {"kv_cache_dtype": ("fp8", "fp8_e4m3"), "attention_backend": (None, "CUSTOM")}
        _refuse_options(options, "attention", {**one_process, **own_cache})
    if plugin.fusion:
        own_layer = {
            "enable_lora": (None, False),
            "cpu_offload_gb": (None, 0),
            "model_impl": (None, "auto", "vllm"),
        }
        _refuse_options(options, "fusion", {**one_process, **own_layer})


def _check_model(folder: Path, overrides: Mapping[str, Any]) -> None:
    config = {**read_json_object(folder / "config.json"), **overrides}
    if config.get("architectures") != ["LlamaForCausalLM"]:
        problem = f"its architecture is {config.get('architectures')}"
    elif (dim := config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]) not in (
        64,
        128,
    ):
        problem = f"its heads have {dim} channels"
    elif config.get("sliding_window") or config.get("partial_rotary_factor", 1) != 1:
        problem = "it has a sliding window or partial rotary embeddings"
    else:
        return
    raise InputError(
        f"engine.plugin's kernels are for LlamaForCausalLM with heads of 64 or 128 channels, and cannot run "
        f"{folder}: {problem}. Switch attention and fusion off."
    )


def _check_gpu(plugin: PluginSettings) -> None:
    from harness.kernels.device import supported_gpu

    supported_gpu("engine.plugin's attention and fusion")
    import torch

    if torch.version.hip and any("cutlass" in dict(table).values() for table in plugin.matmul.values()):
        raise InputError("engine.plugin.matmul names cutlass, which is for NVIDIA GPUs. Run tokenrig bench kernels.")


def _install_scheduler(schedule: ScheduleSettings, options: dict[str, Any]) -> None:
    allowed = {
        "scheduler_cls": (None,),
        "enable_chunked_prefill": (None, True),
        "scheduling_policy": (None, "fcfs"),
        "speculative_config": (None,),
    }
    _refuse_options(options, "schedule", allowed)
    max_rows = max(schedule.step_rows)
    if options.setdefault("max_num_batched_tokens", max_rows) < max_rows:
        raise InputError(
            f"engine.plugin.schedule.step_rows reaches {max_rows}, above "
            f"engine.options.max_num_batched_tokens ({options['max_num_batched_tokens']}). "
            "Raise the option or lower the rows."
        )
    # vLLM would decide this later, but the class has to match.
    if options.get("async_scheduling") is None:
        from vllm.platforms import current_platform

        options["async_scheduling"] = not current_platform.is_cpu()
    name = "AsyncTiledScheduler" if options["async_scheduling"] else "TiledScheduler"
    options.update(scheduler_cls=f"harness.vllm_plugin.scheduler.{name}", enable_chunked_prefill=True)


def _install_attention(options: dict[str, Any]) -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "harness.vllm_plugin.attention.PagedFp8Backend")
    options["attention_backend"] = "CUSTOM"


def _install_model(plugin: PluginSettings, options: dict[str, Any]) -> None:
    from vllm import ModelRegistry

    from harness.vllm_plugin.model import FusedLlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", FusedLlamaForCausalLM)
    options["compilation_config"] = compilation_config(plugin, options.get("compilation_config", {}))


def compilation_config(plugin: PluginSettings, given: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing is left for torch.compile to fuse. A step that is padded to a graph's size wastes those rows."""
    every_step = plugin.graphs == "all"
    step_rows = plugin.schedule.step_rows if plugin.schedule and every_step else ()
    return {
        **given,
        "cudagraph_capture_sizes": sorted({*given.get("cudagraph_capture_sizes", _GRAPH_ROWS), *step_rows}),
        "mode": 0,
        "cudagraph_mode": "FULL" if every_step else "FULL_DECODE_ONLY",
    }
