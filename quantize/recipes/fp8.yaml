# AMD's MLPerf recipe.
format_version: 1
weights: fp8
activations: fp8
kv_cache: fp8
# On ROCm, vLLM pads the weights' rows for speed under this name, and never under `quark`.
quant_method: fp8
samples: 1000
expected_perplexity_ratio: 1.05
