# From mlperf.conf, the submission checker and language/llama3.1-8b in mlcommons/inference.
title: Llama-3.1-8B
loadgen_name: llama3_1-8b
folders: [llama3.1-8b]
rounds: {v5.1: {}, v6.0: {}, v6.1: {}}
sample_count: 13368
limits:
  server: {ttft_ms: 2000, tpot_ms: 100}
  interactive: {ttft_ms: 500, tpot_ms: 30}
accuracy:
  scores: {rouge1: 38.7792, rouge2: 15.9075, rougeL: 24.4957, rougeLsum: 35.793}
  length: {metric: gen_len, reference: 8167644}
compliance: [TEST06]
eos_ids: [128009, 128001, 128008]

run:
  scorer: cnn_dailymail
  model:
    hub_name: meta-llama/Llama-3.1-8B-Instruct
    shape: llama3.1-8b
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
  generation: {min_tokens_before_eos: 1, max_new_tokens: 128}
  dataset:
    name: cnn_dailymail
    title: CNN/DailyMail
    prompt_template: "Summarize the following news article in 128 tokens. Please output the summary only, without
      any other text.\n\nArticle:\n{input}\n\nSummary:"
    # The rules say 2,048, but the file has longer ones.
    max_prompt_tokens: 2540
    prompt_start: [128000]
    evaluation:
      file_name: cnn_eval.json
      url: https://inference.mlcommons-storage.org/llama3.1_8b/datasets
      rows: 13368
      md5: [c41c613c17794d117899fdcdeeadbe3c]
    calibration:
      file_name: cnn_dailymail_calibration.json
      url: https://inference.mlcommons-storage.org/llama3.1_8b/datasets
      rows: 1000
      md5: [706268fffad9bc1d93be9b29261116d7]
  # Prompts: all rows; interpolating gives a mean of 871.7, against 870.7. Published answers all reach the cap.
  lengths:
    quantiles: [0, 0.01, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8,
                0.85, 0.9, 0.95, 0.97, 0.99, 0.997, 1]
    prompt_tokens: [79, 237, 327, 391, 446, 497, 544, 594, 641, 688, 734, 784, 837, 898, 960, 1025, 1109, 1206,
                    1324, 1479, 1750, 1891, 2118, 2261, 2540]
    answer_tokens: [[128]]
