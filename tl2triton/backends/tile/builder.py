"""The tile back end's builder: sends each access to its buffer's storage, and each tile operation to its lowering."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tl2triton.backends.emit import pointers
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.control_flow import Statements
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.backends.tile import block_access, collectives, interleave, registers, tile_ops
from tl2triton.backends.tile.plan import Plan
from tl2triton.errors import UnsupportedError
from tl2triton.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tl2triton.ir.expr import Load
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Collective, For, Gemm, Parallel, Reduce, Scan, Stmt, TileCall
from tl2triton.passes.context import Context

_TILE_OPERATIONS: dict[type, Callable[[Builder, Any], None]] = {
    Gemm: tile_ops.gemm,
    Reduce: tile_ops.reduce,
    Scan: tile_ops.scan,
    TileCall: tile_ops.tile_call,
}


class TileBuilder(Statements):
    def __init__(self, kernel: Kernel, context: Context, plan: Plan) -> None:
        super().__init__(kernel, context)
        self.plan = plan

    def load(self, element: Load) -> Tensor:
        if element.buffer in self.tiles:
            return registers.read(self, element)
        return block_access.load(self, self.plan, element) or pointers.load(self, element)

    def store(self, target: Load, value: Tensor) -> None:
        if target.buffer in self.tiles:
            registers.write(self, target, value)
        elif not block_access.store(self, self.plan, target, value):
            pointers.store(self, target, value)

    def atomic(self, stmt: Atomic) -> None:
        target = stmt.target
        if target.buffer in self.tiles:
            registers.write(self, target, self.evaluate(stmt.value), stmt.op)
        elif stmt.result:
            self.values[stmt.result] = self.named(stmt.result.name, pointers.atomic(self, stmt))
        else:
            plain_sum = stmt.op == "add" and stmt.order == "relaxed" and target.dtype in (FLOAT32, FLOAT16, BFLOAT16)
            by_tma = plain_sum and target in self.plan.through_tma
            if not (by_tma and block_access.store(self, self.plan, target, self.evaluate(stmt.value), add=True)):
                pointers.atomic(self, stmt)

    def collective(self, stmt: Collective) -> Tensor:
        return collectives.collective(self, stmt)

    def other_statement(self, stmt: Stmt) -> None:
        if type(stmt) not in _TILE_OPERATIONS:
            raise UnsupportedError(f"{type(stmt).__name__} cannot be used here")
        _TILE_OPERATIONS[type(stmt)](self, stmt)

    def parallel_body(self, loop: Parallel) -> None:
        if not (loop.body and interleave.unpack(self, loop)):
            super().parallel_body(loop)

    def loop_options(self, loop: For) -> Mapping[str, int | bool]:
        return self.plan.loop_options.get(loop.var, {})
