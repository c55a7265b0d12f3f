"""The forward pass and the checks that our models share. vLLM's modules still load the weights."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import triton
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.logger import init_logger

from harness.base.causes import root_cause
from harness.base.errors import last_line
from harness.config.plugin import PluginSettings
from harness.kernels import self_check
from harness.kernels.attention import RotaryAttention, Step, cache_view, last_tokens
from harness.kernels.device import supported_gpu
from harness.kernels.gpt_oss_layer import GptOssLayer
from harness.kernels.llama_layer import LlamaLayer
from harness.kernels.reference import PagedBatch
from harness.kernels.rowwise import add_norm
from harness.vllm_plugin.arguments import CONFIG_KEY
from harness.vllm_plugin.parts import ATTENTION, FUSION, Part
from harness.vllm_plugin.step_check import StepCheck, Tokens


class FusedModel:
    """Goes before one of vLLM's models among a class's bases. That class says what a layer is."""

    model: Any

    def _start(self, vllm_config: Any) -> None:
        """Before the modules are built, so that an unfit GPU costs no memory."""
        self._fp8 = supported_gpu("engine.plugin's attention and fusion").fp8
        self._vllm_config = vllm_config
        self._settings = PluginSettings.model_validate(vllm_config.additional_config[CONFIG_KEY])
        self._errors_by_layout: dict[tuple[int, ...], dict[str, float]] = {}
        self.weights_check_s = 0.0
        self.step_check = StepCheck(self._settings, self._eager_pass)

    def _attention_of(self, layer: Any) -> Any:
        """vLLM's module of the projections, the rotary embedding and, as `attn`, the cache."""
        raise NotImplementedError

    def _fused_layer(self, layer: Any) -> LlamaLayer | GptOssLayer:
        raise NotImplementedError

    def _as_output_input(self, module: Any, attended: torch.Tensor) -> torch.Tensor:
        """The result of vLLM's attention, as the fused layer's output GEMM takes it."""
        raise NotImplementedError

    def _check_kernels(self, token_counts: Sequence[int]) -> Iterator[self_check.Result]:
        """The first layer's, against float64."""
        raise NotImplementedError

    def _check_weights(self) -> Iterator[self_check.Result]:
        """The first layer's reading of them, against vLLM's own modules."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tokens = Tokens(input_ids, inputs_embeds)
        if get_forward_context().attn_metadata:
            self.checked_errors()
            self.step_check.note_eager_step(tokens)
        elif self._settings.fusion:
            # vLLM is measuring memory and has no cache yet, so this comes before the self-check.
            with _compiling(FUSION):
                return self._hidden_states(tokens, positions, self._settings.skips_unsampled)
        return self._hidden_states(tokens, positions, self._settings.skips_unsampled)

    def compute_logits(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.step_check.compare(hidden_states)
        return super().compute_logits(hidden_states, *args, **kwargs)  # type: ignore[misc]

    def _eager_pass(
        self,
        tokens: Tokens,
        positions: torch.Tensor,
        steps: Mapping[str, Step],
        skips_unsampled: bool,
    ) -> torch.Tensor:
        slots = {name: step.slots for name, step in steps.items()}
        with set_forward_context(steps, self._vllm_config, slot_mapping=slots):
            return self._hidden_states(tokens, positions, skips_unsampled)

    def _hidden_states(
        self, tokens: Tokens, positions: torch.Tensor, skips_unsampled: bool
    ) -> torch.Tensor:
        if not self._settings.fusion:
            return super().forward(tokens.ids, positions, None, tokens.embeddings)  # type: ignore[misc]
        if tokens.embeddings is None:
            residual = self.model.embed_input_ids(tokens.ids)
        else:
            residual = tokens.embeddings.clone()
        steps = get_forward_context().attn_metadata
        update = None
        sampled = None
        for fused, layer in zip(self._fused, self.model.layers, strict=True):
            module = self._attention_of(layer)
            qkv = fused.before_attention(update, residual)
            if not self._settings.attention:
                attended = self._as_output_input(module, _stock_attention(module, positions, qkv))
            elif not steps:
                attended = qkv.new_zeros((len(qkv), module.q_size), dtype=fused.out.weight.dtype)
            else:
                cache = cache_view(module.attn.kv_cache, self._fp8)
                step = steps[module.attn.layer_name]
                fresh = fused.attention.write_cache(qkv, positions, step.slots, cache)
                # Past the last layer's K and V, nothing reads a sequence's tokens but its last.
                if skips_unsampled and fused is self._fused[-1] and len(step.lengths) < len(qkv):
                    sampled, step = last_tokens(step)
                    qkv = qkv[sampled]
                    residual = residual[sampled]
                attended = fused.attend(qkv, cache, fresh, step)
            update = fused.after_attention(attended, residual)
        norm = self.model.norm
        hidden = add_norm(update, residual, norm.weight, norm.variance_epsilon, 1.0, residual.dtype)
        if sampled is None:
            return hidden
        # NaN makes any use of the other tokens show. The spare last row takes a graph's padding.
        every_token = hidden.new_full((len(positions) + 1, hidden.shape[1]), torch.nan)
        return every_token.index_put_((sampled,), hidden)[:-1]

    @functools.cached_property
    def _fused(self) -> list[Any]:
        """Scales are final only after loading. vLLM's first call is its memory profile, in no graph."""
        with FUSION.using_vllm():
            return [self._fused_layer(layer) for layer in self.model.layers]

    def _rotary_attention(self, layer: Any) -> RotaryAttention:
        module = self._attention_of(layer)
        return RotaryAttention(
            angles=module.rotary_emb.cos_sin_cache,
            k_scale=float(module.attn._k_scale),
            v_scale=float(module.attn._v_scale),
            window=module.attn.sliding_window,
            sinks=getattr(module, "sinks", None),
        )

    def checked_errors(self) -> dict[str, float]:
        """Runs the self-check, once. vLLM runs each step before it captures it, so no graph holds this."""
        layout = self._attention_of(self.model.layers[0]).attn.kv_cache.stride()
        if layout not in self._errors_by_layout:
            errors = self._self_check()
            self._errors_by_layout[layout] = errors
            init_logger("vllm.tokenrig").info(
                "tokenrig's kernels passed their self-check: %s", errors
            )
        return self._errors_by_layout[layout]

    def _self_check(self) -> dict[str, float]:
        errors: dict[str, float] = {}
        if self._settings.attention:
            by_window = {
                self._attention_of(layer).attn.sliding_window: layer for layer in self.model.layers
            }
            for layer in by_window.values():
                errors |= _passed(ATTENTION, self._check_attention(layer))
        if self._settings.fusion:
            errors |= _passed(FUSION, self._check_kernels(self._token_counts()))
            started_s = time.monotonic()
            errors |= _passed(FUSION, self._check_weights())
            self.weights_check_s += time.monotonic() - started_s
        return errors

    def _token_counts(self) -> list[int]:
        """Each that has a graph, or at which a GEMM changes its library."""
        counts = {1, *(self._vllm_config.compilation_config.cudagraph_capture_sizes or ())}
        for table in self._settings.matmul.values():
            counts.update(tokens for tokens, _ in table)
        limit = self._vllm_config.scheduler_config.max_num_batched_tokens
        return [count for count in counts if count <= limit]

    def _check_attention(self, layer: Any) -> Iterator[self_check.Result]:
        stock = self._attention_of(layer).attn
        ours = self._rotary_attention(layer)

        def write(qkv: torch.Tensor, batch: PagedBatch) -> torch.Tensor | None:
            if self._settings.fusion:
                return ours.write_cache(qkv, batch.positions, batch.step.slots, batch.cache)
            heads = qkv.unflatten(1, (-1, stock.head_size))
            k, v = heads[:, stock.num_heads :].chunk(2, dim=1)
            cache = batch.cache.view(torch.uint8)
            stock.impl.do_kv_cache_update(stock, k, v, cache, batch.step.slots)
            return None

        dtype = self._vllm_config.model_config.dtype
        yield from self_check.check_attention(
            stock.kv_cache.view(self._fp8),
            stock.num_heads,
            dtype,
            write,
            ours,
            rotates=self._settings.fusion,
            out_dtype=self._fused[0].out.weight.dtype if self._settings.fusion else dtype,
        )


@contextlib.contextmanager
def _compiling(part: Part) -> Iterator[None]:
    """A kernel's first launch compiles it, which a later Triton may refuse."""
    try:
        yield
    except (triton.TritonError, ImportError) as error:
        # Triton wraps the cause once for each function that called it, and puts source code first.
        cause = last_line(str(root_cause(error)))
        problem = f"Triton {triton.__version__} cannot run its kernels ({cause})"
        raise part.failure(problem) from error


def _passed(part: Part, results: Iterable[self_check.Result]) -> dict[str, float]:
    """Each error by its name, unless one is more than rounding explains."""
    with part.using_vllm(), _compiling(part):
        results = list(results)
    wrong = [str(result) for result in results if not result.passed]
    if wrong:
        raise part.failure("; ".join(wrong))
    return {result.name: round(result.error, 5) for result in results}


def _stock_attention(module: Any, positions: torch.Tensor, qkv: torch.Tensor) -> torch.Tensor:
    q, k, v = qkv.split([module.q_size, module.kv_size, module.kv_size], dim=-1)
    q, k = module.rotary_emb(positions, q, k)
    return module.attn(q, k, v)
