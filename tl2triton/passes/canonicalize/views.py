"""Gives each on-chip buffer and its views one storage, and turns the views into index maps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import DType, integer
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Gemm, Layout, Let, Stmt, Store
from tl2triton.passes.analysis.rewriting import allocate, replace_bits, shortened, through_temporary, whole_scope
from tl2triton.passes.context import Context

_BITWISE_ATOMICS = ("exchange", "load", "store", "and", "or", "xor")


def resolve_views(kernel: Kernel, context: Context) -> Kernel:
    """Afterwards no on-chip buffer has a base."""
    touched = [buffer for buffer in visit.buffers(kernel.body) if buffer.on_chip]
    roots = dict.fromkeys(buffer.base for buffer in touched if buffer.base)
    if not roots:
        return kernel
    homes: dict[Buffer, Buffer] = {}
    for root in roots:
        aliases = sorted((buffer for buffer in touched if buffer.root is root), key=lambda b: b is not root)
        home = _storage(root, aliases, kernel.body)
        homes.update(dict.fromkeys(aliases, home))
        for view in (alias for alias in aliases if alias.base):
            decision = f"an index map onto {home.name}, held as {home.dtype}{list(home.dims)}"
            context.note("buffer", view.name, decision, "it is a view", view.loc)
    body = _Resolver(homes, whole_scope(kernel, context)).block(kernel.body)
    return replace(kernel, body=body, owners=_owners(kernel, homes))


def _bits(buffer: Buffer) -> int:
    """How far a buffer reaches from the start of its root."""
    last = build.flatten([size - 1 for size in buffer.dims], build.strides_of(buffer))
    return ((build.as_int(last) or 0) + 1) * buffer.dtype.bits


def _storage(root: Buffer, aliases: Sequence[Buffer], body: Block) -> Buffer:
    """Elements are as wide as an atomic's, else as the narrowest write, so that writes seldom share an element."""
    writes = [(stmt, t.buffer) for stmt in visit.walk(body) if (t := visit.target_of(stmt)) and t.buffer in aliases]
    writes.sort(key=lambda write: (write[1].dtype.bits, not isinstance(write[0], Gemm), write[1] is not root))
    atomics = [(stmt, buffer) for stmt, buffer in writes if isinstance(stmt, Atomic)]
    arithmetic = [buffer for stmt, buffer in atomics if stmt.op not in _BITWISE_ATOMICS]
    model = (*arithmetic, *(buffer for _, buffer in (*atomics, *writes)), *aliases)[0]
    # Float arithmetic, which selecting from a tile may use, does not keep every bit pattern.
    keeps_type = arithmetic or all(alias.dtype is model.dtype for alias in aliases)
    dtype = model.dtype if keeps_type else integer(model.dtype.bits, signed=False)
    count = -(-max(map(_bits, aliases)) // dtype.bits)
    dims = model.dims if model.strides is None and model.count == count else (count,)
    if root.strides is None and (dtype, dims) == (root.dtype, root.dims):
        return root
    return allocate(root.name, dtype, dims, root.space, root)


def _reshaped(indices: Sequence[Expr], old: Sequence[int], new: Sequence[int]) -> list[Expr]:
    """The same row-major position in another shape. Runs of dimensions with equal products are mapped apart."""
    for i in range(1, len(old)):
        for j in range(1, len(new)):
            if math.prod(old[i:]) == math.prod(new[j:]):
                return [*_reshaped(indices[:i], old[:i], new[:j]), *_reshaped(indices[i:], old[i:], new[j:])]
    return list(build.unflatten(build.flatten(indices, build.row_major(old)), new))


def _owners(kernel: Kernel, homes: dict[Buffer, Buffer]) -> dict[Buffer, Layout]:
    owners = dict(kernel.owners)
    for old, layout in kernel.owners.items():
        home = next((home for alias, home in homes.items() if alias.root is old.root), old)
        if home not in owners and home.count == old.count and old.strides is None:
            axes = tuple(Var("i") for _ in home.dims)
            places = dict(zip(layout.axes, _reshaped(axes, home.dims, old.dims), strict=True))
            owners[home] = Layout(axes, visit.substitute(layout.thread, places))
    return owners


def _unsigned(dtype: DType) -> DType:
    return integer(dtype.bits, signed=False)


class _Resolver:
    def __init__(self, homes: dict[Buffer, Buffer], scope: Scope) -> None:
        self.homes = {buffer: home for buffer, home in homes.items() if buffer is not home}
        self.scope = scope
        self.expression = visit.bottom_up(self._resolved)
        self._viewed: dict[Expr, Load] = {}

    def block(self, body: Sequence[Stmt]) -> Block:
        return visit.transform(tuple(body), self._statement)

    def _place(self, load: Load, part: int = 0) -> tuple[Load, Expr]:
        """The stored element that holds an element, or its n-th `part`, and the bit at which it starts there."""
        view, home = load.buffer, self.homes[load.buffer]
        indices, dims = list(load.indices), list(view.dims)
        parts, packed = view.dtype.bits // home.dtype.bits, home.dtype.bits // view.dtype.bits
        if view.strides is not None or not dims or (packed and dims[-1] % packed):
            indices, dims = [build.flatten(indices, build.strides_of(view))], [_bits(view) // view.dtype.bits]
        shift = build.as_expr(0)
        if packed > 1:
            shift = build.mul(build.binary("floormod", indices[-1], packed), view.dtype.bits)
            indices[-1], dims[-1] = build.binary("floordiv", indices[-1], packed), dims[-1] // packed
        else:
            indices[-1], dims[-1] = build.add(build.mul(indices[-1], parts), part), dims[-1] * parts
        mapped = [shortened(index, self.scope) for index in _reshaped(indices, dims, home.dims)]
        return build.load(home, mapped), shortened(shift, self.scope)

    def _resolved(self, node: Expr) -> Expr:
        if isinstance(node, Op) and node.name == "address" and not isinstance(node.args[0], Load):
            element, shift = self._place(self._viewed[node.args[0]])
            return build.add(Op(node.name, (element,), node.dtype), build.binary("floordiv", shift, 8))
        if not isinstance(node, Load) or node.buffer not in self.homes:
            return node
        self._viewed[value := self._read(node)] = node
        return value

    def _read(self, node: Load) -> Expr:
        stored, bits = self.homes[node.buffer].dtype, _unsigned(node.dtype)
        element, shift = self._place(node)
        if stored.bits == bits.bits:
            return build.reinterpret(element, node.dtype)
        if stored.bits > bits.bits:
            word = build.reinterpret(element, _unsigned(stored))
            field = build.binary("shr", word, build.cast(shift, word.dtype))
            return build.reinterpret(build.cast(field, bits), node.dtype)
        parts = (build.reinterpret(self._place(node, n)[0], _unsigned(stored)) for n in range(bits.bits // stored.bits))
        fields = (build.binary("shl", build.cast(part, bits), n * stored.bits) for n, part in enumerate(parts))
        return build.reinterpret(reduce(lambda a, b: build.binary("or", a, b), fields), node.dtype)

    def _statement(self, stmt: Stmt) -> Stmt | Iterator[Stmt] | Block:
        target = visit.target_of(stmt)
        if target is None or target.buffer not in self.homes or self.homes[target.buffer].dtype is target.dtype:
            return visit.map_expressions(stmt, self.expression)
        if isinstance(stmt, Store | Atomic):
            element = Load(target.buffer, tuple(map(self.expression, target.indices)))
            stmt = replace(stmt, target=element, value=self.expression(stmt.value))
            return self._store(stmt) if isinstance(stmt, Store) else self._atomic(stmt)
        steps = through_temporary(stmt, target.dtype)
        for step in steps:
            self.scope.bind(step)
        return self.block(steps)

    def _store(self, stmt: Store) -> Iterator[Stmt]:
        target, home = stmt.target, self.homes[stmt.target.buffer]
        if home.dtype.bits == target.dtype.bits:
            yield replace(stmt, target=self._place(target)[0], value=build.reinterpret(stmt.value, home.dtype))
            return
        indices = list(target.indices)
        for position, index in enumerate(indices):
            if any(load.buffer is home for load in index.loads):
                indices[position] = held = Var("index", index.dtype)
                yield Let(held, index, loc=stmt.loc)
        target = build.load(target.buffer, indices)
        bits = Var(f"{target.buffer.name}_bits", _unsigned(target.dtype))
        yield Let(bits, build.reinterpret(stmt.value, bits.dtype), loc=stmt.loc)
        if home.dtype.bits > target.dtype.bits:
            if not home.dtype.is_integer:
                raise self._mixed(stmt)
            yield from replace_bits(*self._place(target), target.dtype.bits, bits, stmt)
        for part in range(target.dtype.bits // home.dtype.bits):
            field = build.cast(build.binary("shr", bits, part * home.dtype.bits), _unsigned(home.dtype))
            yield replace(stmt, target=self._place(target, part)[0], value=build.reinterpret(field, home.dtype))

    def _atomic(self, stmt: Atomic) -> Iterator[Stmt]:
        own, stored = stmt.target.dtype, self.homes[stmt.target.buffer].dtype
        on_bits = stmt.op in ("exchange", "load", "store")
        on_integers = stmt.op not in ("max", "min") and own.is_integer and stored.is_integer
        if own.bits != stored.bits or not (on_bits or on_integers):
            raise self._mixed(stmt)
        old = Var(stmt.result.name, stored) if stmt.result else None
        yield replace(stmt, target=self._place(stmt.target)[0], value=build.reinterpret(stmt.value, stored), result=old)
        if stmt.result and old:
            yield Let(stmt.result, build.reinterpret(old, own), loc=stmt.loc)

    def _mixed(self, stmt: Store | Atomic) -> UnsupportedError:
        home = self.homes[stmt.target.buffer]
        return UnsupportedError(
            f"{home.name} takes {home.dtype} atomics, and is also updated here as {stmt.target.dtype}",
            stmt.loc,
            "give the two uses separate buffers",
        )
