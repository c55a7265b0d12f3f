# MLPerf Inference v6.1, datacenter Llama-2-70B. From mlperf.conf and the submission checker in mlcommons/inference.
seeds:
  qsl_rng_seed: 2085463073848966840
  sample_index_rng_seed: 2747215439041700203
  schedule_rng_seed: 16159082839903944936
model: llama2-70b
benchmarks: [llama2-70b-99.9]
layout: B
min_duration_ms: 600000
sample_count: 24576
max_new_tokens: 1024
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
  interactive: {ttft_ms: 450, tpot_ms: 40}
accuracy: {rouge1: 44.4312, rouge2: 22.0352, rougeL: 28.6162, tokens_per_sample: 294.45}
