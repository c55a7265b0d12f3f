# MLPerf Inference v4.1, datacenter Llama-2-70B. From mlperf.conf and the submission checker in mlcommons/inference.
seeds:
  qsl_rng_seed: 3066443479025735752
  sample_index_rng_seed: 10688027786191513374
  schedule_rng_seed: 14962580496156340209
model: llama2-70b
benchmarks: [llama2-70b-99, llama2-70b-99.9]
layout: A
measurement_files: [user.conf, README.md, mlperf.conf]
min_duration_ms: 600000
sample_count: 24576
max_new_tokens: 1024
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
accuracy: {rouge1: 44.4312, rouge2: 22.0352, rougeL: 28.6162, tokens_per_sample: 294.45}
