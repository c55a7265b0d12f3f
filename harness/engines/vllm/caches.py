"""Where the libraries beneath vLLM keep their compiled kernels."""

import os
from collections.abc import Mapping
from pathlib import Path

# Unless it is given a folder, vLLM begins a new Triton cache for each set of options. The other
# libraries use the temporary folder, which is removed with the replica.
_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "CUTE_DSL_CACHE_DIR": "cute_dsl",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash_attention",
    "QUACK_CACHE_DIR": "quack",
}
# Without it, a kernel that the warm-up misses would stall the test again after every start.
_SWITCHES = {"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}


def cache_variables(env: Mapping[str, str]) -> dict[str, str]:
    """What makes each cache last, less what `env`, the engine's whole environment, has set."""
    kernels = _cache_root(env) / "kernels"
    folders = {name: kernels / folder for name, folder in _FOLDERS.items()}
    if triton_home := env.get("TRITON_HOME"):
        folders["TRITON_CACHE_DIR"] = Path(triton_home, ".triton", "cache")
    variables = {**folders, **_SWITCHES}
    return {name: str(value) for name, value in variables.items() if name not in env}


def _cache_root(env: Mapping[str, str]) -> Path:
    """vLLM's own, which a user with a small or read-only home folder has already moved."""
    parent = env.get("XDG_CACHE_HOME") or "~/.cache"
    root = env.get("VLLM_CACHE_ROOT") or f"{parent}/vllm"
    # As vLLM does it. `Path.expanduser` would raise for a user who has no home folder.
    return Path(os.path.expanduser(root))  # noqa: PTH111
