"""How long one engine step takes. The simulated engine is paced by this."""

from pydantic import Field

from harness.schema import Strict


class StepCost(Strict):
    overhead_ms: float = Field(default=0, ge=0)
    weight_read_ms: float = Field(default=0, ge=0)
    compute_us_per_token: float = Field(default=0, ge=0)
    kv_read_us_per_token: float = Field(default=0, ge=0)

    def step_s(self, new_tokens: float, context_tokens: float) -> float:
        """The linear layers wait for the weights or for arithmetic; attention then reads each context."""
        linear_s = max(self.weight_read_ms / 1e3, new_tokens * self.compute_us_per_token / 1e6)
        return self.overhead_ms / 1e3 + linear_s + context_tokens * self.kv_read_us_per_token / 1e6
