# From mlperf.conf and the submission checker in mlcommons/inference. Its logs are judged; it has no runner.
title: DeepSeek-R1
loadgen_name: deepseek-r1
folders: [deepseek-r1]
rounds:
  v5.1:
    limits: {server: {ttft_ms: 2000, tpot_ms: 80}}
  v6.0: {}
  v6.1: {}
sample_count: 4388
limits:
  server: {ttft_ms: 2000, tpot_ms: 80}
  interactive: {ttft_ms: 1500, tpot_ms: 15}
accuracy:
  # The checker's figure. The rules' table says 81.9132.
  scores: {exact_match: 81.3582}
  length: {metric: tokens_per_sample, reference: 3886.2274}
compliance: [TEST06]
eos_ids: [1]
