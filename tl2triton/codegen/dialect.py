"""What differs when a kernel is written in Gluon: the names of operations, and the functions that hold inline PTX."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable

from tl2triton.codegen.wrap import INDENT, WIDTH
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, DType
from tl2triton.lir.nodes import Assembly

_ONLY_IN_TRITON = ("tl.philox", "tl.debug_barrier")
"""Gluon lacks the first, and its releases disagree on the name of the second. Both work in it."""

_RESERVE_SHARED = '''@gluon.jit
def {name}(rows: gl.constexpr, width: gl.constexpr{param}):
    """The kernel's one allocation, which therefore starts at `global_smem`.

    Triton declares that name only if its own code uses it, so here is a store that the assembler drops.
    """
    arena = gl.allocate_shared_memory(gl.int8, [rows, width], gl.SwizzledSharedLayout(1, 1, 1, [0]{copies}))
    if gl.inline_asm_elementwise("mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1) != 0:
        arena.index(0).store(gl.full([width], 0, gl.int8, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]{copies})))
'''
RESERVATIONS = {
    "reserve_shared": {"param": "", "copies": ""},
    "reserve_in_cluster": {"param": ", bits: gl.constexpr", "copies": ", [[0]] * bits"},
}
"""In a cluster, the layouts say that each block has a copy: one basis of zeros for each bit of its rank."""


def reserving_function(op: str, name: str) -> str:
    return _RESERVE_SHARED.format(name=name, **RESERVATIONS[op])


def in_gluon(spelling: str) -> str:
    return f"gl{spelling[2:]}" if spelling.startswith("tl.") and spelling not in _ONLY_IN_TRITON else spelling


def _constraint(dtype: DType) -> str:
    return "b" if dtype is BOOL else "f" if dtype is FLOAT32 else {16: "h", 32: "r", 64: "l"}[dtype.bits]


def _type(dtype: DType) -> str:
    return f"gl.{'int1' if dtype is BOOL else dtype}"


def _filled(text: str, depth: int) -> str:
    indent = INDENT * depth
    return textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent)


def _string(lines: Iterable[str]) -> str:
    """Adjacent literals, each on a line."""
    pieces = [piece for line in lines for piece in textwrap.wrap(f"{line} ", WIDTH - 12, drop_whitespace=False)]
    pieces[-1] = pieces[-1].rstrip()
    return "\n".join(f"{INDENT * 2}{json.dumps(piece)}" for piece in pieces)


def assembly_function(assembly: Assembly, name: str) -> str:
    """Inline assembly must have a result, so one that has none gets an unused one."""
    results, names = assembly.results or (INT32,), ", ".join(param for param, _ in assembly.params)
    in_registers = assembly.params[assembly.tied : len(assembly.params) - assembly.immediates]
    inputs = (
        *map(str, range(assembly.tied)),
        *(_constraint(dtype) for _, dtype in in_registers),
        *"n" * assembly.immediates,
    )
    constraints = ",".join([*(f"={_constraint(dtype)}" for dtype in results), *inputs])
    types = _type(results[0]) if len(results) == 1 else f"({', '.join(map(_type, results))})"
    rest = f"[{names}], {types}, is_pure={assembly.is_pure}, pack=1,"
    operands = f'{INDENT * 2}"{constraints}", {rest}'
    if len(operands) > WIDTH:
        operands = f"{_string([constraints])},\n{_filled(rest, 2)}"
    head = f"def {name}({names}):"
    head = head if len(head) <= WIDTH else f"def {name}(\n{_filled(names, 1)}\n):"
    start = f"{INDENT}{'return ' * bool(assembly.results)}gl.inline_asm_elementwise("
    return f"@gluon.jit\n{head}\n{start}\n{_string(assembly.lines)},\n{operands}\n{INDENT})"
