"""Real replica processes. A stand-in `vllm` package shows what the process looks like when the library loads."""

import pytest

from harness.base.errors import Fault
from harness.config.settings import TimeoutSettings
from harness.engines.protocol import EngineSpec, Request
from harness.replicas.messages import ReplicaSpec
from harness.replicas.pool import ReplicaPool

FAILING_VLLM = """
import os, sys
print("(Worker_TP1 pid=7) ERROR 12-01 10:00:00 [a.py:1] torch.OutOfMemoryError: HIP out of memory.")
try:
    raise OSError(f"torch loaded: {'torch' in sys.modules}, {os.environ['GPU_PINNED_MIN_XFER_SIZE']}")
except OSError as error:
    raise RuntimeError("The worker raised:\\nsee above.") from error
"""


@pytest.fixture
def start(tmp_path):
    pools = []

    def start(**fields):
        spec = ReplicaSpec(engine=EngineSpec(model=None, **fields), devices=(0,), bind_numa=True)
        pools.append(pool := ReplicaPool([spec], TimeoutSettings()))
        pool.start(tmp_path, lambda: None)
        return pool

    yield start
    for pool in pools:
        pool.close(gently=False)
        assert not pool.socket_folder.exists()


def test_vllm_loads_before_pytorch_and_a_failed_start_gives_every_cause(start, tmp_path):
    (tmp_path / "vllm.py").write_text(FAILING_VLLM)

    with pytest.raises(Fault) as fault:
        start(name="vllm", env={"PYTHONPATH": str(tmp_path)})

    assert "The worker raised: see above. Root cause: OSError: torch loaded: False, 4194304" in str(
        fault.value
    )
    assert str(fault.value).endswith("It logged: torch.OutOfMemoryError: HIP out of memory.")


def test_vllms_kernels_are_cached_where_the_system_puts_its_cache(start, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.delenv("TRITON_HOME", raising=False)
    (tmp_path / "vllm.py").write_text("import os; raise OSError(os.environ['TRITON_CACHE_DIR'])")

    with pytest.raises(Fault, match="/scratch/kernels/triton"):
        start(name="vllm", env={"PYTHONPATH": str(tmp_path), "VLLM_CACHE_ROOT": "/scratch"})


@pytest.mark.slow
def test_a_lost_request_is_named(start):
    pool = start(
        name="simulated",
        eos_ids=(2,),
        options={"answer_tokens": 4, "fault": {"kind": "lose", "after_samples": 0}},
    )

    def give_up_once_heard():
        if any(pool._oldest.values()):
            pool.timeouts = TimeoutSettings(startup_s=0.5, stall_s=0.5)

    with pytest.raises(Fault, match=r"stalled.*waited longest on sample 41 \(query 0\)"):
        pool.warm_up([Request(0, [1, 5], 4, qsl_index=41)], give_up_once_heard)
