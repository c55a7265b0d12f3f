# MLPerf Inference v5.0, datacenter Llama-2-70B. From mlperf.conf and the submission checker in mlcommons/inference.
seeds:
  qsl_rng_seed: 6023615788873153749
  sample_index_rng_seed: 15036839855038426416
  schedule_rng_seed: 9933818062894767841
model: llama2-70b
benchmarks: [llama2-70b-99, llama2-70b-99.9, llama2-70b-interactive-99, llama2-70b-interactive-99.9]
layout: A
min_duration_ms: 600000
sample_count: 24576
max_new_tokens: 1024
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
  interactive: {ttft_ms: 450, tpot_ms: 40}
accuracy: {rouge1: 44.4312, rouge2: 22.0352, rougeL: 28.6162, tokens_per_sample: 294.45}
