"""Random programs full of slices, stages, staged copies and roles mean the same after the passes that reshape them."""

import random
from dataclasses import replace

import pytest
import torch

from tl2triton import reference
from tl2triton.backends.tile import pipeline
from tl2triton.ir import build, visit
from tl2triton.ir.build import add, binary, const, load, mul
from tl2triton.ir.dtypes import INT8, INT32
from tl2triton.ir.expr import Buffer, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import For, Gemm, If, Let, Parallel, Reduce, Scan, Store, Sync, Tile
from tl2triton.passes.context import Context, Facts
from tl2triton.passes.run import Runner

THREADS = 32
FACTS = Facts(ragged=frozenset("n"))


def buffer(name, dims, space):
    return Buffer(name, INT32, tuple(map(const, dims)), space)


def counted(var, count, body):
    return For(var, const(0), build.as_expr(count), const(1), tuple(body))


class Writer:
    """Each statement writes one buffer and reads others, so no program has a race."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.chance = self.random.choice, lambda p: self.random.random() < p
        self.rows, self.columns = self.pick([(4, 96), (16, 96), (16, 32), (32, 32), (4, 64), (16, 80)])
        shapes = [(self.rows, self.columns)] * 3 + [(self.pick([2, 3]), self.rows, self.columns)]
        self.tiles = [buffer(f"s{n}", self.pick(shapes), Space.SHARED) for n in range(self.pick([1, 2, 3]))]
        self.x, self.y = (buffer(name, (40, 100), Space.GLOBAL) for name in "XY")
        self.thread, self.count, self.loops = Var("t"), Var("n"), []
        self.counter = load(buffer("counter", (), Space.LOCAL), ())

    def program(self):
        body = [stmt for tile in self.tiles for stmt in self.each_stage(tile, self.x, filling=True)]
        body += self.block(0)
        shown = [tile for tile in self.tiles if self.chance(0.4)]
        outputs = [buffer(f"Z{n}", (40, 100), Space.GLOBAL) for n in range(len(shown))]
        body += [stmt for tile, out in zip(shown, outputs, strict=True) for stmt in self.each_stage(tile, out)]
        kernel = Kernel("k", (const(1),) * 3, (Var("x"), Var("y"), Var("z")), THREADS, self.thread, tuple(body))
        return Program("p", (self.count, self.x, self.y, *outputs), (kernel,))

    def each_stage(self, tile, tensor, filling=False):
        for stage in range(tile.dims[0] if len(tile.dims) == 3 else 1):
            i, j = Var("i"), Var("j")
            ends = load(tile, (stage, i, j)[-len(tile.dims) :]), load(tensor, (add(i, stage * self.rows), j))
            yield Parallel((i, j), (const(self.rows), const(self.columns)), (Store(*ends[:: 1 if filling else -1]),))

    def uniform(self):
        return self.pick([*self.loops[-1:] * 6, *self.loops, const(self.pick([0, 1]))])

    def extent(self, whole):
        return self.pick([whole] * 5 + [n for n in (1, 16, 32, 64) if n < whole])

    def index(self, axis, extent, size, writing):
        if not writing and self.chance(0.12):
            halved, turned = binary("floordiv", axis, 2), binary("floormod", mul(axis, 5), size)
            return self.pick([build.sub(size - 1, axis), halved, turned, binary("floormod", self.uniform(), size)])
        return add(axis, self.pick([0, size - extent, *(n for n in (1, 16, 32) if n + extent <= size)]))

    def element(self, target, axes, extents, writing=False):
        if target.space is Space.GLOBAL:
            return load(target, (add(axes[0], mul(self.uniform(), 3)), add(axes[1], self.pick([0, 0, 8, -2]))))
        places = [self.index(*side, writing) for side in zip(axes, extents, target.dims[-2:], strict=True)]
        stage = binary("floormod", add(self.uniform(), int(self.chance(0.1))), target.dims[0])
        return load(target, (stage, *places)[-len(target.dims) :])

    def value(self, target, axes, extents):
        sources = [source for source in (self.x, *self.tiles, *self.tiles) if source is not target] or [self.y]
        value = self.element(self.pick(sources), axes, extents)
        if self.chance(0.3):
            value = add(value, self.pick([axes[1], self.counter, self.element(self.pick(sources), axes, extents)]))
        return value

    def block(self, depth):
        kinds = [self.copy] * 6 + [self.product, self.reduction, self.by_threads, self.by_threads]
        kinds += [lambda: self.control(depth + 1)] * (3 - depth) * 2
        return [stmt for _ in range(self.pick([1, 2, 3])) for stmt in (*self.pick(kinds)(), Sync())]

    def control(self, depth):
        if self.chance(0.5):
            self.loops.append(Var("k"))
            body = self.block(depth)
            return [counted(self.loops.pop(), self.pick([2, self.count, self.count]), body)]
        if self.chance(0.3) and depth == 1:
            return [Store(self.counter, add(self.counter, 1))]
        by_thread = self.chance(0.3)
        arms = ([self.copy()[0]] if by_thread else self.block(depth) for _ in range(self.pick([1, 2])))
        test = binary("lt", self.thread, 16) if by_thread else binary("lt", add(self.uniform(), 2), self.count)
        if by_thread:
            return [stmt for arm in arms for stmt in (If(test, tuple(arm)), Sync())]
        return [If(test, *map(tuple, arms))]

    def copy(self):
        target, axes = self.pick([*self.tiles, *self.tiles, self.y, self.y, self.x]), (Var("i"), Var("j"))
        extents = self.extent(self.rows), self.extent(self.columns)
        element, held = self.element(target, axes, extents, writing=True), Var("held", INT32)
        body = Store(element, add(element, held) if self.chance(0.3) else held)
        body = If(binary(self.pick(["gt", "lt"]), self.pick([held, *axes]), 2), (body,)) if self.chance(0.2) else body
        return [Parallel(axes, tuple(map(const, extents)), (Let(held, self.value(target, axes, extents)), body))]

    def tile(self, source, extents, turned=False, writing=False, narrow=False):
        axes = (Var("i"), Var("j"))
        element = self.element(source, axes, extents, writing)
        order = slice(None, None, -1 if turned else 1)
        return Tile(axes[order], extents[order], build.cast(element, INT8) if narrow else element)

    def operands(self):
        target = self.pick(self.tiles)
        return target, self.pick([self.x, *(tile for tile in self.tiles if tile is not target)])

    def product(self):
        (target, source), rows, depth = self.operands(), self.rows, self.extent(self.columns)
        a, b = (self.tile(source, (rows, depth), turned, narrow=True) for turned in (False, True))
        return [Gemm(a, b, self.tile(target, (rows, rows), writing=True), const(self.chance(0.5)))]

    def reduction(self):
        (target, source), extents = self.operands(), (self.rows, self.extent(self.columns))
        if self.chance(0.4):
            return [
                Scan("add", self.tile(source, extents), self.tile(target, extents, writing=True), self.pick([0, 1]))
            ]
        axis, row = Var("j"), const(self.pick([0, self.rows - 1]))
        result = Tile((axis,), extents[1:], self.element(target, (row, axis), (self.rows, extents[1]), writing=True))
        return [Reduce(self.pick(["add", "max"]), self.tile(source, extents), result, 0, self.chance(0.5))]

    def by_threads(self):
        target, turn, lane = self.pick([*self.tiles, *self.tiles, self.y]), Var("turn"), Var("e")
        active, width = self.pick([16, 32]), self.pick([1, 2])
        columns = self.pick([n for n in (16, 32, self.columns) if n <= self.columns])
        rank = build.sub(self.thread, THREADS - active)
        turns = self.rows * columns // (active * width)
        flat = add(mul(self.pick([add(mul(turn, active), rank), add(mul(rank, turns), turn)]), width), lane)
        axes, extents = build.unflatten(flat, (self.rows, columns)), (self.rows, columns)
        element, value = self.element(target, axes, extents, writing=True), self.value(target, axes, extents)
        store, staged = Store(element, value), []
        if self.chance(0.4):
            array, early = buffer("a", (width,), Space.LOCAL), Var("e")
            kept = visit.substitute(value, {lane: early})
            staged, store = (
                [counted(early, width, [Store(load(array, [early]), kept)])],
                Store(element, load(array, [lane])),
            )
        if self.chance(0.3):
            store = If(binary("gt", value, 0), (store,), (Store(element, rank),) if self.chance(0.5) else ())
        nest = counted(turn, turns, [*staged, counted(lane, width, [store])])
        return [If(binary("ge", rank, 0), (nest,))] if 0 < turns <= 32 else []


def arguments(program):
    return [3, *(torch.randint(-4, 5, (40, 100), dtype=torch.int32) for _ in program.params[1:])]


def results(program, args):
    copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
    reference.evaluate(program, copies)
    return torch.stack(copies[1:])


@pytest.mark.parametrize("seed", range(60))
def test_reshaping_keeps_the_meaning(seed):
    program = Writer(seed).program()
    runner = Runner(program.kernels[0], Context(program, FACTS))
    kernel = runner.run(program.kernels[0], (*pipeline.CANONICALIZE, *pipeline.OPTIMIZE))
    args = arguments(program)
    assert torch.equal(results(replace(program, kernels=(kernel,)), args), results(program, args)), show(program)
