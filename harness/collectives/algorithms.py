"""The all-reduce algorithms that libraries offer, how each is asked for, and when one cannot be tried."""

from dataclasses import dataclass, field

from harness.planning.collectives import Backend

_VLLM = "vllm.distributed.device_communicators"
# RCCL's direct path would otherwise take small messages, whatever NCCL_ALGO says.
_NO_DIRECT_PATH = {"RCCL_DDA_ENABLE": "0"}


@dataclass(frozen=True)
class Communicator:
    """One of vLLM's own, by the names of its module, its class, and the methods that accept and reduce a tensor."""

    module: str
    class_name: str
    accepts: str = "should_custom_ar"
    reduces: str = "custom_all_reduce"


@dataclass(frozen=True)
class Algorithm:
    env: dict[str, str] = field(default_factory=dict)
    communicator: Communicator | None = None
    needs_rocm: bool = False


_CUSTOM = Communicator(f"{_VLLM}.custom_all_reduce", "CustomAllreduce")
ALGORITHMS = {
    "default": Algorithm(),
    "ring": Algorithm({"NCCL_ALGO": "Ring", **_NO_DIRECT_PATH}),
    # Chains within each host, and trees between hosts.
    "hierarchical": Algorithm({"NCCL_ALGO": "Tree", **_NO_DIRECT_PATH}),
    "one-shot": Algorithm({"VLLM_CUSTOM_ALLREDUCE_ALGO": "1stage"}, _CUSTOM),
    "two-shot": Algorithm({"VLLM_CUSTOM_ALLREDUCE_ALGO": "2stage"}, _CUSTOM),
    "aiter": Algorithm(
        {"VLLM_ROCM_USE_AITER": "1"},
        Communicator(f"{_VLLM}.aiter_custom_all_reduce", "AiterCustomAllreduce"),
        needs_rocm=True,
    ),
    # FP is its one lossless mode.
    "quick-reduce": Algorithm(
        {"VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "FP"},
        Communicator(f"{_VLLM}.quick_all_reduce", "QuickAllReduce", "should_quick_allreduce", "quick_all_reduce"),
        needs_rocm=True,
    ),
}


def choose(backend: Backend, ranks_per_host: int, has_vllm: bool) -> tuple[list[str], dict[str, str]]:
    """Those to try, the library's own choice first; and why each of the others cannot be."""
    if backend == "Gloo":
        others = (name for name in ALGORITHMS if name not in ("default", "ring"))
        return ["ring"], dict.fromkeys(others, "needs several GPUs; on CPUs, PyTorch offers only Gloo's ring")
    not_tried = {}
    for name, algorithm in ALGORITHMS.items():
        if algorithm.needs_rocm and backend != "RCCL":
            not_tried[name] = "needs AMD GPUs"
        elif algorithm.communicator and not has_vllm:
            not_tried[name] = "needs vLLM"
        elif algorithm.communicator and ranks_per_host < 2:
            not_tried[name] = "needs several GPUs on one host"
    return [name for name in ALGORITHMS if name not in not_tried], not_tried
