# A rehearsal's config.json, beneath the benchmark's and the model's own values.
config:
  architectures: [LlamaForCausalLM]
  model_type: llama
  hidden_act: silu
  rms_norm_eps: 1.0e-5
  torch_dtype: bfloat16
  tie_word_embeddings: false
# Its quantization_config, with rehearsal.fp8: static FP8 as Quark exports it.
fp8:
  quant_method: quark
  exclude: [lm_head]
  layer_quant_config: {}
  layer_type_quant_config: {}
  global_quant_config:
    weight: &static {dtype: fp8_e4m3, is_dynamic: false, qscheme: per_tensor}
    input_tensors: *static
    output_tensors: null
    bias: null
  export: {kv_cache_group: [], pack_method: reorder}
