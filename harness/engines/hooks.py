"""What the preflight asks an engine before anything loads. An engine overrides what it must."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.base.findings import Finding
from harness.data.checkpoint import Checkpoint
from harness.data.quantization import Quantization
from harness.data.weights import Tensor
from harness.engines.protocol import EngineSpec


@dataclass(frozen=True)
class MemoryClaim:
    """What one replica takes of each of its GPUs."""

    # Of the GPU's whole memory. With 0, only the weights are counted.
    share: float = 0
    # Whether the engine makes do with less than its share when less is free.
    is_cap: bool = False
    # False where the engine quantizes or offloads weights, so that their files' size is no guide.
    holds_weights_as_stored: bool = True
    # Among the replica's GPUs, of all weights but the experts.
    copies: int = 1


class EngineHooks:
    """Each hook is quick, and imports no heavy library."""

    def check(
        self, spec: EngineSpec, checkpoint: Checkpoint | None, tensors: Mapping[str, Tensor] | None
    ) -> list[Finding]:
        """What is amiss with the settings, alone or for this checkpoint. An error refuses the run.

        A dry run or `doctor` may have no checkpoint. Random or damaged weights have no tensors.
        """
        return []

    def gpus_per_replica(self, options: Mapping[str, Any]) -> int:
        return 1

    def inherited_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """The shell's variables that the engine will read, but for those that `env` sets."""
        return {}

    def cache_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """What to add to the replica's environment, so that what it compiles outlasts it."""
        return {}

    def ignored_variables(self, names: Iterable[str]) -> list[Finding]:
        """A finding for each name under `engine.env` that is known to do nothing."""
        return []

    def uses_gpus(self, spec: EngineSpec) -> bool:
        """Whether these settings put the model on a GPU of the replica's host."""
        return "cuda" in (spec.options.get("device"), spec.options.get("provider"))

    def memory_claim(self, spec: EngineSpec, quantization: Quantization) -> MemoryClaim:
        return MemoryClaim()

    def why_cannot_share_gpu(self, spec: EngineSpec, replica_count: int) -> str | None:
        """The reason and the remedy, if that many replicas would not fit on one GPU."""
        return None

    def check_format(self, quantization: Quantization, gpu_name: str, gfx: int) -> list[Finding]:
        """Checkpoints that run on this GPU, but slowly. `gfx` is AMD's architecture, or else 0."""
        return []
