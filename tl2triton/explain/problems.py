"""What a likely speed problem is, and what the rules that find them are given."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tl2triton.errors import Location
from tl2triton.explain.traffic import Traffic
from tl2triton.hardware.target import Target
from tl2triton.ir import visit
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import Gemm, Stmt
from tl2triton.lir.nodes import LoweredKernel
from tl2triton.passes.context import Facts
from tl2triton.toolchain.resources import MachineCode


@dataclass(frozen=True)
class Problem:
    cost: float
    """A guess at how many times slower it makes the kernel. It only ranks the problems, and is not shown."""
    what: str
    change: str
    loc: Location | None


@dataclass(frozen=True)
class Subject:
    """One kernel: as written, as lowered and, if it was compiled, as machine code."""

    program: Program
    written: Kernel
    lowered: LoweredKernel
    code: MachineCode | None
    facts: Facts

    @property
    def target(self) -> Target:
        return self.facts.target

    @cached_property
    def stmts(self) -> list[Stmt]:
        return list(visit.walk(self.written.body))

    @cached_property
    def products(self) -> list[Gemm]:
        return [stmt for stmt in self.stmts if isinstance(stmt, Gemm)]

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic(self.program, self.written, self.facts)
