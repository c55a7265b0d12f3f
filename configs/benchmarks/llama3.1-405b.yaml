# From mlperf.conf, the submission checker and language/llama3.1-405b in mlcommons/inference.
title: Llama-3.1-405B
loadgen_name: llama3_1-405b
folders: [llama3.1-405b]
rounds:
  v5.0:
    limits: {server: {ttft_ms: 6000, tpot_ms: 175}}
  v5.1: {}
  v6.0: {}
sample_count: 8313
limits:
  server: {ttft_ms: 6000, tpot_ms: 175}
  interactive: {ttft_ms: 4500, tpot_ms: 80}
accuracy:
  scores: {rougeL: 21.6666, exact_match: 90.1335}
  length: {metric: tokens_per_sample, reference: 684.68}
compliance: [TEST06]
eos_ids: [128009, 128001, 128008]

run:
  scorer: long_context
  model:
    hub_name: meta-llama/Llama-3.1-405B-Instruct
    shape: llama3.1-405b
    config:
      rope_theta: 500000.0
      rope_scaling:
        {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
         original_max_position_embeddings: 8192}
  vocabulary:
    name: Llama 3
    size: 128256
    bos_id: 128000
    plain_ids: [0, 128000]
    pieces: {"Ġthe": 279, "Ġworld": 1917, Hello: 9906}
  # The rules say 2 to 20,000. The reference and accepted submissions stop at 2,000, which no answer reaches.
  generation: {min_tokens_before_eos: 2, max_new_tokens: 2000}
  dataset:
    name: long_context
    title: long-context
    columns: {reference: gt_output, metric: metric}
    max_prompt_tokens: 20000
    prompt_start: [128000]
    evaluation:
      file_name: mlperf_llama3.1_405b_dataset_8313_processed_fp16_eval.pkl
      url: https://inference.mlcommons-storage.org/llama3.1_405b
      rows: 8313
      md5: [25d9f2085bbcacb07554cd7f4af303c9]
    calibration:
      file_name: mlperf_llama3.1_405b_calibration_dataset_512_processed_fp16_eval.pkl
      url: https://inference.mlcommons-storage.org/llama3.1_405b
      rows: 512
      md5: [c5f0b704fc4a94129a7ff2cd2c248932]
  # All rows, with the reference model's answers, which are shorter where prompts are long (r = -0.15).
  # Interpolating gives means of 9,434 and 684.7, against 9,429 and 684.7.
  lengths:
    quantiles: [0, 0.01, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8,
                0.85, 0.9, 0.95, 0.97, 0.99, 0.997, 1]
    prompt_tokens: [476, 1598, 2783, 3678, 4366, 5122, 5996, 6999, 7964, 8803, 9479, 10112, 10477, 11038, 11373,
                    11731, 12281, 12757, 13366, 14156, 15831, 17185, 18956, 19636, 19988]
    answer_tokens:
      - [3, 386, 503, 566, 599, 626, 647, 669, 688, 705, 724, 743, 765, 786, 808, 833, 865, 896, 929, 977, 1045,
         1081, 1168, 1216, 1318]
      - [3, 205, 218, 424, 443, 636, 675, 705, 729, 754, 775, 794, 816, 835, 847, 859, 880, 910, 950, 999, 1065,
         1108, 1193, 1318, 1431]
      - [3, 191, 205, 210, 213, 217, 223, 409, 419, 425, 431, 641, 736, 777, 801, 825, 839, 850, 861, 913, 1014,
         1064, 1151, 1216, 1487]
      - [3, 177, 207, 213, 217, 244, 414, 425, 434, 650, 706, 750, 778, 802, 828, 846, 860, 893, 930, 993, 1060,
         1116, 1206, 1330, 1830]
