format_version: 1
description: Llama-2-70B FP8 on one MI300X. Checked against vLLM's options, but not yet run on that GPU.
model: checkpoints/llama2-70b-fp8
dataset: openorca
engine:
  name: vllm
  options:
    # vLLM takes the FP8 scheme from the checkpoint's config.
    dtype: float16
    kv_cache_dtype: fp8
    gpu_memory_utilization: 0.96
  env:
    # ROCm's tuned kernels (AITER) are off by default.
    VLLM_ROCM_USE_AITER: 1
    HIP_FORCE_DEV_KERNARG: 1
# What `tokenrig tune` tries, beside max_num_seqs and max_num_batched_tokens. Null leaves the choice to vLLM.
tune:
  options:
    attention_backend: [null, ROCM_AITER_FA, ROCM_AITER_UNIFIED_ATTN, TRITON_ATTN]
    # PyTorch's FP8 products run on hipBLASLt, and TunableOp times its algorithms for each new shape.
    linear_backend: [null, torch]
  env:
    VLLM_ROCM_USE_AITER: [1, 0]
    PYTORCH_TUNABLEOP_ENABLED: [null, 1]
# Sequence limits are those that AMD reported for v4.1. No rate is given, since none was measured: the
# warm-up finds one.
offline:
  engine:
    options: {max_num_seqs: 2048, max_num_batched_tokens: 16384}
server:
  engine:
    options: {max_num_seqs: 768, max_num_batched_tokens: 8192}
interactive:
  engine:
    options: {max_num_seqs: 128, max_num_batched_tokens: 2048}
