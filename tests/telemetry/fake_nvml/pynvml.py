"""Stands in for nvidia-ml-py, with its names and units. FAKE_NVML chooses how the GPU behaves."""

import os
import signal
import time
from types import SimpleNamespace

NVML_CLOCK_SM = 1
NVML_TEMPERATURE_GPU = 0
BEHAVIOUR = os.environ.get("FAKE_NVML", "")


def nvmlInit():
    if BEHAVIOUR == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if BEHAVIOUR == "hang":
        time.sleep(600)


def nvmlDeviceGetHandleByPciBusId(address):
    return address


def nvmlDeviceGetPowerUsage(gpu):
    if BEHAVIOUR == "no-power":
        raise RuntimeError("Not Supported")
    return 650_000


def nvmlDeviceGetEnforcedPowerLimit(gpu):
    return 700_000


def nvmlDeviceGetClockInfo(gpu, clock):
    return 900 if BEHAVIOUR == "hot" else 1500


def nvmlDeviceGetMaxClockInfo(gpu, clock):
    return 1980


def nvmlDeviceGetMemoryInfo(gpu):
    return SimpleNamespace(used=140 << 30)


def nvmlDeviceGetUtilizationRates(gpu):
    return SimpleNamespace(gpu=45 if BEHAVIOUR == "starved" else 100)


def nvmlDeviceGetTemperature(gpu, sensor):
    return 91 if BEHAVIOUR == "hot" else 60


def nvmlDeviceGetCurrentClocksEventReasons(gpu):
    return 0x20 if BEHAVIOUR == "hot" else 0x4
