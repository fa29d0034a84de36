"""Joins accesses to neighbouring elements into ones of up to 16 bytes.

A read moves up to the first of its group, and a write down to where something may need it. That also lets later loads
start before earlier stores, which the assembler cannot tell apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tl2triton.backends.gluon import ptx, ssa, words
from tl2triton.backends.gluon.assembly import operands as assembly_operands
from tl2triton.backends.gluon.memory import Memory, memory_type
from tl2triton.backends.gluon.products import PTX_TYPES
from tl2triton.backends.gluon.ssa import Fetch, Guard, Node, Place, Read, Transfer, Write
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, FLOAT32, UINT16
from tl2triton.ir.expr import Expr, Space, Var
from tl2triton.lir.nodes import Assembly

_HELD_BYTES = 256
"""How much a thread may have waiting to be written."""
_LOOK_BACK = 256
_LONG_RUN = 4
"""The fewest elements whose joining pays for a branch."""


@dataclass(eq=False)
class _Group:
    """Accesses of one kind inside one aligned run of `width` bytes, by their offsets."""

    width: int
    writes_before: int
    members: dict[int, Transfer] = field(default_factory=dict)


def _size(node: Transfer) -> int:
    return memory_type(node.place.buffer).bits // 8


def _is_atomic(node: Node) -> bool:
    return isinstance(node, ssa.Instruction) and node.assembly.name.startswith(("atom_", "red_"))


class Vectorizer:
    def __init__(self, builder: Memory) -> None:
        self.builder = builder
        self.zero_unless: dict[Var, Guard] = {}
        """For each value that was read, conditions without which it is zero."""

    def block(self, body: ssa.Block) -> ssa.Block:
        out: list[Node | _Group] = []
        reading: dict[object, _Group] = {}
        writing: dict[object, _Group] = {}
        writes: list[Transfer] = []
        defined: dict[Var, int] = {}

        def flush(keys: list[object]) -> None:
            for key in keys:
                out.append(group := writing.pop(key))
                writes.extend(group.members.values())

        for node in body:
            if isinstance(node, Transfer):
                key, width = self._key(node)
                flush([k for k, group in writing.items() if self._any_clash(group, node)])
                if isinstance(node, Read):
                    group = reading.get(key)
                    between = writes[group.writes_before :] if group else []
                    if (
                        not group
                        or len(between) > _LOOK_BACK
                        or any(self._clash(x, node) for x in between)
                        or not self._may_join(group, node, defined)
                    ):
                        out.append(group := _Group(width, len(writes)))
                        reading[key] = group
                        defined[group] = len(out)  # type: ignore[index]
                    defined[node.result] = defined[group]  # type: ignore[index]
                else:
                    flush([key] if key in writing and node.place.offset in writing[key].members else [])
                    group = writing.setdefault(key, _Group(width, 0))
                group.members[node.place.offset] = node
                if not isinstance(node, Read) and len(writing) * width > _HELD_BYTES:
                    full = [
                        k
                        for k, x in writing.items()
                        if len(x.members) * _size(next(iter(x.members.values()))) == x.width
                    ]
                    flush(full[:1] or list(writing)[: len(writing) > 4 * _HELD_BYTES // 16])
                continue
            if not isinstance(node, ssa.Define) and not (isinstance(node, ssa.Instruction) and not node.acts):
                flush(list(writing))
                reading = {key: x for key, x in reading.items() if _is_atomic(node) and self._is_constant(x)}
            out.append(ssa.map_blocks(node, self.block))
            defined |= dict.fromkeys(
                (node.var,) if isinstance(node, ssa.Define) else getattr(node, "results", ()), len(out)
            )
        flush(list(writing))
        written = (self._written(x.members.values(), x.width) if isinstance(x, _Group) else (x,) for x in out)
        return tuple(node for nodes in written for node in nodes)

    def _is_constant(self, group: _Group) -> bool:
        return next(iter(group.members.values())).place.buffer in self.builder.constant

    def _key(self, node: Transfer) -> tuple[object, int]:
        place, width = node.place, node.place.alignment
        extra: object = self._conditions(node)
        if self._is_optimistic(node):
            extra = None
        elif isinstance(node, Fetch):
            shift = node.source.offset - place.offset
            width = min(width, node.source.alignment, shift & -shift or width)
            extra = node.guard, node.checks, replace(node.source, offset=shift)
        elif isinstance(node, Write) and node.adds:
            is_wide = self.builder.context.facts.target.capability >= 90 and not place.buffer.on_chip
            width, extra = width if is_wide else min(width, 4), (node.guard, "add")
        return (type(node), replace(place, offset=place.offset // width), extra), width

    def _conditions(self, node: Transfer) -> object:
        """What the members of one access must have in common."""
        if isinstance(node, Read):
            return node.checks, None if node.place.buffer in self.builder.constant else node.guard
        return node.guard

    def _is_optimistic(self, node: Transfer) -> bool:
        """Whether it is joined with neighbours under other conditions, for the threads in which they all hold."""
        is_plain = isinstance(node, Read) or (isinstance(node, Write) and not node.adds)
        return is_plain and node.place.buffer.space is Space.GLOBAL and not self.builder.plan.products

    @staticmethod
    def _may_join(group: _Group, node: Read, defined: dict[Var, int]) -> bool:
        """A guard that differs from the group's must be known where the group stands."""
        tests = (*node.guard, *node.checks)
        known = all(defined.get(var, 0) < defined[group] for test in tests for var in test.variables)  # type: ignore[index]
        return known and node.place.offset not in group.members

    def _any_clash(self, group: _Group, node: Transfer) -> bool:
        first = next(iter(group.members.values()))
        is_related = (
            self.builder.may_alias(first.place.buffer, node.place.buffer)
            or isinstance(node, Fetch)
            or isinstance(first, Fetch)
        )
        return is_related and any(self._clash(member, node) for member in group.members.values())

    def _clash(self, write: Transfer, node: Transfer) -> bool:
        """Whether a later access must stay after a write."""
        a, b = write.iteration, node.iteration
        if a and b and a[0] is b[0] and a != b and write.place.buffer not in self.builder.plan.private:
            return False
        if isinstance(write, Write) and isinstance(node, Write) and write.adds and node.adds:
            return False
        pairs = [(write.place, node.place)]
        pairs += [(write.place, node.source)] if isinstance(node, Fetch) else []
        pairs += [(write.source, node.place)] if isinstance(write, Fetch) and not isinstance(node, Read) else []
        return any(self._overlap(a, b) for a, b in pairs)

    def _overlap(self, a: Place, b: Place) -> bool:
        if a.buffer is b.buffer and a.base is b.base and a.start is b.start:
            return a.offset == b.offset
        return self.builder.may_alias(a.buffer, b.buffer)

    def _written(self, members: Iterable[Transfer], widest: int) -> Iterator[Node]:
        """The widest aligned runs that a group has all of."""
        places = {node.place.offset: node for node in members}
        offsets, size = sorted(places), _size(next(iter(places.values())))
        while offsets:
            width = widest
            while width > size and (
                offsets[0] % width or offsets[: width // size] != list(range(offsets[0], offsets[0] + width, size))
            ):
                width //= 2
            count = max(width // size, 1)
            run, offsets = [places[offset] for offset in offsets[:count]], offsets[count:]
            start = (run[0].source if isinstance(run[0], Fetch) else run[0].place).start
            alike = defaultdict(list)
            for node in run:
                alike[self._conditions(node)].append(node)
            if len(alike) > 1 and count >= _LONG_RUN:
                yield from self._if_whole(run, size)
            elif len(alike) > 1:
                yield from (node for part in alike.values() for node in self._written(part, width))
            elif start is None or count == 1 or (run[0].place.buffer.on_chip and not isinstance(run[0], Fetch)):
                yield from self._run(run, size)
            else:
                # Only the running kernel knows how an address that it has loaded or computed is aligned.
                is_aligned = build.binary("eq", build.binary("and", start, size * count - 1), 0)
                yield from self._either(is_aligned, "is_aligned", run, run, size)

    def _if_whole(self, run: list[Transfer], size: int) -> Iterator[Node]:
        """Few threads are at the edge of a tensor or a mask."""
        tests = [test for node in run for test in (*node.guard, *getattr(node, "checks", ()))]
        whole = [replace(x, guard=(), checks=()) if isinstance(x, Read) else replace(x, guard=()) for x in run]
        return self._either(build.all_of(dict.fromkeys(tests)), "is_whole", whole, run, size)

    def _either(self, holds: Expr, name: str, whole: list[Transfer], run: list[Transfer], size: int) -> Iterator[Node]:
        """One access to `whole` where a condition holds, and elsewhere one for each element of `run`."""
        first, each = run[0], max(4 // size, 1)
        yield (test := ssa.Instruction(ptx.OPAQUE, (holds,), (Var(name, BOOL),), acts=False, loc=first.loc))
        parts = [replace(x, result=Var(x.result.name, x.result.dtype)) if isinstance(x, Read) else x for x in run]
        wide, singly = list(self._run(whole, size)), tuple(node for part in parts for node in self._run([part], size))
        if not isinstance(first, Read):
            yield ssa.Branch(test.results[0], tuple(wide), singly, (), loc=first.loc)
            return
        load, *fields = wide
        assert isinstance(load, ssa.Instruction)
        own = tuple(Var(word.name, word.dtype) for word in load.results)
        packed = (words.packed([x.result for x in parts[n : n + each]]) for n in range(0, len(parts), each))  # type: ignore[attr-defined]
        joins = tuple(map(ssa.Join, load.results, own, packed))
        yield ssa.Branch(test.results[0], (replace(load, results=own),), singly, joins, loc=first.loc)
        yield from fields

    def _run(self, run: list[Transfer], size: int) -> Iterator[Node]:
        first, total = run[0], size * len(run)
        if isinstance(first, Read):
            yield from self._read(first, run, size)  # type: ignore[arg-type]
        elif isinstance(first, Write):
            yield self._write(first, [node.value for node in run], size)  # type: ignore[attr-defined]
        elif isinstance(first, Fetch) and total >= 4:
            amount = [build.select(build.all_of(first.checks), total, 0)] * bool(first.checks)
            assembly = ptx.copy_async(total, bool(first.guard), bool(first.checks))
            yield self._instruction(assembly, first, first.guard, self.builder.address(first.source), *amount)
        elif isinstance(first, Fetch):
            reads = [
                Read(x.source, (), (*x.guard, *x.checks), Var("value", memory_type(x.source.buffer)), loc=x.loc)
                for x in run
                if isinstance(x, Fetch)
            ]
            yield from self._read(reads[0], reads, size)
            yield self._write(
                Write(first.place, first.guard, reads[0].result, loc=first.loc), [x.result for x in reads], size
            )

    def _instruction(self, assembly: Assembly, node: Transfer, guard: Guard, *args: Expr) -> ssa.Instruction:
        operands = self.builder.address(node.place), *args, *[build.all_of(guard)] * bool(guard)
        results = tuple(Var(f"{node.place.buffer.name}_bits", dtype) for dtype in assembly.results)
        return ssa.Instruction(assembly, assembly_operands(assembly, operands), results, acts=not results, loc=node.loc)

    def _read(self, first: Read, run: list[Read], size: int) -> Iterator[Node]:
        """Where the guards differ, the run is read if any of them holds."""
        common = [test for test in first.guard if all(test in node.guard for node in run)]
        others = dict.fromkeys(
            build.unary("not", build.all_of(x for x in node.guard if x not in common)) for node in run
        )
        guard = tuple(
            x
            for x in dict.fromkeys((*common, build.unary("not", build.all_of(others)), *first.checks))
            if x is not build.TRUE
        )
        buffer = first.place.buffer
        kind = "nc" if buffer in self.builder.constant else ""
        load = self._instruction(ptx.load(_space(first), size * len(run), size, bool(guard), kind), first, guard)
        yield load
        for position, node in enumerate(run):
            word, place = divmod(position, max(4 // size, 1))
            self.zero_unless[node.result] = guard
            yield ssa.Define(node.result, words.field(load.results[word], place, node.result.dtype), loc=node.loc)

    def _write(self, first: Write, values: list[Expr], size: int) -> Node:
        each, guarded, dtype = max(4 // size, 1), bool(first.guard), first.value.dtype
        packed = [words.packed(values[n : n + each]) for n in range(0, len(values), each)]
        if not first.adds:
            assembly = ptx.store(_space(first), size * len(values), size, guarded)
        elif size * len(values) >= 4:
            assembly = ptx.add_vector(
                _space(first), "f32" if dtype is FLOAT32 else f"{PTX_TYPES[dtype]}x2", len(packed), guarded
            )
        else:
            assembly = ptx.atomic(_space(first), "relaxed.gpu", f"add.noftz.{PTX_TYPES[dtype]}", UINT16, False, guarded)
            packed = [build.cast(packed[0], UINT16)]
        return self._instruction(assembly, first, first.guard, *packed)


def _space(node: Transfer) -> str:
    return "global" if not node.place.buffer.on_chip else "shared::cluster" if node.place.start else "shared"
