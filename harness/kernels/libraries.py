"""Which library computes a GEMM at each token count."""

from typing import Literal

Product = Literal["qkv", "out", "gate_up", "down"]
Library = Literal["cutlass", "blaslt", "blaslt_precise", "triton"]
LibraryByRows = tuple[tuple[int, Library], ...]


def library_at(table: LibraryByRows, rows: int, default: Library) -> Library:
    """Each entry of `table` holds from its row count up to the next entry's."""
    return max((entry for entry in table if entry[0] <= rows), default=(0, default))[1]
