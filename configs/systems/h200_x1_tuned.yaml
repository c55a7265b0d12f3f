format_version: 1
extends: h200_x1
description: Llama-2-70B FP8 on one H200, with tokenrig's kernels and schedule.
engine:
  options:
    # The cache bounds the batch, and vLLM 0.35's pages of 64 tokens would leave 5% more of it unused.
    block_size: 16
    max_num_seqs: 1536
    max_num_batched_tokens: 2048
    compilation_config:
      cudagraph_capture_sizes: [4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
  plugin:
    attention: true
    fusion: true
    graphs: all
    last_layer: sampled
    matmul:
      qkv: [[1, blaslt], [257, triton], [385, blaslt], [1025, triton]]
      out: [[1, cutlass], [65, triton], [129, blaslt], [193, triton], [257, blaslt], [513, triton]]
      gate_up: [[1, cutlass], [17, triton], [129, blaslt], [257, triton]]
      down: [[1, cutlass], [65, triton], [129, blaslt], [193, triton], [257, blaslt], [385, triton]]
    schedule:
      step_tokens: [128, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048]
offline:
  qps: 17
  engine:
    plugin:
      # Decodes can wait here, so only the sizes that cost least a token are kept.
      schedule: {defer_decodes: true, step_tokens: [128, 256, 512, 1024, 1536, 2048]}
# Both rates held for 600 s in a rehearsal on random weights. `tokenrig search` finds your card's.
server:
  qps: 15.8
interactive:
  qps: 11.3
