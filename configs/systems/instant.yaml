format_version: 1
description: A simulated engine that answers at once with 300 tokens, to measure the harness itself.
dataset: synthetic
qps: 100
engine:
  name: simulated
  options:
    answer_tokens: 300
    max_num_seqs: 1024
    max_num_batched_tokens: 65536
