# The shape of meta-llama/Llama-3.1-405B-Instruct, under the names of a Hugging Face config.json.
hidden_size: 16384
intermediate_size: 53248
num_hidden_layers: 126
num_attention_heads: 128
num_key_value_heads: 8
vocab_size: 128256
max_position_embeddings: 131072
