"""A replica as a child process on this host."""

import os
from pathlib import Path

from harness.engines.registry import engine_kind
from harness.replicas import messages, placement
from harness.replicas.child import Child
from harness.replicas.messages import Address, ReplicaSpec


class LocalReplica(Child):
    host: str | None = None

    def __init__(
        self, spec: ReplicaSpec, address: Address, log_path: Path, defaults: dict[str, str]
    ) -> None:
        self.address = address
        kind = engine_kind(spec.engine.name)
        env = defaults | spec.engine.env
        env |= kind.hooks.cache_variables({**os.environ, **env})
        if kind.holds_gpus:
            env |= placement.visibility(spec.devices, {**os.environ, **env})
        super().__init__("harness.replicas.worker", messages.encode((spec, address)), log_path, env)
