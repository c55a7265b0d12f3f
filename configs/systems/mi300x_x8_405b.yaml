format_version: 1
extends: mi300x_x1
description: >-
  Llama-3.1-405B in FP16 across eight MI300X, on OpenORCA: a capacity test, and not MLPerf's 405B benchmark.
  Checked against vLLM's options, but not yet run on them.
model: checkpoints/llama3.1-405b-fp16
# From `tokenrig plan --model llama3.1-405b --gpu mi300x --gpus 8 --dtype fp16`.
engine:
  options:
    tensor_parallel_size: 8
    kv_cache_dtype: auto
server:
  engine:
    options: {max_num_seqs: 352, max_num_batched_tokens: 2048}
interactive:
  engine:
    options: {max_num_seqs: 16, max_num_batched_tokens: 512}
