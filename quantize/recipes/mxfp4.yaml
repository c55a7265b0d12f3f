# AMD's MLPerf recipe for the MI355X, which multiplies in 4 bits. Other GPUs only emulate it.
format_version: 1
weights: mxfp4
activations: mxfp4
kv_cache: fp8
gptq: true
samples: 1000
expected_perplexity_ratio: 1.25
