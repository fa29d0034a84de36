"""Reads and writes of global tensors that pack two elements into a byte."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.build import binary, cast, const
from tl2triton.ir.dtypes import INT32, INT64, UINT8, UINT32, DType
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Jump, Parallel, Stmt, Store
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.analysis.rewriting import allocate, inlined, replace_bits, shortened, whole_scope
from tl2triton.passes.context import Context

_LONGEST_SERIAL_RUN = 64


@dataclass(frozen=True)
class _Loop:
    """A loop with constant extents, whose accesses can be gathered in a temporary."""

    stmt: Parallel | For
    axes: tuple[Var, ...]
    extents: tuple[int, ...]

    @staticmethod
    def of(stmt: Stmt) -> _Loop | None:
        if isinstance(stmt, Parallel) and not stmt.per_thread and all(isinstance(n, Const) for n in stmt.extents):
            return _Loop(stmt, stmt.axes, tuple(build.as_int(extent) or 0 for extent in stmt.extents))
        if isinstance(stmt, For) and (build.as_int(stmt.start), build.as_int(stmt.step)) == (0, 1):
            count = build.as_int(stmt.stop) or 0
            plain = not any(map(visit.is_tile_operation, visit.walk(stmt.body)))
            return _Loop(stmt, (stmt.var,), (count,)) if plain and 0 < count <= _LONGEST_SERIAL_RUN else None
        return None

    def temporary(self, name: str, dims: Sequence[int]) -> Buffer:
        space = Space.FRAGMENT if isinstance(self.stmt, Parallel) else Space.LOCAL
        return allocate(name, UINT8, dims, space, self.stmt)

    def halved(self, axis: Var) -> tuple[int, ...]:
        return tuple(n // 2 if own is axis else n for own, n in zip(self.axes, self.extents, strict=True))

    def over_pairs(self, axis: Var, body: Stmt) -> Block:
        """A new loop like this one, in which `axis` counts bytes."""
        extents = tuple(map(build.as_expr, self.halved(axis)))
        if isinstance(self.stmt, For):
            return visit.clone((replace(self.stmt, stop=extents[0], body=(body,), kind="vectorized"),))
        return visit.clone((Parallel(self.axes, extents, (body,), loc=self.stmt.loc),))

    def at(self, buffer: Buffer, axis: Var, index: Expr) -> Load:
        return build.load(buffer, [index if own is axis else own for own in self.axes])


class Nibbles:
    """Rewrites accesses to stand-in uint8 buffers, with a code in each element, into accesses to packed tensors."""

    def __init__(self, kernel: Kernel, context: Context, packed: dict[Buffer, Buffer]) -> None:
        self.kernel, self.context, self.packed = kernel, context, packed
        self.scope: Scope = whole_scope(kernel, context)
        self.safe_values = {key: value for key, value in kernel.safe_values.items() if key not in packed}
        self.rows = {codes: view for codes in packed if (view := self._byte_rows(codes))}
        self.flat: dict[tuple[Buffer, DType], Buffer] = {}
        self.expression = visit.bottom_up(self._read)

    def run(self) -> Kernel:
        body = visit.transform(visit.transform(self.kernel.body, self._pair_up), self._statement)
        return replace(self.kernel, body=body, safe_values=self.safe_values)

    def _byte_rows(self, codes: Buffer) -> Buffer | None:
        """The tensor as bytes with the same axes, if each of its rows is whole bytes."""
        if codes.space is not Space.GLOBAL or not codes.shape:
            return None
        *outer, last = build.strides_of(codes)
        if build.as_int(last) != 1 or any(self.scope.divisor(n) % 2 for n in (*outer, codes.shape[-1])):
            return None
        shape = (*codes.shape[:-1], binary("floordiv", codes.shape[-1], 2))
        strides = codes.strides and (*(binary("floordiv", stride, 2) for stride in outer), last)
        view = replace(codes, shape=shape, strides=strides, base=self.packed[codes].root)
        if codes in self.kernel.safe_values:
            self.safe_values[view] = build.mul(self.kernel.safe_values[codes], const(0x11, UINT8))
        return view

    # Whole bytes

    def _pair_up(self, stmt: Stmt) -> Stmt | Block:
        loop = _Loop.of(stmt)
        if loop is None or self.rows.keys().isdisjoint(visit.buffers(loop.stmt.body)):
            return stmt
        before, body = self._fetch_pairs(loop)
        after: list[Stmt] = []
        if not any(isinstance(inner, Jump) for inner in visit.walk(body)):
            body = tuple(self._collect_pairs(loop, body, build.TRUE, after))
        return (*before, replace(loop.stmt, body=body), *after)

    def _is_movable(self, loop: _Loop, node: Expr) -> bool:
        """Whether an expression means the same, and is safe, in another loop over the same axes."""
        bound = {var for stmt in visit.walk(loop.stmt.body) for var in visit.bound_by(stmt)}
        if isinstance(loop.stmt, Parallel):
            bound.add(self.kernel.thread)
        steady = all(load.buffer.space is Space.GLOBAL and self._is_steady(loop, load) for load in node.loads)
        return steady and node.variables.isdisjoint(bound)

    def _is_steady(self, loop: _Loop, load: Load) -> bool:
        return not any(may_alias(load.buffer, x, self.context.facts) for x in visit.written(loop.stmt.body))

    def _paired(self, loop: _Loop, element: Load) -> tuple[Var, Load] | None:
        """The axis that runs along whole bytes of a row, and the byte when that axis counts bytes."""
        if element.buffer not in self.rows:
            return None
        *outer, last = (inlined(index, self.scope) for index in element.indices)
        if not all(self._is_movable(loop, index) for index in (*outer, last)):
            return None
        for axis, extent in zip(loop.axes, loop.extents, strict=True):
            origin = shortened(build.sub(last, axis), self.scope)
            fixed = all(axis not in index.variables for index in (*outer, origin))
            if fixed and extent % 2 == 0 and self.scope.divisor(origin) % 2 == 0:
                first = shortened(binary("floordiv", origin, 2), self.scope)
                return axis, build.load(self.rows[element.buffer], [*outer, build.add(first, axis)])
        return None

    def _fetch_pairs(self, loop: _Loop) -> tuple[list[Stmt], Block]:
        """Loops that read each byte once, and the body reading what they fetched."""
        fetches: list[Stmt] = []
        fetched: dict[Expr, Expr] = {}
        for load in dict.fromkeys(load for stmt in visit.walk(loop.stmt.body) for load in visit.loads_of(stmt)):
            if (paired := self._paired(loop, load)) and self._is_steady(loop, load):
                axis, byte = paired
                pairs = loop.temporary(f"{load.buffer.name}_pairs", loop.halved(axis))
                fetches += loop.over_pairs(axis, Store(build.load(pairs, loop.axes), byte, loc=loop.stmt.loc))
                fetched[load] = _half(loop.at(pairs, axis, binary("floordiv", axis, 2)), axis)
        return fetches, visit.rewrite_block(loop.stmt.body, lambda node: fetched.get(node, node))

    def _collect_pairs(self, loop: _Loop, body: Block, guard: Expr, after: list[Stmt]) -> Iterator[Stmt]:
        """The body writing temporaries; the loops that write these out in pairs go to `after`."""
        for stmt in body:
            if isinstance(stmt, If):
                inner = binary("and", guard, inlined(stmt.condition, self.scope))
                stmt = replace(stmt, body=tuple(self._collect_pairs(loop, stmt.body, inner, after)))
            elif isinstance(stmt, Store) and (paired := self._paired(loop, stmt.target)):
                axis, byte = paired
                if self._is_movable(loop, guard) and axis not in guard.variables and self._is_alone(loop, stmt):
                    codes = loop.temporary(f"{byte.buffer.name}_codes", loop.extents)
                    low, high = (loop.at(codes, axis, build.add(build.mul(axis, 2), n)) for n in (0, 1))
                    write = Store(byte, binary("or", low, binary("shl", high, 4)), loc=stmt.loc)
                    after += loop.over_pairs(axis, write if guard is build.TRUE else If(guard, (write,), loc=stmt.loc))
                    self.context.note("access", byte.buffer.name, "written in pairs", "it has 4-bit elements", stmt.loc)
                    stmt = replace(stmt, target=build.load(codes, loop.axes))
            yield stmt

    def _is_alone(self, loop: _Loop, store: Store) -> bool:
        """Whether nothing else in the loop can see that a store comes late."""
        targets = [target for stmt in visit.walk(loop.stmt.body) if (target := visit.target_of(stmt))]
        reads = [load for stmt in visit.walk(loop.stmt.body) for load in visit.loads_of(stmt)]
        own, facts = store.target.buffer, self.context.facts
        return sum(may_alias(access.buffer, own, facts) for access in (*targets, *reads)) == 1

    # Single elements

    def _offset(self, element: Load) -> Expr:
        if element.buffer.space is Space.POINTER:
            return element.indices[1]
        return build.flatten([cast(index, INT64) for index in element.indices], build.strides_of(element.buffer))

    def _unit(self, element: Load, dtype: DType) -> Load:
        """The byte or the word that holds an element, with no check of the element's own axes."""
        codes, per_unit = element.buffer, dtype.bits // 4
        if (codes, dtype) not in self.flat:
            view = replace(codes, dtype=dtype)
            if codes.space is Space.GLOBAL:
                last = self._offset(build.load(codes, [build.sub(extent, 1) for extent in codes.shape]))
                count = build.add(binary("floordiv", last, per_unit), 1)
                view = replace(view, shape=(count,), strides=None, base=self.packed[codes].root)
            self.flat[codes, dtype] = view
        address = element.indices[:1] if codes.space is Space.POINTER else ()
        return build.load(self.flat[codes, dtype], [*address, binary("floordiv", self._offset(element), per_unit)])

    def _inside(self, element: Load) -> Expr:
        if element.buffer.space is Space.POINTER:
            return build.TRUE
        return build.all_of(map(self.scope.simplify, build.bounds_tests(element)))

    def _read(self, node: Expr) -> Expr:
        if isinstance(node, Op) and node.name == "address" and not isinstance(node.args[0], Load):
            return Op("address", (node.args[0].loads[-1],), node.dtype)
        if not isinstance(node, Load) or node.buffer not in self.packed:
            return node
        if node.buffer in self.rows:
            *outer, last = node.indices
            return _half(build.load(self.rows[node.buffer], [*outer, binary("floordiv", last, 2)]), last)
        safe = self.kernel.safe_values.get(node.buffer, const(0, UINT8))
        return build.select(self._inside(node), _half(self._unit(node, UINT8), self._offset(node)), safe)

    def _statement(self, stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Store) or stmt.target.buffer not in self.packed:
            return visit.map_expressions(stmt, self.expression)
        element = Load(stmt.target.buffer, tuple(map(self.expression, stmt.target.indices)))
        offset, name = self._offset(element), element.buffer.name
        if element.buffer.space is Space.POINTER or element.buffer.root.name in self.context.facts.unaligned:
            byte = self._unit(element, UINT8)
            if element.buffer.space is Space.POINTER:
                address = build.add(cast(byte.indices[0], INT64), byte.indices[1])
            else:
                address = Op("address", (byte,), INT64)
            words = Buffer(name, UINT32, (const(1), const(1)), Space.POINTER, loc=stmt.loc)
            word = build.load(words, [binary("and", address, -4), 0])
            offset = build.add(build.mul(address, 2), binary("and", offset, 1))
        else:
            word = self._unit(element, UINT32)
        shift = build.mul(cast(binary("and", offset, 7), INT32), 4)
        self.context.note("access", name, "written with atomics", "a 4-bit store shares its byte with others", stmt.loc)
        writes = replace_bits(word, shift, 4, self.expression(stmt.value), stmt)
        return If(self._inside(element), tuple(writes), loc=stmt.loc)


def _half(byte: Expr, position: Expr) -> Expr:
    """The low half of a byte at an even position, else the high half."""
    shift = cast(build.mul(binary("floormod", position, 2), 4), UINT8)
    return binary("and", binary("shr", byte, shift), const(15, UINT8))
