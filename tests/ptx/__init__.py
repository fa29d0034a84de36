"""An executor for PTX, so that tests with no GPU run the code that a GPU would.

`run` calls a TileLang program, `executing` diverts every kernel, `launch` calls a Triton or Gluon kernel, and
`execute` runs a `Program` made from text. Whatever it finds wrong is a `Fault`.
"""

from tests.ptx.compiler import launch
from tests.ptx.decoder import Program
from tests.ptx.faults import Deadlock, Divergence, Fault, Misaligned, OutOfBounds, Race, Runaway, Trap, Unsupported
from tests.ptx.grid import execute
from tests.ptx.kernels import executing, run

__all__ = [
    "Deadlock",
    "Divergence",
    "Fault",
    "Misaligned",
    "OutOfBounds",
    "Program",
    "Race",
    "Runaway",
    "Trap",
    "Unsupported",
    "execute",
    "executing",
    "launch",
    "run",
]
