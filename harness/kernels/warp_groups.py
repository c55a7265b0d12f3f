"""How kernels in Gluon share out work: tiles among programs, and rows among a group's threads."""

# mypy: allow-untyped-decorators

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def work_number(turn: gl.tensor, programs: gl.tensor) -> gl.tensor:
    """Slow tiles come first, so dealing them back and forth gives each program an equal share."""
    backwards = programs - 1 - gl.program_id(0)
    return turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), backwards)


@gluon.constexpr_function
def row_layout(columns: int, dtype: gl.dtype) -> gl.BlockedLayout:
    """Sixteen neighbouring bytes of a row to a thread."""
    run = 128 // dtype.primitive_bitwidth
    threads_a_row = columns // run
    return gl.BlockedLayout([1, run], [32 // threads_a_row, threads_a_row], [4, 1], [1, 0])
