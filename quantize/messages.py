"""What the supervisor and its worker tell each other."""

from typing import Any, Literal

import msgspec


class Placement(msgspec.Struct, frozen=True):
    kind: Literal["gpu", "offload", "cpu"]
    # What the model computes in, which on a CPU may be wider than what it is stored in.
    dtype: str
    # The room for weights on each GPU, and in host memory.
    gpu_bytes: tuple[int, ...]
    host_bytes: int


class Passage(msgspec.Struct, frozen=True):
    ids: list[int]
    # The audit scores the tokens from this position on.
    scored_from: int


class QuantizeSpec(msgspec.Struct, frozen=True):
    source: str
    source_dtype: str
    out: str
    recipe: dict[str, Any]
    placement: Placement
    calibration: list[list[int]]
    passages: list[Passage]
    trust_remote_code: bool


class Status(msgspec.Struct, frozen=True):
    stage: str
    done: int = 0
    total: int = 0
    unit: str = ""
    finished: bool = False
    failure: str | None = None
    bad_input: bool = False


class Predictions(msgspec.Struct, frozen=True):
    """For each scored position. A log-probability that was not finite is None."""

    log_probabilities: list[float | None]
    top_ids: list[int]
    # Of the worker that made them, up to then: host memory and all GPUs together.
    peak_memory_bytes: int = 0
