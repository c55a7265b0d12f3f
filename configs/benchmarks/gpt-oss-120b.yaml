# From mlperf.conf and the submission checker in mlcommons/inference. Its logs are judged; it has no runner.
title: gpt-oss-120b
loadgen_name: gpt-oss-120b
folders: [gpt-oss-120b]
rounds: {v6.0: {}, v6.1: {}}
sample_count: 6396
accuracy_sample_count: 4395
limits:
  server: {ttft_ms: 3000, tpot_ms: 80}
  # LoadGen's and the checker's TPOT. The rules' table says 20.
  interactive: {ttft_ms: 2000, tpot_ms: 15}
accuracy:
  scores: {exact_match: 83.13}
  length: {metric: tokens_per_sample, upper_reference: 9999}
compliance: [TEST07, TEST09]
