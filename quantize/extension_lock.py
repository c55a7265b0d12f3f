"""Quark compiles an extension on import, behind a lock file that PyTorch waits on for ever if its owner is killed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from harness.base.files import cache_folder


@contextmanager
def compiling(fallback: Path) -> Iterator[None]:
    """Holds a lock that ends with its process, so that any of PyTorch's found meanwhile is stale."""
    folder = cache_folder() / "quark"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "guard").touch()
    except OSError:  # a read-only home, as in some containers
        folder = fallback
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    # vLLM's ROCm image names nine architectures. Unset, Quark compiles only for the GPUs that are here.
    os.environ.pop("PYTORCH_ROCM_ARCH", None)
    with FileLock(folder / "guard"):
        for stale in folder.glob("*/lock"):
            stale.unlink()
        yield
