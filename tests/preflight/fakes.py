"""Checkpoints that have real headers and next to no weights."""

import json
import math
import struct

BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1}
LINEAR = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
STATIC_FP8 = {"dtype": "fp8_e4m3", "is_dynamic": False, "qscheme": "per_tensor"}
QUARK = {
    "quant_method": "quark",
    "exclude": ["lm_head"],
    "global_quant_config": {"weight": STATIC_FP8, "input_tensors": STATIC_FP8},
}


def scale(value=0.5):
    return ("F32", [], struct.pack("<f", value))


def llama_tensors(fp8, layers=2, width=32):
    tensors = {"model.embed_tokens.weight": ("F16", [8, width], None)}
    for layer in range(layers):
        for name in LINEAR:
            prefix = f"model.layers.{layer}.{name}"
            tensors[f"{prefix}.weight"] = ("F8_E4M3" if fp8 else "F16", [width, width], None)
            if fp8:
                tensors |= {f"{prefix}.weight_scale": scale(), f"{prefix}.input_scale": scale()}
            if fp8 and name[-6:] in ("k_proj", "v_proj"):
                tensors[f"{prefix}.output_scale"] = scale()
    return tensors


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        content = content or bytes(math.prod(shape) * BYTES[dtype])
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_checkpoint(folder, tensors, quantization=None, **config):
    """Two shards and their index. It has no tokenizer, and counts as having Llama 2's."""
    folder.mkdir()
    config = {"model_type": "llama", "vocab_size": 32000, "num_hidden_layers": 2, "eos_token_id": 2, **config}
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    weight_map = {name: f"model-0000{1 + ('.1.' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(weight_map.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in tensors if weight_map[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
