# From mlperf.conf, the submission checker and language/llama2-70b in mlcommons/inference.
title: Llama-2-70B
loadgen_name: llama2-70b
folders: [llama2-70b-99, llama2-70b-99.9]
rounds:
  v4.1:
    limits: {server: {ttft_ms: 2000, tpot_ms: 200}}
  v5.0:
    folders: [llama2-70b-99, llama2-70b-99.9, llama2-70b-interactive-99, llama2-70b-interactive-99.9]
  v5.1: {}
  v6.0: {}
  v6.1:
    folders: [llama2-70b-99.9]
sample_count: 24576
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
  interactive: {ttft_ms: 450, tpot_ms: 40}
accuracy:
  scores: {rouge1: 44.4312, rouge2: 22.0352, rougeL: 28.6162}
  length: {metric: tokens_per_sample, reference: 294.45}
compliance: [TEST06]
eos_ids: [2]

run:
  scorer: openorca
  model: {hub_name: meta-llama/Llama-2-70b-chat-hf, shape: llama2-70b}
  vocabulary:
    name: Llama 2
    size: 32000
    bos_id: 1
    plain_ids: [3, 32000]
    pieces: {"▁[": 518, INST: 25580, "▁": 29871}
    tokenizer_sha256: 9e556afd44213b6bd1be2b850ebbbd98f5481437a8021afaf58ee7fb1818d347
  generation: {min_tokens_before_eos: 1, max_new_tokens: 1024}
  dataset:
    name: openorca
    title: OpenORCA
    calibration_name: calibration
    max_prompt_tokens: 1024
    # Two BOS and a bare space, which encoding the text again does not give.
    prompt_start: [1, 1]
    prompt_end: [29871]
    evaluation:
      file_name: open_orca_gpt4_tokenized_llama.sampled_24576.pkl.gz
      url: https://inference.mlcommons-storage.org/open_orca
      rows: 24576
      lengths_sha256: 4bcb7c5221285bad7a367f71e677d60382d42d48d692f2d8df72d11bd859ba33
      sha256: [b64e66e54b6267f79eb4f9ccec52d466bab3ac94747ed258c3b0f337ed166fab]
    calibration:
      file_name: open_orca_gpt4_tokenized_llama.calibration_1000.pkl.gz
      url: https://inference.mlcommons-storage.org/open_orca
      rows: 1000
      sha256: [8d3333d7d2e84ad6f74efa1e954281160827d7833709f510baab7e2193a8dc4a]
      content_sha256: 3568712888e4ae678796a15f5b9ad2453b41c1c7507dcbaa29ef9c9416dc5c24
  # Prompts: all rows; interpolating gives a mean of 222.6, against 222.3. Answers: 826 real ones in published TEST06
  # logs, scaled from their mean of 299.8 to the reference's over all rows. The two are uncorrelated.
  lengths:
    quantiles: [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85,
                0.9, 0.95, 0.97, 0.98, 0.99, 0.993, 1]
    prompt_tokens: [48, 73, 85, 94, 102, 109, 117, 124, 132, 141, 152, 167, 186, 207, 232, 266, 312, 390,
                    519, 614, 652, 687, 791, 837, 1021]
    answer_tokens:
      - [5, 69, 94, 123, 148, 164, 186, 209, 224, 243, 258, 285, 309, 330, 355, 380, 413, 463, 514, 625, 759,
         796, 957, 994, 1024]
