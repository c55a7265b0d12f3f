format_version: 1
description: A simulated engine for mock submissions, paced so that each performance test just fills its ten minutes.
dataset: synthetic
engine:
  name: simulated
  options:
    # About 190 samples a second, with latencies that leave room for a busy laptop.
    max_num_seqs: 570
    cost: {overhead_ms: 10}
offline:
  qps: 180
server:
  qps: 160
interactive:
  qps: 160
