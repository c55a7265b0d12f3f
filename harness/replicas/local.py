"""Launch replicas as child processes on this host."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from harness.engines.registry import engine_kind
from harness.replicas import messages, placement
from harness.replicas.child import Child
from harness.replicas.messages import Address, ReplicaSpec
from harness.replicas.worker import WorkerSpec


class Replica(Protocol):
    """A launched replica, wherever it runs."""

    address: Address
    log_path: Path
    # None on this one.
    host: str | None

    def cause_of_death(self) -> str | None: ...

    def stop(self, grace_s: float = 0) -> None: ...


class LocalReplica(Child):
    host: str | None = None

    def __init__(self, spec: ReplicaSpec, address: Address, log_path: Path) -> None:
        self.address = address
        env = dict(spec.engine.env)
        if engine_kind(spec.engine.name).needs_checkpoint:
            env |= placement.visibility(spec.devices, {**os.environ, **env})
        super().__init__("harness.replicas.worker", messages.encode(WorkerSpec(spec, address)), log_path, env)


def launch(specs: Sequence[ReplicaSpec], log_paths: Sequence[Path], sockets: Path, into: list[Replica]) -> None:
    """Each goes `into` the list as it starts, so that the caller can stop it whatever happens next."""
    for index, (spec, log_path) in enumerate(zip(specs, log_paths, strict=True)):
        into.append(LocalReplica(spec, Address(f"ipc://{sockets}/replica-{index}"), log_path))
