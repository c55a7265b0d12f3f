#!/usr/bin/env bash
# Install tokenrig and the named extras into a virtual environment, creating it if need be.
# Usage: install.sh VENV [EXTRA,EXTRA...]
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$1
project="$root${2:+[$2]}"
python=${PYTHON:-python3}

"$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' || {
    echo "tokenrig needs Python 3.11 to 3.14, but $python is $("$python" -V). Try: make PYTHON=python3.12" >&2
    exit 2
}
echo "Installing ${2:-the base packages} into $venv (once; it can take a few minutes)" >&2

host_site=$("$python" -c '
import importlib.util, pathlib
spec = importlib.util.find_spec("vllm")
print(pathlib.Path(spec.origin).parents[1] if spec else "")')
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"

if [ -n "$host_site" ] && [[ $host_site != "$(cd "$venv" && pwd)"/* ]]; then
    # A GPU host or image has a matched vLLM and PyTorch: use them, and leave their versions alone.
    site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "import site; site.addsitedir('$host_site')" > "$site/host_packages.pth"
    "$venv/bin/pip" install --quiet --editable "$project"
else
    # pip fetches PyTorch because it obeys the host's pip configuration, which may name a CPU build.
    "$venv/bin/pip" install --quiet --no-compile --constraint "$root/constraints.txt" torch uv
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" \
        --constraint /dev/stdin --editable "$project" < "$root/constraints.txt"
fi
if [[ ${2:-} =~ quantize|test ]] && "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 14))'; then
    "$venv/bin/python" -m quantize.environment
fi
