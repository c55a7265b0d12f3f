format_version: 1
description: gpt-oss-120b as released, with MXFP4 experts, on one H200, with tokenrig's kernels and schedule. Only its rehearsal has run.
benchmark: gpt-oss-120b
model: openai/gpt-oss-120b
dataset: gpt_oss
engine:
  name: vllm
  options:
    # Twice the sequences of a 16-bit cache. The checkpoint has no scales for it; AMD's accepted runs have none either.
    kv_cache_dtype: fp8
    block_size: 64
    max_num_seqs: 768
    compilation_config:
      cudagraph_capture_sizes: [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512]
  plugin:
    attention: true
    fusion: true
    graphs: all
    last_layer: sampled
    schedule:
      # The largest gives an expert 112 tokens on average, so nearly all fit one tile of 128.
      step_tokens: [256, 512, 640, 768, 1024, 1536, 2048, 2560, 3072, 3584]
      headroom_tokens: 256
# A rehearsal on random weights held about this rate while its cache was full.
offline:
  qps: 5.6
# This rate held for 600 s in such a rehearsal. A trained router may cost more, and
# `tokenrig search` finds your card's.
server:
  qps: 4.4
# No result is published for this GPU, so the warm-up finds a rate.
interactive:
  engine:
    options: {max_num_seqs: 32}
    plugin:
      schedule: {step_tokens: [128, 256, 512, 1024, 2048]}
