"""A persistent, pipelined matrix product, with SwiGLU or a plain GLU and FP8 scaling as its epilogue."""

# mypy: allow-untyped-decorators

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.kernels import fp8
from harness.kernels.fp8 import to_output
from harness.kernels.rowwise import silu_mul

_PLAIN, _SWIGLU, _GLU = (tl.constexpr(i) for i in range(3))


@dataclass(frozen=True)
class MatmulTiling:
    rows: int = 128
    columns: int = 256  # of the product: SwiGLU's output tile is half as wide
    depth: int = 128
    warps: int = 8
    stages: int = 4
    group: int = 16  # row tiles that run together and so share weights through the L2 cache
    per_processor: int = 1
    flatten: bool = True  # load the next tile during this one's epilogue


def tiling_for(x: torch.Tensor) -> MatmulTiling:
    depth = 128 // x.element_size()
    if not fp8.is_hopper(x):
        # Fits the 64 KiB of shared memory of an MI300X compute unit.
        return MatmulTiling(128, 128, depth, warps=4, stages=2, flatten=False)
    if x.element_size() > 1:
        return MatmulTiling(128, 128, depth, warps=8, stages=4)
    if x.shape[0] <= 64:
        return MatmulTiling(64, 64, 2 * depth, warps=4, stages=6)
    return MatmulTiling(depth=depth)


@triton.jit
def _place(
    tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    first = tile // (GROUP * COLUMN_TILES) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % (GROUP * COLUMN_TILES)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x_desc: tl.tensor, w_desc: tl.tensor, out_desc: tl.tensor, bias_ptr: tl.tensor, y_desc: tl.tensor,
    scale: tl.tensor, inverse_out_scale: tl.tensor, rows: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
    EPILOGUE: tl.constexpr, FLATTEN: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = COLUMNS // 2
    STEP: tl.constexpr = HALF if EPILOGUE == _SWIGLU else COLUMNS
    COLUMN_TILES: tl.constexpr = (N + STEP - 1) // STEP
    row_tiles = tl.cdiv(rows, ROWS)
    # The epilogue counts tiles for itself, so that the pipeliner can run the loads ahead of it.
    done = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=FLATTEN):
        i, j = _place(tile, row_tiles, COLUMN_TILES, GROUP)
        product = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range((K + DEPTH - 1) // DEPTH):
            x = x_desc.load([i * ROWS, k * DEPTH])
            if EPILOGUE == _SWIGLU:
                # Matching columns of gate and up arrive as one tile, from the weights as they are stored.
                w = w_desc.load([0, j * STEP, k * DEPTH]).reshape(COLUMNS, DEPTH)
            else:
                w = w_desc.load([j * STEP, k * DEPTH])
            product = tl.dot(x, w.T, product)

        done += tl.num_programs(0)
        i, j = _place(done, row_tiles, COLUMN_TILES, GROUP)
        left, right = product.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        if EPILOGUE == _SWIGLU:
            out = silu_mul(left * scale, right * (scale * inverse_out_scale), PTX)
            out_desc.store([i * ROWS, j * STEP], to_output(out, out_desc.dtype))
        else:
            for part in tl.static_range(2):
                out = (left if part == 0 else right) * scale
                first = j * STEP + part * HALF
                if EPILOGUE == _GLU:
                    column = first + tl.arange(0, HALF)
                    out += tl.load(bias_ptr + column, mask=column < N).to(tl.float32)[None, :]
                    out += out * y_desc.load([i * ROWS, first]).to(tl.float32)
                out_desc.store([i * ROWS, first], to_output(out, out_desc.dtype))


@functools.cache
def _processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 3


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    dtype: torch.dtype,
    tiling: MatmulTiling | None,
    epilogue: tl.constexpr,
    scale: float = 1.0,
    out_scale: float = 1.0,
    bias: torch.Tensor | None = None,
    y: torch.Tensor | None = None,
) -> torch.Tensor:
    t = tiling or tiling_for(x)
    (rows, depth), width, half = x.shape, weight.shape[0], t.columns // 2
    if epilogue is _SWIGLU:
        width, step = width // 2, half
        w = TensorDescriptor(weight, [2, width, depth], [width * depth, depth, 1], [2, half, t.depth])
    else:
        step = t.columns
        w = TensorDescriptor.from_tensor(weight, [t.columns, t.depth])
    out = x.new_empty((rows, width), dtype=dtype)
    tiles = -(-rows // t.rows) * -(-width // step)
    _matmul[(min(tiles, _processors(x.device) * t.per_processor),)](
        TensorDescriptor.from_tensor(x, [t.rows, t.depth]), w,
        TensorDescriptor.from_tensor(out, [t.rows, half]),
        bias, None if y is None else TensorDescriptor.from_tensor(y, [t.rows, half]),
        scale, 1 / out_scale, rows, width, depth, t.rows, t.columns, t.depth,
        t.group, epilogue.value, t.flatten, fp8.is_hopper(x),
        num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
    return out


def matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: float,
    dtype: torch.dtype,
    tiling: MatmulTiling | None = None,
) -> torch.Tensor:
    """`x @ weight.T * scale`. All matrices are contiguous, with rows a multiple of 16 bytes long."""
    return _launch(x, weight, dtype, tiling, _PLAIN, scale)


def matmul_swiglu(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: float,
    out_scale: float,
    dtype: torch.dtype,
    tiling: MatmulTiling | None = None,
) -> torch.Tensor:
    """`silu(gate) * up / out_scale`, where `weight` holds the gate's rows and then up's."""
    return _launch(x, weight, dtype, tiling, _SWIGLU, scale, out_scale)


def matmul_glu(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    y: torch.Tensor,
    tiling: MatmulTiling | None = None,
) -> torch.Tensor:
    """`p + p * y` with `p = x @ weight.T + bias`: the GLU of AMD's benchmark, which Llama does not use."""
    return _launch(x, weight, x.dtype, tiling, _GLU, bias=bias, y=y)
