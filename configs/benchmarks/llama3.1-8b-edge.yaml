# From mlperf.conf and the submission checker in mlcommons/inference. Its logs are judged; it has no runner.
title: Llama-3.1-8B (edge)
loadgen_name: llama3_1-8b-edge
folders: [llama3.1-8b-edge]
rounds: {v5.1: {}, v6.0: {}, v6.1: {}}
system_type: edge
sample_count: 5000
limits: {}
accuracy:
  scores: {rouge1: 39.06, rouge2: 16.1147, rougeL: 24.6375, rougeLsum: 36.124}
  length: {metric: gen_len, reference: 3051113}
compliance: []
eos_ids: [128009, 128001, 128008]
