format_version: 1
extends: h200_x1_tuned
description: h200_x1_tuned with random FP8 weights in Llama-2-70B's shape. Needs no download.
model: llama2-70b
dataset: synthetic
rehearsal:
  fp8: true
