"""A static FP8 linear layer that uses the library chosen for each row count."""

import torch

from harness.kernels import matmul, rowwise
from harness.kernels.libraries import Library, LibraryByRows, library_at


def stock_library() -> Library:
    """What vLLM itself calls for per-tensor FP8."""
    return "blaslt_precise" if torch.version.hip else "cutlass"


class Linear:
    """`weight` is contiguous [outputs, inputs]. Inputs arrive in FP8, already divided by `input_scale`."""

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: float,
        input_scale: float,
        dtype: torch.dtype,
        libraries: LibraryByRows,
    ) -> None:
        self.weight = weight
        self.input_scale = input_scale
        self.scale = weight_scale * input_scale
        self.dtype = dtype
        self.libraries = libraries
        self._transposed = weight.t()
        self._scales = [
            torch.full((1,), scale, dtype=torch.float32, device=weight.device) for scale in (input_scale, weight_scale)
        ]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        library = self._library(x)
        if library == "triton":
            return matmul.matmul(x, self.weight, self.scale, self.dtype)
        if library == "cutlass":
            from vllm._custom_ops import cutlass_scaled_mm

            return cutlass_scaled_mm(x, self._transposed, *self._scales, self.dtype)
        return torch._scaled_mm(
            x, self._transposed, *self._scales, out_dtype=self.dtype, use_fast_accum=library == "blaslt"
        )

    def swiglu(self, x: torch.Tensor, out_scale: float) -> torch.Tensor:
        """For gate and up: the next layer's FP8 input. Only Triton keeps the wide product out of memory."""
        if self._library(x) == "triton":
            return matmul.matmul_swiglu(x, self.weight, self.scale, out_scale, x.dtype)
        return rowwise.swiglu(self(x), out_scale, x.dtype)

    def _library(self, x: torch.Tensor) -> Library:
        return library_at(self.libraries, x.shape[0], stock_library())
