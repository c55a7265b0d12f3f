format_version: 1
description: Llama-2-70B FP8 on one H200.
model: checkpoints/llama2-70b-fp8
dataset: openorca
engine:
  name: vllm
  options:
    # vLLM takes the FP8 scheme from the checkpoint's config.
    kv_cache_dtype: fp8
    # gpu_memory_utilization is left out: vLLM 0.35 then gives the cache all that is free after warm-up.
    max_num_seqs: 1024
    max_num_batched_tokens: 16384
    compilation_config:
      cudagraph_capture_sizes: [8, 32, 64, 128, 192, 256, 384, 512]
offline:
  qps: 11
server:
  qps: 8.5
interactive:
  engine:
    options: {max_num_seqs: 128, max_num_batched_tokens: 2048}
