format_version: 1
extends: mi300x_x8
description: Llama-2-70B FP8 on eight MI325X, one replica each. Checked against vLLM's options, but not yet run on them.
# The same architecture as the MI300X, so the same settings. Its larger KV cache holds all 2,048 Offline sequences,
# and its higher power limit lets a Server batch be larger.
server:
  engine:
    options: {max_num_seqs: 896}
