format_version: 1
extends: h200_x1_8b
description: h200_x1_8b with random FP8 weights in Llama-3.1-8B's shape. Needs no download.
model: llama3.1-8b
dataset: synthetic
rehearsal:
  fp8: true
