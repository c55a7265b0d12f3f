"""vLLM's Llama with our forward pass. Its modules still load the weights, under the same names."""

# mypy: allow-subclassing-any

import functools
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.llama import LlamaForCausalLM

from harness.base.errors import InputError
from harness.config.plugin import CONFIG_KEY, PluginSettings, Product
from harness.kernels.fp8 import quantize
from harness.kernels.layer import FusedLayer
from harness.kernels.linear import Linear
from harness.kernels.rowwise import add_norm


class FusedLlamaForCausalLM(LlamaForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._settings = PluginSettings.model_validate(vllm_config.additional_config[CONFIG_KEY])
        self._dtype = vllm_config.model_config.dtype
        self._fused: list[FusedLayer] = []

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # Scales are final only after loading. vLLM's first call is its memory profile, outside any graph.
        self._fused = self._fused or [self._fuse(layer) for layer in self.model.layers]
        residual = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds.clone()
        attention = _our_attention if self._settings.attention else _stock_attention
        update = None
        for fused, layer in zip(self._fused, self.model.layers, strict=True):
            update = fused(update, residual, functools.partial(attention, layer.self_attn, positions))
        norm = self.model.norm
        return add_norm(update, residual, norm.weight, norm.variance_epsilon, 1.0, residual.dtype)

    def _fuse(self, layer: Any) -> FusedLayer:
        attention = layer.self_attn
        return FusedLayer(
            attention_norm=layer.input_layernorm.weight.data,
            mlp_norm=layer.post_attention_layernorm.weight.data,
            epsilon=layer.input_layernorm.variance_epsilon,
            qkv=self._linear(attention.qkv_proj, "qkv"),
            out=self._linear(attention.o_proj, "out"),
            gate_up=self._linear(layer.mlp.gate_up_proj, "gate_up"),
            down=self._linear(layer.mlp.down_proj, "down"),
            angles=attention.rotary_emb.cos_sin_cache,
            k_scale=float(attention.attn._k_scale),
            v_scale=float(attention.attn._v_scale),
        )

    def _linear(self, module: Any, product: Product) -> Linear:
        weight = module.weight.data.t()
        scales = [getattr(module, name, None) for name in ("weight_scale", "input_scale")]
        static = [float(scale) for scale in scales if scale is not None and scale.numel() == 1]
        fp8 = weight.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
        if not (fp8 and len(static) == 2 and weight.is_contiguous() and module.bias is None):
            raise InputError(
                f"engine.plugin.fusion needs unpadded FP8 weights with one static weight scale, one input "
                f"scale and no bias; {module.prefix} is not like that. Set engine.plugin.fusion to false."
            )
        return Linear(weight, static[0], static[1], self._dtype, self._settings.matmul.get(product, ()))


def _our_attention(module: Any, positions: torch.Tensor, fused: FusedLayer, qkv: torch.Tensor) -> torch.Tensor:
    steps = get_forward_context().attn_metadata
    fp8 = fused.out.weight.dtype
    if steps is None:  # vLLM is measuring memory, and has no cache yet
        return qkv.new_zeros((qkv.shape[0], module.q_size), dtype=fp8)
    return fused.attend(qkv, positions, module.attn.kv_cache.view(fp8), steps[module.attn.layer_name])


def _stock_attention(module: Any, positions: torch.Tensor, fused: FusedLayer, qkv: torch.Tensor) -> torch.Tensor:
    q, k, v = qkv.split([module.q_size, module.kv_size, module.kv_size], dim=-1)
    q, k = module.rotary_emb(positions, q, k)
    return quantize(module.attn(q, k, v), fused.out.input_scale, fused.out.weight.dtype)
