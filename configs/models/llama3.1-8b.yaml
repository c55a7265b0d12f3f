# The shape of meta-llama/Llama-3.1-8B-Instruct, under the names of a Hugging Face config.json.
hidden_size: 4096
intermediate_size: 14336
num_hidden_layers: 32
num_attention_heads: 32
num_key_value_heads: 8
vocab_size: 128256
max_position_embeddings: 131072
