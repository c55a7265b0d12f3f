import os
from pathlib import Path


def with_gpu(behaviour):
    """Variables that give a simulated replica a GPU, as the stand-in for NVML plays it."""
    fake = Path(__file__).parent / "fake_nvml"
    path = os.pathsep.join(filter(None, [str(fake), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "FAKE_NVML": behaviour, "TOKENRIG_GPU_ADDRESSES": "0000:01:00.0"}
