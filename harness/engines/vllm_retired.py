"""Options and variables in AMD's published MLPerf configurations that today's vLLM lacks, and what does their job."""

import fnmatch

_BACKEND = "Choose the kernel with engine.options.attention_backend: ROCM_ATTN, ROCM_AITER_FA or TRITON_ATTN."
AMD_ONLY = "Known only to AMD's patched vLLM."
_PACING = (
    f"{AMD_ONLY} Ours is engine.plugin.schedule; stock vLLM's nearest are watermark and prefill_schedule_interval."
)
_FORK = f"{AMD_ONLY} Nothing replaces it."
_AITER = f"{AMD_ONLY} With VLLM_ROCM_USE_AITER on, vLLM chooses AITER's kernels by itself."

OPTIONS = {
    "num_scheduler_steps": "Its successor is async_scheduling, which vLLM turns on by itself. Remove it.",
    "multi_step_stream_outputs": "It went with num_scheduler_steps. Remove it.",
    "swap_space": "A preempted request is now computed again, never swapped. Remove it.",
    "preemption_mode": "A preempted request is now always computed again. Remove it.",
    "max_seq_len_to_capture": "CUDA graphs now go by batch size: see cudagraph_capture_sizes. Remove it.",
    "quantization_param_path": "KV scales now live in the checkpoint: `tokenrig quantize --recipe fp8` writes them.",
    "quantized_weights_path": "Give --model the quantized checkpoint itself.",
    "scheduler_delay_factor": "The nearest is prefill_schedule_interval.",
    "use_v2_block_manager": "There is only one block manager now. Remove it.",
}
# The first pattern that matches applies.
VARIABLES = {
    "VLLM_USE_V1": "V1 is the only engine now, so settings tuned for V0 need tuning again. Remove it.",
    "VLLM_FP8_PADDING": "It is now VLLM_ROCM_FP8_PADDING, and on by default.",
    "VLLM_FP8_WEIGHT_PADDING": "The nearest is VLLM_ROCM_FP8_PADDING, which is on by default.",
    "VLLM_FP8_ACT_PADDING": _FORK,
    "VLLM_FP8_REDUCE_CONV": _FORK,
    "VLLM_USE_AITER": "It is now VLLM_ROCM_USE_AITER.",
    "VLLM_USE_TRITON_FLASH_ATTN": _BACKEND,
    "VLLM_ATTENTION_BACKEND": _BACKEND,
    "VLLM_V1_USE_PREFILL_DECODE_ATTENTION": _BACKEND,
    "VLLM_*_PAGED_ATTN": _BACKEND,
    "VLLM_SCHED_PREFILL_*": _PACING,
    "VLLM_SCHEDULER_SLOAWARE_*": _PACING,
    "VLLM_*_MLPERF_*": _PACING,
    "VLLM_MLPERF_SWIZZLE_FP8_LINEAR": _FORK,
    "VLLM_TRITON_FP4_*": _AITER,
    "VLLM_USE_AITER_TRITON_ROPE": f"{AMD_ONLY} Stock vLLM has VLLM_ROCM_USE_AITER_TRITON_ROPE.",
    "VLLM_USE_AITER_TRITON_*": _AITER,
    "VLLM_ENGINE_ITERATION_TIMEOUT_S": "timeouts.stall_s does its job.",
    "VLLM_INSTALL_PUNICA_KERNELS": "It was a switch for building vLLM. Remove it.",
}


def advice_on_variable(name: str) -> str | None:
    return next((advice for pattern, advice in VARIABLES.items() if fnmatch.fnmatchcase(name, pattern)), None)
