"""Which checks apply to a run's settings."""

import os
from collections.abc import Sequence
from functools import cache

from harness.base.findings import Finding
from harness.config.settings import Settings
from harness.data.checkpoint import Checkpoint
from harness.data.dataset import Dataset
from harness.engines.vllm_options import installed_package
from harness.preflight import gpus, host
from harness.preflight.dataset import check_tokenizer
from harness.preflight.provenance import check_provenance
from harness.preflight.scales import check_scales
from harness.preflight.variables import check_variables
from harness.preflight.weights import read_tensors

_VLLM_MEMORY_SHARE = 0.9
_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def check_inputs(settings: Settings, checkpoint: Checkpoint | None, dataset: Dataset | None) -> list[Finding]:
    """The checkpoint, its tokenizer and the engine's variables. An error means that a run would be wasted."""
    engine, findings = settings.engine, []
    if engine.name == "vllm":
        findings += check_variables(engine.env, os.environ, installed_package())
    if checkpoint is None or settings.rehearsal:
        return findings
    tensors, damage = read_tensors(checkpoint)
    if damage:
        return findings + damage
    findings += check_scales(checkpoint, tensors, engine.options if engine.name == "vllm" else {})
    findings += check_provenance(checkpoint)
    return findings + (check_tokenizer(dataset, checkpoint) if dataset and settings.dataset != "synthetic" else [])


def check_machine(settings: Settings, checkpoint: Checkpoint | None, groups: Sequence[Sequence[int]]) -> list[Finding]:
    """This host's GPUs and tuning, if the run uses them. `groups` has each replica's GPUs."""
    if not uses_gpus(settings) or settings.replicas.ray:  # Ray's GPUs may all be on other hosts
        return []
    options = settings.engine.options
    files = [path for path in checkpoint.weight_files if path.exists()] if checkpoint else []
    # Some folders hold the weights in two formats, and the engines then read the safetensors.
    weight_bytes = sum(path.stat().st_size for path in files if path.suffix == ".safetensors")
    if options.get("quantization") or options.get("cpu_offload_gb"):
        weight_bytes = 0  # the files' size is then no guide
    share = options.get("gpu_memory_utilization") or _VLLM_MEMORY_SHARE
    if settings.engine.name != "vllm" or options.get("kv_cache_memory_bytes") or not isinstance(share, int | float):
        share = 0
    devices = [device for group in groups for device in group]
    return gpus.check_gpus(gpus_for(settings), devices, weight_bytes // len(groups[0]), share) + host.check_tuning()


def uses_gpus(settings: Settings) -> bool:
    engine = settings.engine
    if engine.name == "vllm":
        return {**os.environ, **engine.env}.get("VLLM_TARGET_DEVICE") != "cpu"
    return "cuda" in (engine.options.get("device"), engine.options.get("provider"))


def gpus_for(settings: Settings) -> list[gpus.Gpu]:
    env = {**os.environ, **settings.engine.env}
    return _gpus_at_first(tuple((name, env[name]) for name in _VISIBILITY if name in env))


@cache
def _gpus_at_first(env: tuple[tuple[str, str], ...]) -> list[gpus.Gpu]:
    """Read once: later in a search or a submission, the memory in use is our own engines'."""
    return gpus.visible_gpus(dict(env))
