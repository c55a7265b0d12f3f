format_version: 1
description: Llama-2-70B FP8 on eight H100, as four pairs. It has not yet run on them.
model: checkpoints/llama2-70b-fp8
dataset: openorca
# From `tokenrig plan --gpu h100 --gpus 8`: alone, an H100 has room for only 58,000 KV tokens beside the weights.
# No rate is given, since none was measured: the warm-up finds one.
replicas:
  count: 4
engine:
  name: vllm
  options:
    tensor_parallel_size: 2
    kv_cache_dtype: fp8
    max_num_seqs: 1248
offline:
  engine:
    options: {max_num_batched_tokens: 16384}
server:
  engine:
    options: {max_num_batched_tokens: 8192}
interactive:
  engine:
    options: {max_num_seqs: 208, max_num_batched_tokens: 2048}
