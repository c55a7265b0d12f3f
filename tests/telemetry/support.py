from pathlib import Path


def with_gpu(behaviour):
    """Variables that give a simulated replica a GPU, as the stand-in for NVML plays it."""
    fake = Path(__file__).parent / "fake_nvml"
    return {"PYTHONPATH": str(fake), "FAKE_NVML": behaviour, "TOKENRIG_GPU_ADDRESSES": "0000:01:00.0"}
