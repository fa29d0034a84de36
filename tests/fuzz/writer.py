"""The text of a random kernel as it grows: its lines, its parameters and its buffers."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import replace

from tests.fuzz.expressions import STORED, TYPES, Array, Expressions, Value

EXTENTS = (4, 8, 16, 32, 1, 2, 3, 5, 7, 12, 24, 33)
MAX_ELEMENTS = 800
ALLOCATORS = {"shared": "T.alloc_shared", "fragment": "T.alloc_fragment", "local": "T.alloc_local"}
HEAD = """\
import tl2triton.language as T

OPTIONS = {options}
m, n = T.dynamic("m"), T.dynamic("n")


@T.prim_func
def fuzzed(
{params}
):
    with T.Kernel({w.grid[0]}, {w.grid[1]}, threads={w.threads}) as (bx, by):
        tx = T.get_thread_binding()
        block = by * {w.grid[0]} + bx
"""


class Writer(Expressions):
    def __init__(self, random):
        super().__init__(random)
        self.lines = []
        self.params = ["step: T.int32"]
        self.indent = 2
        self.numbers = itertools.count()
        self.grid = self.pick((1, 1), (2, 1), (3, 1), (2, 2))
        self.threads = self.pick(32, 64, 128, 96, 48, 1)

    def source(self, options):
        params = "\n".join(f"    {param}," for param in self.params)
        return HEAD.format(w=self, options=options, params=params) + "\n".join(self.lines) + "\n"

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def emit(self, *lines):
        self.lines += ["    " * self.indent + line for line in lines]

    @contextmanager
    def nested(self, head):
        self.emit(head + ":")
        self.indent += 1
        yield
        self.indent -= 1

    @contextmanager
    def parallel(self, scope, extents, partial=False):
        """Gives the scope of the iterations, and their axes. A `partial` loop may stop short, as the data decide."""
        axes = [self.name("i") for _ in extents]
        bounds = [f"T.min({n}, step + {n - 2})" if self.chance(0.04) else str(n) for n in extents]
        if partial and self.chance(0.1):
            at = self.random.randrange(len(extents))
            bounds[at] = f"{self.value(scope, 0).to('int32').text} % {extents[at] + 1}"
        with self.nested(f"for {', '.join(axes)} in T.Parallel({', '.join(bounds)})"):
            inner = scope.plus(**dict(zip(axes, extents, strict=True)))
            yield replace(inner, variables=(), can_break=False), axes

    @contextmanager
    def loop(self, scope, kinds=("T.serial", "range", "T.unroll")):
        """A serial loop of at most four trips, whose bounds may depend on anything in `scope`."""
        k, trips = self.name("k"), self.random.randint(1, 4)
        inner = replace(scope, depth=scope.depth + 1, loops=scope.loops + 1, can_break=True).plus(**{k: trips})
        loaded = f"{self.value(scope, 0).to('int32').text} % {trips + 1}"
        if self.chance(0.15):
            count, stop = self.name("count"), self.name("stop")
            self.emit(f'{count} = T.alloc_var("int32", init=0)', f"{stop} = {loaded}")
            with self.nested(f"while {count} < {stop}"):
                self.emit(f"{k} = {count}", f"{count} += 1")
                yield inner
            return
        kind = self.pick(*kinds)
        bounds = self.pick(trips, trips, loaded, f"1, {trips}")
        if kind == "T.Pipelined":
            bounds = f"{bounds}, num_stages={self.random.randint(0, 3)}"
        elif self.chance(0.2):
            bounds = self.pick(f"{trips - 1}, -1, -1", f"0, {trips}, 2")
        with self.nested(f"for {k} in {kind}({bounds})"):
            yield inner

    def jump(self, scope):
        with self.nested(f"if {self.condition(scope)}"):
            self.emit(self.pick("continue", "break") if scope.can_break else "continue")

    def let(self, scope):
        value, name = self.value(scope), self.name("x")
        self.emit(f"{name} = {value.text}")
        return scope.plus(values=[replace(value, text=name)])

    def variable(self, scope):
        name = self.name("v")
        self.emit(f'{name} = T.alloc_var("int32", init={self.value(scope, 1).within(STORED).to("int32").text})')
        return scope.plus(values=[Value(name)], variables=[name])

    def assign(self, scope):
        if not scope.variables:
            return self.variable(scope)
        name = self.pick(*scope.variables)
        self.emit(f"{name} = ({name} * 3 + {self.value(scope, 1).to('int32').text}) % {STORED}")
        return scope

    def shape(self, rank=None):
        shape = [self.pick(*EXTENTS) for _ in range(rank or self.pick(1, 2, 2, 2, 3))]
        if len(shape) == 1 and self.chance(0.4):
            return (self.pick(64, 96, 128, 229),)
        while math.prod(shape) > MAX_ELEMENTS:
            shape[shape.index(max(shape))] //= 4
        return tuple(shape)

    def tensor(self, stem, shape, dtype, space="global"):
        """A new parameter. A "global" has a leading axis, with a slice for each block."""
        array = Array(self.name(stem), tuple(shape), dtype, space)
        declared = (math.prod(self.grid), *shape) if space == "global" else array.shape
        annotation = f'T.Tensor({declared}, "{dtype}")'
        if space == "input" and self.chance(0.3):
            axis = self.random.randrange(len(shape))
            extents = (f"{self.pick('m', 'n') if at == axis else extent}," for at, extent in enumerate(shape))
            annotation = f'T.Tensor(({" ".join(extents)}), "{dtype}")'
        elif space == "input" and self.chance(0.2):
            strides = tuple(math.prod(extent + 1 for extent in shape[:axis]) for axis in range(len(shape)))
            strides = self.pick(strides, tuple(2 * stride for stride in strides), (0, *strides[1:]))
            annotation = f'T.StridedTensor({declared}, {strides}, "{dtype}")'
        self.params.append(f"{array.name}: {annotation}")
        return array

    def allocate(self, shape=None, dtype=None, space=None, bound=STORED):
        """A new on-chip buffer, which the caller must fill."""
        space = space or self.pick("fragment", "shared")
        array = Array(self.name(space[0]), tuple(shape or self.shape()), dtype or self.pick(*TYPES), space, bound)
        self.emit(f'{array.name} = {ALLOCATORS[space]}({array.shape}, "{array.dtype}")')
        return array

    def fill(self, scope, array, bound=STORED):
        """Writes every element of a new buffer."""
        if bound == STORED and self.chance(0.4):
            shape = [self.pick(extent, 2 * extent, 3 * extent + 1) for extent in array.shape]
            source = self.tensor("X", shape, array.dtype, "input")
            tiles = [self.pick("0", f"{self.counter(scope)[0]} * {extent}", "1") for extent in array.shape]
            self.emit(f"T.copy({source.at(tiles)}, {array.name})")
        elif self.chance(0.1):
            self.emit(self.pick(f"T.clear({array.name})", f"T.fill({array.name}, 3)"))
        else:
            with self.parallel(scope, array.shape) as (inner, axes):
                self.emit(f"{array.at(axes)} = {self.stored(inner, array.dtype, 1, bound)}")

    def show(self, array):
        """Copies a buffer to an output, so that a wrong value in it is seen."""
        output = self.tensor("Y", array.shape, array.dtype)
        self.emit(f"T.copy({array.name}, {output.at([':'] * len(array.shape))})")
