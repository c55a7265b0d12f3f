# MLPerf Inference v6.1. From mlperf.conf and the submission checker in mlcommons/inference.
seeds:
  qsl_rng_seed: 2085463073848966840
  sample_index_rng_seed: 2747215439041700203
  schedule_rng_seed: 16159082839903944936
layout: B
min_duration_ms: 600000
