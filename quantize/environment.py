"""An environment of Quark's own, layered on this one so that both use one PyTorch. Make it by running this module.

Quark's metadata refuses Python 3.14, which vLLM's images have, and their ROCm build of PyTorch exists for no other
Python there. Quark is pure Python and runs on 3.14. Kept apart, it also leaves alone the older Quark that vLLM pins.
"""

import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from harness.base.errors import InputError

REQUIREMENTS = ("amd-quark==0.13", "accelerate>=1", "ninja")
_FOLDER = Path(sys.prefix, "tokenrig-quark")
_PACKAGES = sysconfig.get_path("purelib", "venv", {"base": str(_FOLDER)})


def find_quark() -> None:
    """Puts Quark's environment, if there is one, first on the path of this process and its children."""
    if _FOLDER.is_dir() and _PACKAGES not in sys.path:
        sys.path.insert(0, _PACKAGES)
        for name, first in [("PYTHONPATH", _PACKAGES), ("PATH", str(_FOLDER / "bin"))]:
            os.environ[name] = os.pathsep.join(filter(None, [first, os.environ.get(name)]))
    if not all(map(importlib.util.find_spec, ("quark", "accelerate"))):
        raise InputError(f"Quantizing needs Quark, which is not installed. Run: {sys.executable} -m {__name__}")


def _install() -> int:
    venv.create(_FOLDER, symlinks=True, with_pip=True)
    below = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages())
    Path(_PACKAGES, "below.pth").write_text(below)
    pip = [str(_FOLDER / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    return subprocess.run([*pip, "--ignore-requires-python", *REQUIREMENTS], check=False).returncode


if __name__ == "__main__":
    sys.exit(_install())
