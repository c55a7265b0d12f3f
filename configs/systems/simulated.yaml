format_version: 1
description: Eight simulated replicas, paced to resemble AMD's published v5.1 result on MI300X.
dataset: synthetic
replicas:
  count: 8
engine:
  name: simulated
  options:
    # From `tokenrig plan --gpu mi300x --gpus 8 --gpu-memory-utilization 0.96 --simulated --out DIR`.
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
# The same costs, scaled by each model's size. No result of these on MI300X is published to compare with.
benchmarks:
  llama3.1-8b:
    description: Eight simulated replicas, with Llama-2-70B's costs on MI300X scaled to Llama-3.1-8B.
    engine:
      options:
        kv_tokens: 2700000
        cost: {weight_read_ms: 1.65, compute_us_per_token: 15.3, logits_us_per_sequence: 2.3,
               kv_read_us_per_token: 0.0137, attention_ns_per_pair: 0.572}
    ceiling: {model: llama3.1-8b}
    offline: {qps: 480}
    server: {qps: 300}
    interactive: {qps: 120}
  llama3.1-405b:
    description: One simulated replica of eight GPUs, with Llama-2-70B's costs on MI300X scaled to Llama-3.1-405B.
    replicas: {count: 1}
    engine:
      options:
        kv_tokens: 4400000
        cost: {weight_read_ms: 10.5, compute_us_per_token: 110, kv_read_us_per_token: 0.00675,
               attention_ns_per_pair: 1.13}
    ceiling: {model: llama3.1-405b, gpus_per_replica: 8}
    offline: {qps: 1}
    server:
      qps: 0.25
      engine:
        options: {max_num_batched_tokens: 1024}
    interactive:
      qps: 0.08
      engine:
        options: {max_num_batched_tokens: 448}
