# Activation-aware 4-bit weights, for GPUs with little memory.
format_version: 1
weights: int4
awq: true
# AWQ holds every calibration token's activations at once, and tries 20 scalings of each layer on them.
samples: 128
length: 512
expected_perplexity_ratio: 1.25
onnx: [cpu]
