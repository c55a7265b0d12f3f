import os

from harness.base.environment import set_library_defaults


def test_cuda_numbers_gpus_as_the_preflight_does_unless_the_user_chose(monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    set_library_defaults()
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"

    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    set_library_defaults()
    assert os.environ["CUDA_DEVICE_ORDER"] == "FASTEST_FIRST"
