format_version: 1
description: A small model on the CPU, with an output cap and latency limits of its own, fit for a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: sample
engine:
  name: transformers
  env:
    # By default idle threads spin, which makes the model many times slower while other programs use the CPU.
    OMP_WAIT_POLICY: PASSIVE
generation:
  max_new_tokens: 32
loadgen:
  ttft_limit_ms: 30000
  tpot_limit_ms: 3000
warmup:
  samples: 2
offline:
  samples: 24
server:
  samples: 16
  warmup: {rate_factor: 0.5}
interactive:
  samples: 8
