"""The `vllm.general_plugins` entry point. Every process of every vLLM on the host calls it, so it imports nothing."""

import os

SWITCH = "TOKENRIG_PLUGIN"


def register() -> None:
    if os.environ.get(SWITCH, "").lower() in ("1", "true"):
        # Importing it is what registers it, once.
        import harness.vllm_plugin.configure  # noqa: F401
