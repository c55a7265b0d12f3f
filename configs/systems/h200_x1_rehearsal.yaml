format_version: 1
extends: h200_x1
description: Llama-2-70B's shape with random FP8 weights on one H200. Needs no download.
model: llama2-70b
dataset: synthetic
rehearsal:
  fp8: true
