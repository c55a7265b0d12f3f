"""A real `vllm serve` on loopback, set up as the demo_vllm system is but with vLLM's own defaults for the rest."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys

from harness.config.layers import Choices, resolve
from tests.support import need, wait_until


@contextlib.contextmanager
def vllm_server(model, log_path):
    """Yields its URL."""
    need("vllm")
    engine = resolve(Choices("demo_vllm"), "offline").engine
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--served-model-name=served"]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=2048"]
    command += [f"--{name}" if value is True else f"--{name}={value}" for name, value in engine.options.items()]
    with log_path.open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | engine.env, process_group=0)

    def is_up():
        assert server.poll() is None, log_path.read_text()[-3000:]
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
            client.request("GET", "/health")
            return client.getresponse().status == 200

    try:
        wait_until(is_up, 500)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
