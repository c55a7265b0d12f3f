"""On a made-up /sys, laid out as the amdgpu driver documents it."""

import pytest

from harness.preflight import host
from harness.preflight.gpus import Gpu, check_gpus, visible_gpus

GB = 10**9


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture
def root(tmp_path):
    """Two CPU nodes, then ten GPUs, of which the n-th has n GB in use."""
    write(tmp_path / "dev/kfd", "")
    for node in range(12):
        gpu, minor = node - 2, 128 + 8 * (node - 2) if node >= 2 else 0
        properties = f"simd_count {1216 if minor else 0}\ndrm_render_minor {minor}\nunique_id {0xA0 + node}"
        write(tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}/properties", properties)
        if minor:
            write(tmp_path / f"dev/dri/renderD{minor}", "")
            device = tmp_path / f"sys/class/drm/renderD{minor}/device"
            write(device / "product_name", "AMD Instinct MI300X")
            write(device / "mem_info_vram_total", 200 * GB)
            write(device / "mem_info_vram_used", gpu * GB)
    return tmp_path


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, list(range(10))),
        ({"HIP_VISIBLE_DEVICES": "9, 1"}, [9, 1]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "CUDA_VISIBLE_DEVICES": "2"}, [6]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00000000000000a5"}, [3]),
        ({"HIP_VISIBLE_DEVICES": "0,-1,2"}, [0]),
        ({"HIP_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_amd_gpus_are_numbered_as_the_engine_sees_them(root, env, expected):
    assert [200 - gpu.free_bytes // GB for gpu in visible_gpus(env, root)] == expected


def test_a_container_sees_only_the_gpus_that_it_was_given(root):
    (root / "dev/dri/renderD128").unlink()

    assert visible_gpus({}, root)[0] == Gpu("AMD Instinct MI300X", 200 * GB, 199 * GB, "GPU-00000000000000a3")


@pytest.mark.parametrize(
    ("devices", "weight_gb", "share", "expected"),
    [
        ([0], 70, 0.96, None),
        ([0, 1, 2], 70, 0.96, "needs 3 GPU(s), and 2 are visible"),
        ([0, 1], 70, 0.96, "GPU 1 (H100) has 50.0 GB free"),
        ([0], 140, 0.96, "weights alone take 140.0 GB"),
        ([0, 0], 10, 0.6, "claims 96.0 GB"),
        ([1], 40, 0, None),
    ],
)
def test_room_on_the_gpus(devices, weight_gb, share, expected):
    gpus = [Gpu("H100", 80 * GB, 79 * GB), Gpu("H100", 80 * GB, 50 * GB)]

    messages = [finding.message for finding in check_gpus(gpus, devices, weight_gb * GB, share)]

    assert messages == [] if expected is None else [expected in message for message in messages] == [True]


def test_tuning_advice(tmp_path):
    governor = "sys/devices/system/cpu/cpu{}/cpufreq/scaling_governor"
    assert host.check_tuning(tmp_path) == []
    write(tmp_path / governor.format(0), "performance")
    write(tmp_path / "proc/sys/kernel/numa_balancing", 0)
    assert host.check_tuning(tmp_path) == []
    write(tmp_path / governor.format(1), "powersave")
    write(tmp_path / "proc/sys/kernel/numa_balancing", 1)

    slow, balancing = host.check_tuning(tmp_path)

    assert "powersave on 1 of 2 CPUs" in slow.message
    assert "kernel.numa_balancing=0" in balancing.message


@pytest.mark.parametrize(("free_gb", "severities"), [(0.1, ["error"]), (1, ["warning"]), (10, [])])
def test_disk(tmp_path, monkeypatch, free_gb, severities):
    monkeypatch.setattr(host, "free_bytes", lambda _: free_gb * GB)

    assert [finding.severity for finding in host.check_disk(tmp_path)] == severities
