format_version: 1
extends: h200_x1
description: Llama-2-70B FP8 on one H200, with tokenrig's kernels and schedule. docs/performance.md says what is measured.
engine:
  options:
    max_num_seqs: 1536
    max_num_batched_tokens: 2048
    compilation_config:
      cudagraph_capture_sizes: [4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
  plugin:
    attention: true
    fusion: true
    schedule:
      step_rows: [128, 256, 384, 512, 768, 1024, 1536, 2048]
offline:
  qps: 14
  engine:
    plugin:
      schedule: {defer_decodes: true}
server:
  engine:
    plugin:
      schedule: {max_prefill_delay_ms: 1000}
interactive:
  engine:
    plugin:
      schedule: null
