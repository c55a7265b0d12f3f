from pathlib import Path

import pytest

from tests.kernels.apart import assert_pass_apart

CPU_VLLM = {
    "TRITON_INTERPRET": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    # Even an eager engine would compile the function with which vLLM ranks a token.
    "TORCHDYNAMO_DISABLE": "1",
}


# Each check has the usual time limit, in the process that runs it.
@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_checks_pass(vllm_installed):
    # The model's engines are forked, so they come before any engine has started in the process itself.
    assert_pass_apart(
        [
            Path(__file__).with_name(f"{part}_checks.py")
            for part in ("model", "gpt_oss", "compiling", "scheduler", "stock_graph")
        ],
        CPU_VLLM,
    )
