# Plain rounding to 4 bits: quick, needs no calibration, and shows what AWQ gains.
format_version: 1
weights: int4
expected_perplexity_ratio: 1.4
onnx: [cpu]
