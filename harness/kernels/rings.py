"""Rings of buffers in Hopper's shared memory, for kernels in Gluon.

The copy engine fills a slot and signals its barrier. A barrier's phase flips each time round the ring.
"""

# mypy: allow-untyped-decorators

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as Copied
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = ["SWIZZLE_BYTES", "Copied", "Shared", "advance", "barriers", "copied", "meet", "ring"]

# The widest swizzle, with which the matrix unit reads shared memory fastest.
SWIZZLE_BYTES = 128
# The warps of one group wait for each other. Triton 3.7 renamed it.
meet = getattr(gl, "barrier", None) or gl.thread_barrier


def copied(tensor: torch.Tensor, box: list[int], swizzle_bytes: int = 0) -> TensorDescriptor:
    """What the copy engine needs to fetch `tensor` a box at a time."""
    layout = gl.NVMMASharedLayout(swizzle_bytes, 8 * tensor.itemsize, rank=2)
    return TensorDescriptor.from_tensor(tensor, box, layout)


@gluon.jit
def ring(source: Copied, SLOTS: gl.constexpr, ROWS: gl.constexpr) -> Shared:
    """Each slot is as wide as one copy from `source`."""
    columns: gl.constexpr = source.block_type.shape[1]
    return gl.allocate_shared_memory(source.dtype, [SLOTS, ROWS, columns], source.layout)


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    each = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(each.index(slot), count=ARRIVALS)
    return each


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
