"""Llama's decoder layer as fused kernels, on plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from harness.kernels.attention import Step, attend
from harness.kernels.linear import Linear
from harness.kernels.rowwise import add_norm, rope_and_cache


@dataclass(frozen=True)
class FusedLayer:
    attention_norm: torch.Tensor
    mlp_norm: torch.Tensor
    epsilon: float
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear
    angles: torch.Tensor
    k_scale: float
    v_scale: float

    def __call__(
        self,
        update: torch.Tensor | None,
        residual: torch.Tensor,
        attention: Callable[["FusedLayer", torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        """Add the last layer's `update` to `residual` in place, and return this layer's."""
        fp8 = self.qkv.weight.dtype
        x = add_norm(update, residual, self.attention_norm, self.epsilon, self.qkv.input_scale, fp8)
        x = self.out(attention(self, self.qkv(x)))
        x = add_norm(x, residual, self.mlp_norm, self.epsilon, self.gate_up.input_scale, fp8)
        return self.down(self.gate_up.swiglu(x, self.down.input_scale))

    def attend(self, qkv: torch.Tensor, positions: torch.Tensor, cache: torch.Tensor, step: Step) -> torch.Tensor:
        """From the QKV product to the output product's FP8 input."""
        rope_and_cache(qkv, positions, self.angles, step.slots, cache, self.k_scale, self.v_scale)
        out = qkv.new_empty((qkv.shape[0], self.out.weight.shape[1]), dtype=cache.dtype)
        score_scale = self.k_scale * self.angles.shape[1] ** -0.5
        attend(qkv, cache, step, out, score_scale, self.v_scale / self.out.input_scale)
        return out
