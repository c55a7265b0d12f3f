format_version: 1
description: A simulated engine for mock submissions, paced so that each performance test just fills its ten minutes.
dataset: synthetic
engine:
  name: simulated
  options:
    # About 190 samples a second.
    max_num_seqs: 570
    cost: {overhead_ms: 10}
offline:
  qps: 180
server: &online
  qps: 160
  engine:
    # Far more room than the rate needs, so that a busy laptop builds no queue.
    options: {max_num_seqs: 8192}
interactive: *online
