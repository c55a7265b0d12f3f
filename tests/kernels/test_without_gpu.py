"""Triton chooses its interpreter, and vLLM its platform, once on import. So each group has its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.base.environment import set_library_defaults

CPU_VLLM = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


@pytest.mark.parametrize(
    ("checks", "environment"),
    [
        ("interpreted_checks.py", {"TRITON_INTERPRET": "1"}),
        ("compiled_checks.py", {"TRITON_INTERPRET": "0"}),
        ("../vllm_plugin/scheduler_checks.py", CPU_VLLM),
    ],
    ids=["interpreted", "compiled", "scheduler"],
)
def test_checks_pass(checks, environment):
    set_library_defaults()
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent / checks],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
