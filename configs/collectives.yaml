# The all-reduce algorithms that `bench collectives` tries, the library's own choice first.
default: {}
# RCCL's direct path would otherwise take small messages, whatever NCCL_ALGO says.
ring:
  env: {NCCL_ALGO: Ring, RCCL_DDA_ENABLE: "0"}
# Chains within each host, and trees between hosts.
hierarchical:
  env: {NCCL_ALGO: Tree, RCCL_DDA_ENABLE: "0"}
one-shot:
  env: {VLLM_CUSTOM_ALLREDUCE_ALGO: 1stage}
  communicator: vllm.distributed.device_communicators.custom_all_reduce:CustomAllreduce
two-shot:
  env: {VLLM_CUSTOM_ALLREDUCE_ALGO: 2stage}
  communicator: vllm.distributed.device_communicators.custom_all_reduce:CustomAllreduce
aiter:
  env: {VLLM_ROCM_USE_AITER: "1"}
  communicator: vllm.distributed.device_communicators.aiter_custom_all_reduce:AiterCustomAllreduce
  needs_rocm: true
quick-reduce:
  # FP is its one lossless mode.
  env: {VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: FP}
  communicator: vllm.distributed.device_communicators.quick_all_reduce:QuickAllReduce
  accepts: should_quick_allreduce
  reduces: quick_all_reduce
  needs_rocm: true
