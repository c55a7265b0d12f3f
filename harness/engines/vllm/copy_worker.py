"""What each process of a data-parallel replica needs from us. It imports vLLM, so import it late.

Importing it keeps vLLM's meeting points on loopback. A worker does so before it opens any.
"""

import socket
from typing import Any

from torch.distributed import TCPStore
from vllm.distributed import utils as vllm_distributed

from harness.engines.vllm.compiling import Compilation, take_compilations, watch_compiling
from harness.engines.vllm.description import describe_worker


class WorkerCalls:
    """vLLM mixes this into its workers. It sends an engine core a method's name, and no function."""

    def tokenrig_describe(self) -> dict[str, Any]:
        return describe_worker(self)

    def tokenrig_watch_compiling(self) -> None:
        watch_compiling(self)

    def tokenrig_take_compilations(self) -> list[Compilation]:
        return take_compilations(self)


def _store_on_its_own_address(host_name: str, port: int, *others: Any, **options: Any) -> TCPStore:
    """Left to itself, PyTorch's store listens on every interface, and asks no one for a password."""
    if options.get("is_master") and "master_listen_fd" not in options:
        listener = socket.create_server((host_name, port))
        _, port = listener.getsockname()
        options["master_listen_fd"] = listener.detach()
    return TCPStore(host_name, port, *others, **options)


vllm_distributed.TCPStore = _store_on_its_own_address
