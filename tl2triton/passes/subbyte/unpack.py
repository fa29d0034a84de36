"""Replaces the types that Triton lacks with 8-bit carriers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BFLOAT16, E8M0, FLOAT16, FLOAT32, INT4, INT8, UINT4, UINT8, DType
from tl2triton.ir.expr import Apply, Buffer, Const, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, Gemm, Let, Stmt, Store
from tl2triton.passes.analysis.rewriting import through_temporary, with_annotations
from tl2triton.passes.context import Context
from tl2triton.passes.subbyte import formats
from tl2triton.passes.subbyte.nibbles import Nibbles


def unpack_subbyte(kernel: Kernel, context: Context) -> Kernel:
    """Afterwards only the bases of global views have a type in `narrow_formats.lacking`."""
    lacking = formats.lacking(context.facts.target)
    if lacking.isdisjoint(node.dtype for node in _nodes(kernel.body)):
        return kernel
    for param in visit.variables(kernel.body).intersection(context.program.params):
        if param.dtype in lacking:
            message = f"the scalar parameter {param.name} cannot be {param.dtype} on {context.facts.target.name}"
            raise UnsupportedError(message, kernel.loc, "pass a wider scalar, and convert it with T.cast")
    unpacker = _Unpacker(lacking)
    body = unpacker.block(kernel.body)
    safe_values = dict(kernel.safe_values)
    for old, new in unpacker.buffers.items():
        context.note("buffer", old.name, f"held as {new.dtype}", f"Triton has no {old.dtype} here", old.loc)
        # Zero has no code in e8m0; a failed load gives code 0 there, as it does from memory that was cleared.
        if (safe := kernel.safe_value(old)) is not None:
            safe_values[new] = formats.to_bits(unpacker.held(build.cast(safe, old.dtype)), old.dtype)
    kernel = with_annotations(replace(kernel, body=body, safe_values=safe_values), unpacker.buffers)
    packed = {new: old for old, new in unpacker.buffers.items() if old.dtype.bits == 4 and not old.on_chip}
    return Nibbles(kernel, context, packed).run() if packed else kernel


def _nodes(body: Block) -> Iterator[Expr]:
    pending = [node for stmt in visit.walk(body) for node in visit.expressions(stmt)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        pending += (operand for operand in node.operands if operand not in seen)
        seen.update(node.operands)


def _product_type(own: DType, other: DType) -> DType:
    """A type that `tl.dot` takes and that holds every value of a narrow operand."""
    if own.is_integer:
        return UINT8 if (own, other) == (UINT4, UINT8) else INT8
    if other.is_float and other.bits > 16:
        return other
    return BFLOAT16 if {own, other} & {E8M0, BFLOAT16} else FLOAT16


class _Unpacker:
    def __init__(self, lacking: frozenset[DType]) -> None:
        self.lacking = lacking
        self.buffers: dict[Buffer, Buffer] = {}
        self._held: dict[Expr, Expr] = {}

    def block(self, body: Sequence[Stmt]) -> Block:
        return visit.transform(tuple(body), self._statement)

    def held(self, node: Expr) -> Expr:
        """An expression's carrier; for a type that Triton has, its value."""
        if node not in self._held:
            self._held[node] = self._convert(node)
        return self._held[node]

    def value(self, node: Expr) -> Expr:
        """An expression's value, widened where Triton lacks its type."""
        return formats.decode(self.held(node), node.dtype) if node.dtype in self.lacking else self.held(node)

    def _encoded(self, value: Expr, dtype: DType) -> Expr:
        return formats.encode(value, dtype) if dtype in self.lacking else build.cast(value, dtype)

    def _element(self, load: Load) -> Load:
        old = load.buffer
        if old.dtype in self.lacking and old not in self.buffers:
            dtype = formats.carrier(old.dtype) if old.on_chip else UINT8
            self.buffers[old] = replace(old, dtype=dtype, base=old.root if old.space is Space.GLOBAL else None)
        return Load(self.buffers.get(old, old), tuple(map(self.value, load.indices)))

    def _convert(self, node: Expr) -> Expr:
        narrow = node.dtype in self.lacking
        if isinstance(node, Var):
            return Var(node.name, formats.carrier(node.dtype)) if narrow else node
        if isinstance(node, Const):
            exact = build.cast(node, FLOAT32 if node.dtype.is_float else INT8)
            return formats.encode(exact, node.dtype) if narrow else node
        if isinstance(node, Load):
            element = self._element(node)
            return formats.from_bits(element, INT4) if node.dtype is INT4 and not node.buffer.on_chip else element
        if isinstance(node, Apply):
            wide = (FLOAT32 if node.dtype.is_float else INT8) if narrow else node.dtype
            return self._encoded(Apply(node.function, tuple(map(self.value, node.args)), wide), node.dtype)
        assert isinstance(node, Op)
        return self._operation(node)

    def _operation(self, node: Op) -> Expr:
        first = node.args[0]
        if node.name == "address" and isinstance(first, Load):
            return Op(node.name, (self._element(first),), node.dtype)
        if node.name == "select" or self.lacking.isdisjoint(part.dtype for part in (node, *node.args)):
            return build.rebuild(node, [self.held(arg) for arg in node.args])
        if node.name == "cast":
            return self._encoded(self.value(first), node.dtype)
        if node.name in ("reinterpret", "popcount", "clz"):
            bits = formats.to_bits(self.held(first), first.dtype)
            if node.name != "reinterpret":
                bits = build.sub(build.unary(node.name, bits), 4 if node.name == "clz" else 0)
            elif node.dtype not in self.lacking:
                return build.reinterpret(bits, node.dtype)
            return formats.from_bits(build.reinterpret(bits, UINT8) if bits.dtype.is_float else bits, node.dtype)
        return self._encoded(build.rebuild(node, [self.value(arg) for arg in node.args]), node.dtype)

    def _variable(self, var: Var) -> Var:
        held = self.held(var)
        assert isinstance(held, Var)
        return held

    def _statement(self, stmt: Stmt) -> Stmt | Block:
        target = visit.target_of(stmt)
        if isinstance(stmt, Let):
            return replace(stmt, var=self._variable(stmt.var), value=self.held(stmt.value))
        if isinstance(stmt, Collective) and stmt.value.dtype in self.lacking:
            return self._collective(stmt)
        if target is not None and target.dtype in self.lacking:
            if isinstance(stmt, Store | Atomic):
                return self._write(stmt)
            return self.block(through_temporary(stmt, FLOAT32 if target.dtype.is_float else INT8))
        if isinstance(stmt, Gemm):
            a, b = stmt.a.element, stmt.b.element
            if a.dtype in self.lacking or b.dtype in self.lacking:
                dtype = _product_type(a.dtype, b.dtype) if a.dtype in self.lacking else _product_type(b.dtype, a.dtype)
                a, b = (side if side.dtype is UINT8 else build.cast(side, dtype) for side in (a, b))
                stmt = replace(stmt, a=replace(stmt.a, element=a), b=replace(stmt.b, element=b))
        return visit.map_expressions(stmt, self.value)

    def _write(self, stmt: Store | Atomic) -> Stmt:
        target, value = stmt.target, self.held(stmt.value)
        if not target.buffer.on_chip:
            value = formats.to_bits(value, target.dtype)
        if isinstance(stmt, Store):
            return replace(stmt, target=self._element(target), value=value)
        if stmt.op not in ("load", "store", "exchange") or target.dtype.bits == 4:
            hint = "accumulate in a wider type, and convert at the end"
            raise UnsupportedError(f"there is no atomic {stmt.op} on {target.dtype}", stmt.loc, hint)
        result = stmt.result and self._variable(stmt.result)
        return replace(stmt, target=self._element(target), value=value, result=result)

    def _collective(self, stmt: Collective) -> Stmt | Block:
        result = self._variable(stmt.result)
        if stmt.op in ("shuffle", "match"):
            return replace(visit.map_expressions(stmt, self.held), result=result)
        wide = visit.map_expressions(stmt, self.value)
        combined = Var(result.name, wide.value.dtype)
        return replace(wide, result=combined), Let(result, self._encoded(combined, stmt.result.dtype), loc=stmt.loc)
