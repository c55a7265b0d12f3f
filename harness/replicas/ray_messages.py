"""What the supervisor gives the Ray driver's process, and what it hears back."""

import msgspec

from harness.replicas.messages import Address, Failed, ReplicaSpec


class DriverSpec(msgspec.Struct, kw_only=True):
    specs: list[ReplicaSpec]
    log_paths: list[str]
    supervisor: Address
    # The public half of the only key that replicas accept.
    client_key: bytes
    host_timeout_s: float


class Started(msgspec.Struct, tag=True):
    replica: int
    host: str
    endpoint: str
    server_key: bytes


class Ended(msgspec.Struct, tag=True):
    replica: int
    cause: str


decode_report = msgspec.msgpack.Decoder(Started | Ended | Failed).decode
