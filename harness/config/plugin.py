"""The `engine.plugin` section of a system file. `docs/performance.md` describes each key for users."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from harness.base.schema import Strict

CONFIG_KEY = "tokenrig"  # under vLLM's additional_config, which carries these to the model and scheduler

Product = Literal["qkv", "out", "gate_up", "down"]
Library = Literal["cutlass", "blaslt", "blaslt_precise", "triton"]
Count = Annotated[int, Field(ge=1)]
LibraryByRows = tuple[tuple[Count, Library], ...]


class ScheduleSettings(Strict):
    step_rows: tuple[Count, ...] = Field(default=(128, 256, 384, 512, 768, 1024, 1536, 2048), min_length=1)
    defer_decodes: bool = False
    max_prefill_delay_ms: float | None = Field(default=None, gt=0)
    headroom_tokens: int = Field(default=96, ge=0)


class PluginSettings(Strict):
    attention: bool = False
    fusion: bool = False
    graphs: Literal["decode", "all"] = "decode"
    matmul: dict[Product, LibraryByRows] = Field(default_factory=dict)
    schedule: ScheduleSettings | None = None

    @model_validator(mode="after")
    def _check_fused_layer(self) -> Self:
        for product, table in self.matmul.items():
            if any(first[0] >= second[0] for first, second in pairwise(table)):
                raise ValueError(f"the row counts of matmul.{product} must rise")
        if self.matmul and not self.fusion:
            raise ValueError("matmul chooses the products of the fused layer, so it needs fusion: true")
        if self.graphs == "all" and not self.fusion:
            raise ValueError("graphs is about the fused layer's launches, so it needs fusion: true")
        return self
