"""Variables that keep libraries from phoning home or listening beyond this host."""

import os
import sys

_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    # Without an address, vLLM looks for one by opening a socket towards a public DNS server.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def keep_libraries_private() -> None:
    """Call before importing any of them. Children inherit the result, and the user's own values win."""
    for name, value in _PRIVATE.items():
        os.environ.setdefault(name, value)
