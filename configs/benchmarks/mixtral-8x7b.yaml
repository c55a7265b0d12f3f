# From mlperf.conf and the submission checker in mlcommons/inference. Its logs are judged; it has no runner.
title: Mixtral-8x7B
loadgen_name: mixtral-8x7b
folders: [mixtral-8x7b]
rounds:
  v4.1:
    accuracy:
      scores: {rouge1: 45.4911, rouge2: 23.2829, rougeL: 30.3615, gsm8k: 73.78, mbxp: 60.12}
      length: {metric: tokens_per_sample, reference: 145.9}
  v5.0: {}
  v5.1: {}
  v6.0: {}
sample_count: 15000
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
accuracy:
  scores: {rouge1: 45.5989, rouge2: 23.3526, rougeL: 30.4608, gsm8k: 73.66, mbxp: 60.16}
  length: {metric: tokens_per_sample, reference: 144.84, upper_reference: 145.9}
compliance: [TEST06]
eos_ids: [2]
