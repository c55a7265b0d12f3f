# AMD's MLPerf recipe for Llama-2-70B.
format_version: 1
weights: fp8
activations: fp8
kv_cache: fp8
samples: 1000
length: 1024
expected_perplexity_ratio: 1.05
