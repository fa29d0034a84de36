"""Matrix products on the tensor cores: mma.sync with ldmatrix, or wgmma on descriptors of shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np

from tl2triton.backends.gluon import hopper, products, ptx, words
from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.matrices import row_at
from tl2triton.backends.gluon.memory import Memory
from tl2triton.backends.gluon.prefetch import is_zero
from tl2triton.backends.gluon.products import PTX_TYPES, depth_of
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.shared import CHUNK
from tl2triton.backends.gluon.sparsity import GROUP
from tl2triton.backends.gluon.ssa import Place
from tl2triton.backends.gluon.stmts import Finish, Product
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32, UINT32
from tl2triton.ir.expr import Expr, Load, Space
from tl2triton.ir.stmt import Gemm, Tile

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_OTHER_REGISTERS = 32


def multiply(builder: Memory, stmt: Gemm) -> None:
    product = builder.plan.products[stmt.c.axes[0]]
    present = builder.among(builder.plan.layouts[stmt.c.axes[0]].present)
    if builder.guard:
        raise Inexpressible("a product is under a condition that only some of a warp's lanes may meet", stmt.loc)
    if present is build.TRUE:
        _Writer(builder, stmt, product).write()
    else:
        builder.branch(present, _Writer(builder, stmt, product).write)


def finish(builder: Memory, stmt: Finish) -> None:
    builder.run(hopper.wait_products(stmt.pending))
    for key in (key for key in list(builder.operands) if key in stmt.products):
        if held := [x for x in builder.operands.pop(key) if x.variables]:
            builder.run(hopper.settled(len(held), UINT32), *held)
    for buffer in stmt.results:
        keys = builder.registers_of(buffer)
        values = builder.run(hopper.settled(len(keys), buffer.dtype), *map(builder.register, keys), hint=buffer.name)
        builder.registers.update(zip(keys, values, strict=True))


class _Writer:
    def __init__(self, builder: Memory, stmt: Gemm, product: Product) -> None:
        stmt = products.held_part(stmt, product)
        self.builder, self.stmt, self.product = builder, stmt, product
        self.reach = 2 if product.sparsity else 1
        """How many rows of the right operand there are to each column of the left."""
        self.tall, self.wide, self.deep = products.tiles_of(stmt, product)
        self.kind, self.depth = PTX_TYPES[stmt.a.element.dtype], depth_of(stmt.a)
        self.each = self.depth // 8
        """The elements in one register of an operand."""

    def layout(self, tile: Tile) -> Layout:
        return self.builder.plan.layouts[tile.axes[0]]

    def write(self) -> None:
        builder, stmt, total = self.builder, self.stmt, products.accumulator_type(self.stmt)
        clear, zero, layout = builder.evaluate(stmt.clear), products.zero_of(stmt), self.layout(stmt.c)
        sums: list[Expr] = [zero] * layout.slots
        if clear is not build.TRUE:
            sums = [build.select(clear, zero, build.cast(x, total)) for x in self.elements(stmt.c, range(layout.slots))]
        sums = self._by_groups(sums) if self.product.instruction == "wgmma" else self._by_warps(sums)
        for slot, valid in builder.slots(stmt.c.axes, layout, range(layout.slots), independent=True):
            value = build.cast(sums[slot], stmt.c.element.dtype)
            builder.predicate(valid, lambda: builder.write(stmt.c.target, value))  # noqa: B023

    def elements(self, tile: Tile, slots: Iterable[int]) -> list[Expr]:
        """Zero past the tile's ends."""
        zero, found = build.const(0, tile.element.dtype), dict.fromkeys(slots)
        for slot, valid in self.builder.slots(tile.axes, self.layout(tile), list(found)):
            with self.builder.guarded(valid):
                found[slot] = build.select(valid, self.builder.evaluate(tile.element), zero)
        return [value or zero for value in found.values()]

    def registers(self, tile: Tile, numbers: list[int]) -> list[Expr]:
        """Up to four registers of an operand."""
        if loaded := self._matrices(tile, numbers):
            return loaded
        values = self.elements(tile, (number * self.each + n for number in numbers for n in range(self.each)))
        return [words.packed(values[n : n + self.each]) for n in range(0, len(values), self.each)]

    def _place(self, tile: Tile, corner: Iterable[Expr]) -> Place:
        assert isinstance(tile.element, Load)
        self.builder.values.update(zip(tile.axes, corner, strict=True))
        return self.builder.place(tile.element)[0]

    def _matrices(self, tile: Tile, numbers: list[int]) -> list[Expr]:
        """By ldmatrix, if rows of 16 bytes lie along the summed axis or, for 16-bit types, across it."""
        builder, layout, element = self.builder, self.layout(tile), tile.element
        slots = np.array(numbers) * self.each
        is_full = layout.valid[:, slots[0] : slots[-1] + self.each][layout.present].all()
        if (
            not (isinstance(element, Load) and element.buffer.space is Space.SHARED and is_full)
            or self.product.in_pairs
        ):
            return []
        threads = builder.divergence.threads.index
        summed, size = int(tile is self.stmt.a), element.dtype.bits // 8
        corners = layout.index[:, threads - threads % WARP, slots[threads % WARP // 8 % len(slots)]]
        for along in (summed, 1 - summed)[: 1 + (size == 2)]:
            start = [builder.formula(corners[n] + threads % 8 * (n != along), layout.present) for n in (0, 1)]
            if first := row_at(builder, element, tile.axes, start, along):
                assembly = ptx.load_matrices(len(numbers), along != summed)
                return list(builder.run(assembly, builder.address(first), hint=element.buffer.name))
        return []

    def _by_warps(self, sums: list[Expr]) -> list[Expr]:
        stmt, hint = self.stmt, self.stmt.c.target.buffer.name
        assembly = ptx.mma(self.kind, self.depth * self.reach, products.accumulator_type(stmt), self.reach > 1)
        each = 2 * self.reach
        for step in range(self.deep):
            left = [
                self.registers(stmt.a, [4 * (i * self.deep + step) + n for n in range(4)]) for i in range(self.tall)
            ]
            places = [self._metadata(i, step) for i in range(self.tall)]
            for first in range(0, self.wide, 4 // each):
                columns = range(first, min(first + 4 // each, self.wide))
                right = self.registers(
                    stmt.b, [each * (j * self.deep + step) + n for j in columns for n in range(each)]
                )
                for i, j in ((i, j) for i in range(self.tall) for j in columns):
                    tile = slice(4 * (i * self.wide + j), 4 * (i * self.wide + j + 1))
                    b = right[each * (j - first) :][:each]
                    sums[tile] = self.builder.run(
                        assembly, *left[i], *b, *sums[tile], *places[i], hint=hint, acts=False
                    )
        return sums

    def _by_groups(self, sums: list[Expr]) -> list[Expr]:
        builder, stmt = self.builder, self.stmt
        present = self.layout(stmt.c).present
        top, left = (
            builder.formula(x, present) for x in products.corners(stmt, self.product, len(present), by_group=True)
        )
        steps = [build.const(step * self.depth) for step in range(self.deep)]
        rows = [build.add(top, i * 16 * self.product.rows) for i in range(self.tall)]
        # ptxas refuses an instruction that needs more registers than a launch gives, even after `setmaxnreg`.
        width, most = 8 * self.wide, max(2 * (builder.plan.launch_registers - _OTHER_REGISTERS) // 64, 1) * 64
        starts = range(0, width, min(most, 128) if width > most else width)
        widths = tuple(min(starts.step, width - start) for start in starts)
        b, b_low = self._descriptor(
            stmt.b, 0, [(build.mul(step, self.reach), build.add(left, start)) for start in starts for step in steps]
        )
        a, a_low = None, build.as_expr(0)
        if self.product.describes_left:
            a, a_low = self._descriptor(stmt.a, 1, [(row, step) for row in rows for step in steps])
        count, total = self.tall * self.deep, products.accumulator_type(stmt)
        held = [] if a else [x for n in range(count) for x in self.registers(stmt.a, list(range(4 * n, 4 * n + 4)))]
        places = [x for i in range(self.tall) for step in range(self.deep) for x in self._metadata(i, step)]
        builder.operands[stmt.c.axes[0]] = held + places
        clears = all(is_zero(x) for x in sums)
        group = hopper.Group(
            self.kind,
            self.depth * self.reach,
            total,
            widths,
            self.tall,
            a,
            b,
            clears,
            stmt.pending is not None,
            bool(places),
        )
        args = (*sums * (not clears), *(held or [a_low]), *places, b_low)
        return list(builder.run(hopper.wgmma(group), *args, hint=stmt.c.target.buffer.name))

    def _metadata(self, tile: int, step: int) -> list[Expr]:
        """For a sparse instruction, the register that says where a thread's part of the kept elements stand."""
        if not (sparsity := self.product.sparsity):
            return []
        builder, present = self.builder, self.layout(self.stmt.c).present
        lane = builder.divergence.threads.index % WARP
        top = products.corners(self.stmt, self.product, len(present))[0] + tile * 16 * self.product.rows + lane // 4
        if self.each == 2:
            rows, first, groups = (top, top + 8), lane % 2 * 16, 4
        else:
            rows, first, groups = (top + lane % 2 * 8,), lane % 4 // 2 * 32, 8  # type: ignore[assignment]
        runs: list[tuple[Expr, Expr, int]] = []
        for row, group, (word, shift) in itertools.product(rows, range(groups), sparsity.fields):
            place = (builder.formula(x, present) for x in (row, first + 2 * step * self.depth + GROUP * group))
            builder.values.update(zip(self.stmt.a.axes, place, strict=True))
            word, shift = builder.evaluate(word), builder.evaluate(shift)
            if (
                runs
                and runs[-1][0] is word
                and (builder.scope.linear(shift) - builder.scope.linear(runs[-1][1])).constant == runs[-1][2]
            ):
                runs[-1] = word, runs[-1][1], runs[-1][2] + 2
            else:
                runs.append((word, shift, 2))
        register: Expr = build.const(0, UINT32)
        for (word, shift, bits), at in zip(runs, itertools.accumulate((x[2] for x in runs), initial=0), strict=False):
            part = build.binary(
                "and", build.cast(build.binary("shr", word, shift), UINT32), build.const((1 << bits) - 1, UINT32)
            )
            register = build.binary("or", register, build.binary("shl", part, build.const(at, UINT32)))
        return [builder.defined(register, "metadata")]

    def _descriptor(self, tile: Tile, summed: int, corners: list[tuple[Expr, Expr]]) -> tuple[hopper.Descriptor, Expr]:
        """An operand's descriptor for each of its corners, and the low word of the first."""
        builder, element = self.builder, tile.element
        along = products.contiguous_axis(tile, builder.divergence.scope)
        assert isinstance(element, Load)
        storage, places = builder.plan.storage[element.buffer], [self._place(tile, corner) for corner in corners]
        first, width = places[0], storage.swizzle
        if any(place.base is not first.base for place in places):
            raise Inexpressible("the parts of this product's operand are not evenly spaced", self.stmt.loc)
        shifted = build.binary("shr", build.cast(builder.unswizzled(first), UINT32), 4)
        address = build.binary("and", shifted, build.const(0x3FFF, UINT32))
        between_panels = element.buffer.dims[-2] * width if along != summed else CHUNK
        low = build.add(build.cast(address, INT32), between_panels // CHUNK << 16)
        shifts = tuple((place.offset - first.offset) // CHUNK for place in places)
        return (_SWIZZLE_CODES[width] << 30 | 8 * width // CHUNK, along != summed, shifts), low
