format_version: 1
description: Eight simulated replicas, paced to resemble AMD's published v4.1 result on MI300X.
dataset: synthetic
replicas:
  count: 8
engine:
  name: simulated
  options:
    max_num_seqs: 2048
    max_num_batched_tokens: 16384
    kv_tokens: 690000
    cost: {overhead_ms: 22, weight_read_ms: 17, compute_us_per_token: 157, kv_read_us_per_token: 0.055}
offline:
  qps: 84
server:
  qps: 62
  engine:
    options: {max_num_seqs: 768}
interactive:
  qps: 4
  engine:
    options:
      max_num_seqs: 128
      max_num_batched_tokens: 1024
      cost: {overhead_ms: 4}
