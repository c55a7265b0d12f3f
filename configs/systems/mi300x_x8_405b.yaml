format_version: 1
extends: mi300x_x1
description: Llama-3.1-405B FP8 across eight MI300X. It has not yet run on them.
benchmark: llama3.1-405b
model: checkpoints/llama3.1-405b-fp8
dataset: long_context
# From `tokenrig plan --benchmark llama3.1-405b --gpus 8`. No result is published for this GPU, so the warm-up finds
# a rate.
engine:
  options: {tensor_parallel_size: 8}
offline:
  engine: {options: {max_num_seqs: 484, max_num_batched_tokens: 16384}}
server:
  engine: {options: {max_num_seqs: 61, max_num_batched_tokens: 16384}}
interactive:
  engine: {options: {max_num_seqs: 23, max_num_batched_tokens: 8192}}
