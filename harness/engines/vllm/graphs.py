"""CUDA graphs for gpt-oss's large steps, which keep vLLM from compiling kernels in mid-test.

On Hopper, vLLM routes gpt-oss's tokens with Triton kernels that compile anew, in a second or two,
for every 32 tokens of a step's size. A step that fits a graph is padded to that graph's size, whose
kernels compiled at start-up. vLLM's own graphs end at 1,024 tokens.
"""

from collections.abc import Iterator, Mapping
from typing import Any

_HOPPER = 90
_TRITON_BACKENDS = ("auto", "triton", "triton_unfused")
# Larger graphs would take gigabytes from the KV cache.
_MAX_GRAPH_TOKENS = 16384
_COMMON_SIZES = "cudagraph_capture_sizes"
_CAPS = ("max_cudagraph_capture_size", "max_prefill_cudagraph_capture_tokens")


def compiles_by_step_size(config: Any) -> bool:
    """Whether vLLM's own experts would, under this configuration."""
    from vllm.platforms import current_platform

    return (
        config.model_config.quantization == "gpt_oss_mxfp4"
        and config.kernel_config.moe_backend in _TRITON_BACKENDS
        and current_platform.is_cuda()
        and current_platform.is_device_capability(_HOPPER)
    )


def with_large_graphs(arguments: Mapping[str, Any], config: Any) -> dict[str, Any] | None:
    """`arguments`, with the graphs that vLLM chose in `config` and more above them.

    None where none is lacking, or where the options have capped the graphs or switched them off.
    """
    given = arguments.get("compilation_config", {})
    if any({**arguments, **given}.get(cap) is not None for cap in _CAPS):
        return None
    chosen = config.compilation_config
    if chosen.cudagraph_mode.mixed_mode().name == "NONE":
        return None
    sizes = chosen.prefill_cudagraph_capture_token_sizes
    step_tokens = min(config.scheduler_config.max_num_batched_tokens, _MAX_GRAPH_TOKENS)
    if not sizes or max(sizes) >= step_tokens:
        return None
    # vLLM refuses the common list beside the two that replace it.
    compilation = {
        **_without(given, _COMMON_SIZES),
        "prefill_cudagraph_capture_token_sizes": [*sizes, *_sizes_above(max(sizes), step_tokens)],
        "decode_cudagraph_capture_request_sizes": chosen.decode_cudagraph_capture_request_sizes,
    }
    return {**_without(arguments, _COMMON_SIZES), "compilation_config": compilation}


def _sizes_above(tokens: int, step_tokens: int) -> Iterator[int]:
    """Four to a doubling, then every 256 tokens, then sixteen to a doubling."""
    while tokens < step_tokens:
        power_of_two = 1 << (tokens.bit_length() - 1)
        spacing = max(32, min(power_of_two // 4, 256), power_of_two // 16)
        tokens = min(tokens - tokens % spacing + spacing, step_tokens)
        yield tokens


def _without(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != name}
