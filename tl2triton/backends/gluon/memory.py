"""A thread's expressions, with their reads, and its writes: of registers, shared memory and global memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from tl2triton.backends.emit.pointers import stored_type
from tl2triton.backends.gluon import ssa
from tl2triton.backends.gluon.builder import Builder, Register
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.prefetch import source_of
from tl2triton.backends.gluon.proxies import proxies
from tl2triton.backends.gluon.shared import CHUNK, element_offset
from tl2triton.backends.gluon.ssa import Guard, Place
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.dtypes import BOOL, INT32, INT64, UINT8, DType
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Op, Space, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

SHARED = Var("shared")
"""The address of the block's shared memory."""


def memory_type(buffer: Buffer) -> DType:
    return UINT8 if buffer.dtype is BOOL else buffer.dtype if buffer.on_chip else stored_type(buffer)


def index_type(dtype: DType) -> DType:
    """The signed type in which a thread counts with integers of this one."""
    return INT32 if dtype is INT32 or dtype.bits < 32 else INT64


class Memory(Builder):
    def __init__(self, kernel: Kernel, context: Context, plan: Plan, scope: Scope) -> None:
        super().__init__(kernel, context, plan, scope)
        written = visit.written(kernel.body)
        tensors = (buffer for buffer in visit.buffers(kernel.body) if buffer.space is Space.GLOBAL)
        self.constant = {x for x in tensors if not any(may_alias(x, other, context.facts) for other in written)}
        """The tensors that nothing changes."""
        self.slot = 0
        self.iteration: tuple[object, int] | None = None
        self.writer: Expr = build.TRUE
        """Of the threads that run one iteration, picks the one that changes memory."""
        self.starts: dict[Buffer, Var] = {}
        """The address of each tensor that the kernel is given."""
        self._bases: dict[object, Expr] = {}
        self.fetched: dict[tuple[Load, int], Expr] = {}
        self.gathered: dict[Load, list[Expr]] = {}
        """The elements that ldmatrix has read for some slots, and those that stmatrix is to write."""
        self.operands: dict[Var, list[Expr]] = {}
        """The registers that each running product reads."""
        self.channels, self.has_roles = plan.channels, any(map(is_event, visit.walk(kernel.body)))
        self.asynchronously_read, self.touched_by_threads, self.written_by_threads, self.handed_over = proxies(
            kernel, plan
        )

    def slots(
        self, axes: Sequence[Var], layout: Layout, numbers: Iterable[int], independent: bool = False
    ) -> Iterator[tuple[int, Expr]]:
        """Enters each of a layout's slots that some thread has. Gives its number, and the test for those threads."""
        run = object()
        for slot in numbers:
            valid = layout.valid[:, slot] & self.active
            if valid.any():
                self.spend()
                for axis, column in zip(axes, layout.index[:, :, slot], strict=True):
                    self.values[axis] = build.cast(self.formula(column, valid), axis.dtype)
                self.slot, self.iteration = slot, (run, slot) if independent else None
                test = self.among(valid)
                with self.guarded(test):
                    self.writer = self.among(layout.primary.valid[:, slot])
                yield slot, test
        self.slot, self.iteration, self.writer = 0, None, build.TRUE

    # Expressions

    def evaluate(self, node: Expr, done: dict[Expr, Expr] | None = None) -> Expr:
        if isinstance(node, Var | Const):
            return self.values.get(node, node) if isinstance(node, Var) else node
        done = {} if done is None else done
        if node not in done:
            done[node] = self._evaluated(node, done)
        return done[node]

    def _evaluated(self, node: Expr, done: dict[Expr, Expr]) -> Expr:
        if isinstance(node, Load):
            return self.read(node, done)
        assert isinstance(node, Op)
        if node.name == "address":
            assert isinstance(node.args[0], Load)
            return build.cast(self.address(self.place(node.args[0], done)[0]), node.dtype)
        first = self.evaluate(node.args[0], done)
        if node.name == "select":
            arms = zip(node.args[1:], (first, build.unary("not", first)), strict=True)
            return build.select(first, *(self._where(test, arm, done) for arm, test in arms))
        if node.dtype is BOOL and node.name in ("and", "or"):
            second = self._where(first if node.name == "and" else build.unary("not", first), node.args[1], done)
            return build.binary(node.name, first, second)
        return self.operation(node, [first, *(self.evaluate(arg, done) for arg in node.args[1:])])

    def _where(self, test: Expr, node: Expr, done: dict[Expr, Expr]) -> Expr:
        if test is build.FALSE:
            return build.const(0, node.dtype)
        with self.guarded(test):
            return self.evaluate(node, dict(done)) if self.active.any() else build.const(0, node.dtype)

    # Addresses

    def start(self, buffer: Buffer) -> Var:
        return self.starts.setdefault(buffer.root, Var(f"{buffer.root.name}_address", INT64))

    def _offset_type(self, buffer: Buffer) -> DType:
        extents, strides = ([build.as_int(n) for n in part] for part in (buffer.shape, build.strides_of(buffer)))
        if None in extents or None in strides:
            return INT64 if self.context.facts.wide else INT32
        reach = sum((n or 0) * abs(stride or 0) for n, stride in zip(extents, strides, strict=True))
        return INT64 if reach > INT32.highest else INT32

    def place(self, load: Load, done: dict[Expr, Expr] | None = None) -> tuple[Place, Guard]:
        """Where an element is, and the tests of its indices that cannot be decided here."""
        buffer, scope, size = load.buffer, self.scope, memory_type(load.buffer).bits // 8
        if buffer.space in (Space.SHARED, Space.BARRIER):
            offset = build.cast(element_offset(load, self.plan.storage[buffer]), INT32)
            return self._place(buffer, scope.linear(self.evaluate(offset, done)) + self._slot(buffer), INT32, CHUNK), ()
        values = (self.evaluate(index, done) for index in load.indices)
        indices = [build.cast(value, index_type(value.dtype)) for value in values]
        if buffer.space is Space.POINTER:
            start = self.named(build.cast(indices[0], INT64), "address")
            return self._place(buffer, scope.linear(indices[1]), INT64, CHUNK, start), ()
        dtype, form, tests = self._offset_type(buffer), Linear(), []
        strides = buffer.strides or build.row_major([build.cast(extent, dtype) for extent in buffer.shape])
        for index, extent, stride in zip(indices, buffer.shape, strides, strict=True):
            along, step = scope.linear(index), scope.linear(stride)
            if step.constant is not None:
                form += along * step.constant
            else:
                moving = self._expression(Linear(along.terms), dtype)
                form += scope.linear(build.mul(moving, build.cast(stride, dtype))) + step * along.offset
            tests += [build.binary("ge", index, 0), build.binary("lt", index, extent)]
        # A read may be joined with one under another guard, so its checks take no guard for granted.
        active, self.active = self.active, self.reaching
        checks = [self.compared(test) if isinstance(test, Op) else test for test in tests]
        self.active = active
        aligned = size if buffer.root.name in self.context.facts.unaligned else CHUNK
        return self._place(buffer, form, dtype, aligned), tuple(x for x in checks if x is not build.TRUE)

    def _slot(self, buffer: Buffer) -> Linear:
        """The elements before the slot of a ring that is held."""
        if not (channel := self.channels.get(buffer)) or self.plan.stages[channel] == 1:
            return Linear()
        slot = self.defined(self.register((channel.slot, 0)), channel.slot.name)
        if isinstance(slot, Var):
            self.top.bind_range(slot, 0, self.plan.stages[channel])
        return self.top.linear(slot) * (self.plan.storage[buffer].stride * 8 // memory_type(buffer).bits)

    def unswizzled(self, place: Place) -> Expr:
        """The address that the asynchronous units take for a place in shared memory. They swizzle it themselves."""
        start = build.add(
            place.start or SHARED, build.mul(build.cast(place.base, INT32), memory_type(place.buffer).bits // 8)
        )
        return build.add(start, self.plan.storage[place.buffer].offset + place.offset)

    def _expression(self, form: Linear, dtype: DType) -> Expr:
        """One expression for a sum, in whatever order its terms come."""
        key = frozenset(form.terms.items()), dtype
        if key not in self._bases:
            is_wide = any(
                atom.dtype.highest > INT32.highest or abs(c) > INT32.highest for atom, c in form.terms.items()
            )
            self._bases[key] = form.expr(INT64 if is_wide else dtype)
        return self._bases[key]

    def _place(self, buffer: Buffer, form: Linear, dtype: DType, aligned: int, start: Expr | None = None) -> Place:
        terms, size = Linear(form.terms), memory_type(buffer).bits // 8
        alignment = math.gcd(self.scope.divisor_of(terms) * size, aligned)
        return Place(buffer, self._expression(terms, dtype), form.offset * size, alignment, start)

    def address(self, place: Place) -> Expr:
        """A generic address, or one in the window of shared memory."""
        size = memory_type(place.buffer).bits // 8
        if not place.buffer.on_chip:
            start = build.add(place.start or self.start(place.buffer), build.mul(build.cast(place.base, INT64), size))
            return build.add(start, build.const(place.offset, INT64))
        storage, base = self.plan.storage[place.buffer], build.cast(place.base, INT32)
        if not storage.swizzle:
            return self.unswizzled(place)
        # Whole periods of the swizzle can be added after it.
        period, mask = 8 * storage.swizzle, storage.swizzle - CHUNK
        whole, rest = (self.top.linear(base) * size).divmod(period)
        low, part = self._expression(Linear(rest.terms), INT32), (rest.offset + place.offset) % period
        fixed = storage.offset + whole.offset * period + rest.offset + place.offset - part
        if (values := self.static(low)) is not None and not (values & part).any():
            flipped = part ^ (part >> 3 & mask)
            low, fixed = build.binary("xor", _swizzled(low, mask), flipped & mask), fixed + (flipped & ~mask)
        else:
            low = _swizzled(build.add(low, part), mask)
        return build.add(
            build.add(build.add(place.start or SHARED, low), self._expression(Linear(whole.terms) * period, INT32)),
            fixed,
        )

    # Registers

    def registers_of(self, buffer: Buffer) -> list[Register]:
        count = self.plan.layouts[buffer].slots if buffer.space is Space.FRAGMENT else buffer.count
        return [(buffer, n) for n in range(count)]

    def _fragment(self, load: Load) -> Register | None:
        registers = self.plan.registers[load.buffer]
        step = tuple(build.as_int(self.values[var]) for var in registers.counters)
        number = int(registers.of_step[step][self.slot]) if step in registers.of_step else -1  # type: ignore[index]
        return (load.buffer.root, number) if number >= 0 else None

    def _candidates(self, load: Load, done: dict[Expr, Expr] | None) -> tuple[Expr, Sequence[int]]:
        """The position of an element of a local array, and the values that it may have."""
        position = self.evaluate(build.flatten(load.indices, build.strides_of(load.buffer)), done)
        if (number := build.as_int(position)) is not None:
            return position, [number] * (0 <= number < load.buffer.count)
        form = self.scope.linear(position)
        (low, high), step = self.scope.range_of(form), abs(self.scope.divisor_of(Linear(form.terms))) or 1
        inside = range(max(low, 0), min(high + 1, load.buffer.count))
        return self.named(position, "position"), [n for n in inside if (n - form.offset) % step == 0]

    def _chosen(self, position: Expr, numbers: Sequence[int], buffer: Buffer) -> Expr:
        if len(numbers) < 2:
            return self.register((buffer, numbers[0])) if numbers else build.const(0, buffer.dtype)
        half = len(numbers) // 2
        arms = self._chosen(position, numbers[:half], buffer), self._chosen(position, numbers[half:], buffer)
        return self.named(
            build.select(build.binary("lt", position, build.const(numbers[half], position.dtype)), *arms), buffer.name
        )

    # Reading and writing

    def read(self, load: Load, done: dict[Expr, Expr] | None = None) -> Expr:
        buffer = load.buffer
        if buffer.space is Space.FRAGMENT:
            key = self._fragment(load)
            return self.register(key) if key else build.const(0, load.dtype)
        if buffer.space is Space.LOCAL:
            return self._chosen(*self._candidates(load, done), buffer)
        if fetched := self.fetched.get((load, self.slot)):
            return fetched
        place, checks = self.place(load, done)
        safe = self.kernel.safe_value(buffer)
        value: Expr = build.const(0, memory_type(buffer))
        if build.FALSE not in checks:
            known = self.known if buffer in self.constant else self.recent.setdefault(buffer, {})
            value = (
                known.get((place, checks, ()))
                or known.get((place, checks, self.guard))
                or Var(buffer.name, value.dtype)
            )
            if (place, checks, ()) not in known and (place, checks, self.guard) not in known:
                assert isinstance(value, Var)
                known[place, checks, self.guard] = value
                self.add(ssa.Read(place, self.guard, checks, value, iteration=self.iteration, loc=self.loc))
        value = build.cast(value, load.dtype)
        return (
            value
            if safe is None
            else build.select(build.all_of(checks), value, build.cast(self.evaluate(safe), load.dtype))
        )

    def write(self, target: Load, value: Expr) -> None:
        buffer = target.buffer
        if buffer.space is Space.FRAGMENT:
            if key := self._fragment(target):
                self.registers[key] = self.named(value, buffer.name)
        elif buffer.space is Space.LOCAL:
            (position, numbers), value = self._candidates(target, None), self.named(value, buffer.name)
            for number in numbers:
                chosen = (
                    build.TRUE
                    if len(numbers) == 1
                    else build.binary("eq", position, build.const(number, position.dtype))
                )
                self.registers[buffer, number] = self.named(
                    build.select(chosen, value, self.register((buffer, number))), buffer.name
                )
        elif target in self.gathered:
            self.gathered[target].append(self.named(value, buffer.name))
        elif found := self.destination(target):
            value = self.named(build.cast(value, memory_type(buffer)), buffer.name)
            self.add(ssa.Write(*found, value, iteration=self.iteration, loc=self.loc))
            self._remember(target, value)

    def _remember(self, target: Load, value: Expr) -> None:
        """A read of what a thread has just written would keep the write from joining its neighbours."""
        if self.writer is not build.TRUE or target.buffer.space is not Space.GLOBAL:
            return
        if not any(may_alias(x.buffer, target.buffer, self.context.facts) for x in target.loads[:-1]):
            place, checks = self.place(target)
            held = build.select(build.all_of(checks), value, build.const(0, value.dtype))
            self.recent.setdefault(target.buffer, {})[place, checks, self.guard] = held

    def destination(self, target: Load) -> tuple[Place, Guard] | None:
        """The place and the whole guard of a write to memory, unless it never happens."""
        place, checks = self.place(target)
        writer = () if target.buffer in self.plan.private else conjuncts(self.writer)
        guard = tuple(dict.fromkeys((*self.guard, *writer, *checks)))
        self.recent = {x: known for x, known in self.recent.items() if not self.may_alias(x, target.buffer)}
        return None if build.FALSE in guard else (place, guard)

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        if a.on_chip and b.on_chip:
            return self.plan.storage[a].overlaps(self.plan.storage[b])
        return may_alias(a, b, self.context.facts)

    def fetch(self, target: Load, value: Expr) -> bool:
        """Starts a copy from global to shared memory, if that is what a store is."""
        source = source_of(value)
        if not source or target.buffer.space is not Space.SHARED or self.kernel.safe_value(source.buffer) is not None:
            return False
        tests: list[Expr] = []
        while isinstance(value, Op):
            tests += conjuncts(self.evaluate(value.args[0])) if value.name == "select" else ()
            value = value.args[value.name == "select"]
        with self.guarded(build.all_of(tests)):
            if build.FALSE in tests or not self.active.any():
                return False
            origin, checks = self.place(source)
        if build.FALSE not in checks and (found := self.destination(target)):
            self.add(
                ssa.Fetch(
                    *found, origin, tuple(dict.fromkeys((*tests, *checks))), iteration=self.iteration, loc=self.loc
                )
            )
        return build.FALSE not in checks


def _swizzled(offset: Expr, mask: int) -> Expr:
    return build.binary("xor", offset, build.binary("and", build.binary("shr", offset, 3), mask))
