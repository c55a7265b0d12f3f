format_version: 1
extends: h200_x1
description: Llama-2-70B FP8 on one H200, with tokenrig's kernels and schedule.
engine:
  options:
    max_num_seqs: 1536
    max_num_batched_tokens: 2048
    compilation_config:
      cudagraph_capture_sizes: [4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
  plugin:
    attention: true
    fusion: true
    graphs: all
    last_layer: sampled
    # From `tokenrig bench kernels`.
    matmul:
      qkv: [[1, blaslt], [257, triton], [385, blaslt], [1025, triton]]
      out: [[1, cutlass], [65, blaslt], [129, cutlass], [257, blaslt], [385, triton], [513, cutlass], [1025, triton]]
      gate_up: [[1, cutlass], [17, blaslt], [65, triton], [129, blaslt], [385, triton]]
      down: [[1, cutlass], [65, blaslt], [129, cutlass], [257, blaslt], [385, triton], [513, blaslt], [769, triton]]
    schedule:
      step_tokens: [128, 256, 384, 512, 768, 1024, 1536, 2048]
offline:
  qps: 16
  engine:
    plugin:
      schedule: {defer_decodes: true}
server:
  qps: 15.5
interactive:
  qps: 10
