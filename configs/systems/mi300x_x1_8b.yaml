format_version: 1
extends: mi300x_x1
description: Llama-3.1-8B FP8 on one MI300X. It has not yet run on that GPU.
benchmark: llama3.1-8b
model: checkpoints/llama3.1-8b-fp8
dataset: cnn_dailymail
# From `tokenrig plan --benchmark llama3.1-8b`. No result is published for this GPU, so the warm-up finds a rate.
offline:
  engine: {options: {max_num_seqs: 2048, max_num_batched_tokens: 16384}}
server:
  engine: {options: {max_num_seqs: 703, max_num_batched_tokens: 16384}}
interactive:
  engine: {options: {max_num_seqs: 189, max_num_batched_tokens: 8192}}
