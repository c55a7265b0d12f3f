format_version: 1
extends: demo
description: The demo on vLLM's CPU backend, which `make setup` builds for tests. Its speed says nothing of vLLM's.
engine:
  name: vllm
  options:
    dtype: float32
    enforce_eager: true
    max_num_seqs: 16
    max_num_batched_tokens: 512
    kv_cache_memory_bytes: 1073741824
    distributed_executor_backend: uni
  env:
    VLLM_TARGET_DEVICE: cpu
    VLLM_CPU_OMP_THREADS_BIND: nobind
