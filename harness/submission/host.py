"""The fields of a system description that this host, a plan or a run can tell. The rest are left out."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from harness.data.checkpoint import Checkpoint
from harness.preflight.gpus import visible_gpus
from harness.runs.plan import RunPlan
from harness.runs.record import RunRecord
from harness.submission.description import Fields, describe_weights
from harness.submission.matching import gpus_of, software_of

_ENGINE_PACKAGES = {
    "vllm": ("vllm", "torch"),
    "transformers": ("transformers", "torch"),
    "onnx": ("onnxruntime-genai",),
}
_OTHER_PACKAGES = ("tokenrig", "mlcommons-loadgen", "triton")


def describe_plans(plans: list[RunPlan]) -> Fields:
    plan, options = plans[0], [plan.settings.engine.options for plan in plans]
    engine, checkpoint = plan.settings.engine, plan.inputs.checkpoint
    fields = {"system_id": plan.settings.system}
    if runs_here(plan.settings.model_dump()):
        fields |= describe_host() | describe_software(engine.name)
        if checkpoint is not None:
            fields |= describe_gpus([gpu for replica in plan.replicas for gpu in replica.devices], engine.env)
    return fields | (describe_weights(checkpoint, options) if checkpoint else {})


def describe_runs(records: list[RunRecord], model: str | None) -> Fields:
    """The runs may have been copied from another machine, which this one cannot describe."""
    record, software = records[0], software_of(records[0])
    fields = {
        "system_id": record.system,
        "other_software_stack": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        **describe_framework(record),
    }
    if software.get("platform") == platform.platform() and runs_here(record.settings):
        fields |= describe_host()
    if len(gpus := gpus_of(record)) == 1:
        fields["accelerator_model_name"] = gpus.pop()
    if record.checkpoint is not None:
        checkpoint = Checkpoint(record.checkpoint.name, Path(model or record.checkpoint.folder).expanduser())
        if (checkpoint.folder / "config.json").is_file() and checkpoint.fingerprint == record.checkpoint.fingerprint:
            fields |= describe_weights(checkpoint, [each.settings["engine"]["options"] for each in records])
    return fields


def describe_framework(record: RunRecord) -> Fields:
    versions = [f"{name} {version}" for name, version in software_of(record).items() if name not in record.versions]
    return {"framework": ", ".join(versions)} if versions else {}


def runs_here(settings: Mapping[str, Any]) -> bool:
    """Whether this host is the whole system under test. With an endpoint or a cluster, it may be no part of it."""
    return bool(settings["engine"]["name"] != "endpoint" and not settings["replicas"].get("ray"))


def describe_host() -> Fields:
    cpuinfo = _read(Path("/proc/cpuinfo"))
    model = re.search(r"^model name\s*:\s*(.+)", cpuinfo, re.MULTILINE)
    sockets = len(set(re.findall(r"^physical id\s*:\s*(\d+)", cpuinfo, re.MULTILINE))) or 1
    release = re.search(r'^PRETTY_NAME="?([^"\n]+)', _read(Path("/etc/os-release")), re.MULTILINE)
    cores = psutil.cpu_count(logical=False)
    fields = {
        "number_of_nodes": "1",
        "host_processor_model_name": model[1].strip() if model else "",
        "host_processors_per_node": str(sockets),
        "host_processor_core_count": str(cores // sockets) if cores else "",
        "host_memory_capacity": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "operating_system": f"{release[1]}, Linux {platform.release()}" if release else platform.platform(),
        **_storage(),
    }
    return {name: value for name, value in fields.items() if value}


def describe_software(engine: str) -> Fields:
    fields = {"other_software_stack": f"Python {platform.python_version()}, {_versions(_OTHER_PACKAGES)}"}
    if framework := _versions(_ENGINE_PACKAGES.get(engine, ())):
        fields["framework"] = framework
    return fields


def describe_gpus(devices: list[int], env: dict[str, str]) -> Fields:
    """Of the visible GPUs that the replicas use. `env` is the engine's."""
    visible = visible_gpus({**os.environ, **env}, Path("/"))
    kinds = {(gpu.name, f"{gpu.total_bytes / 2**30:.0f} GiB") for index, gpu in enumerate(visible) if index in devices}
    if len(kinds) != 1:  # unlike GPUs are the user's to describe
        return {}
    names = ("accelerator_model_name", "accelerator_memory_capacity")
    return {"accelerators_per_node": str(len(set(devices))), **dict(zip(names, kinds.pop(), strict=True))}


def _storage() -> Fields:
    """Physical disks only. A virtual one does not tell what it is."""
    disks = [disk for disk in Path("/sys/block").glob("*") if re.fullmatch(r"nvme\d+n\d+|sd[a-z]+", disk.name)]
    sectors = sum(int(_read(disk / "size") or 0) for disk in disks)
    if not sectors:
        return {}
    kinds = {
        "NVMe SSD" if "nvme" in disk.name else "HDD" if _read(disk / "queue" / "rotational") == "1" else "SSD"
        for disk in disks
    }
    return {"host_storage_capacity": f"{sectors * 512 / 1e12:.2f} TB", "host_storage_type": ", ".join(sorted(kinds))}


def _versions(packages: tuple[str, ...]) -> str:
    found = [next(iter(importlib.metadata.distributions(name=name)), None) for name in packages]
    return ", ".join(f"{name} {package.version}" for name, package in zip(packages, found, strict=True) if package)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
