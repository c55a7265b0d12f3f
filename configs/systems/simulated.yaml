format_version: 1
description: Eight simulated replicas, paced to resemble AMD's published v5.1 result on MI300X.
dataset: synthetic
replicas:
  count: 8
engine:
  name: simulated
  options:
    # The capacity and the costs are what `tokenrig plan --gpu mi300x --gpus 8 --simulated --out DIR` writes.
    max_num_seqs: 1757
    max_num_batched_tokens: 16384
    kv_tokens: 753342
    cost:
      overhead_ms: 6.4
      weight_read_ms: 14.5
      compute_us_per_token: 150
      logits_us_per_sequence: 1.15
      overlap: 0
      kv_read_us_per_token: 0.0343
      attention_ns_per_pair: 2.86
ceiling: {gpu: mi300x, model: llama2-70b, dtype: fp8, kv_dtype: fp8}
offline:
  qps: 100
server:
  qps: 72
  engine:
    options: {max_num_seqs: 648, max_num_batched_tokens: 4096}
interactive:
  qps: 20
  engine:
    options: {max_num_seqs: 69, max_num_batched_tokens: 1024}
