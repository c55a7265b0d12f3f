# MLPerf Inference v6.0. From mlperf.conf and the submission checker in mlcommons/inference.
seeds:
  qsl_rng_seed: 2465351861681999779
  sample_index_rng_seed: 14276810075590677512
  schedule_rng_seed: 3936089224930324775
layout: B
min_duration_ms: 600000
