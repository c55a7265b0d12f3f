format_version: 1
description: Llama-3.1-8B FP8 on one H200, with tokenrig's kernels and schedule.
benchmark: llama3.1-8b
model: checkpoints/llama3.1-8b-fp8
dataset: cnn_dailymail
engine:
  name: vllm
  options:
    kv_cache_dtype: fp8
    max_num_seqs: 768
  plugin:
    attention: true
    fusion: true
    graphs: all
    last_layer: sampled
    matmul:
      qkv: [[1, blaslt], [1537, triton]]
      out: [[1, blaslt], [385, triton], [513, blaslt], [769, triton], [1025, blaslt], [1537, triton]]
      gate_up: [[1, blaslt], [65, triton]]
      down: [[1, blaslt], [385, triton], [513, blaslt], [769, triton], [1025, blaslt], [1537, triton]]
    schedule:
      step_tokens: [128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096]
offline:
  qps: 75
  engine:
    plugin:
      schedule: {defer_decodes: true}
# Both rates held for 600 s in a rehearsal on random weights. `tokenrig search` finds your card's.
server:
  qps: 65
interactive:
  qps: 58.5
