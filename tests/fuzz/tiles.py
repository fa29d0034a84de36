"""The tensors, loads and stores of random programs whose tiles suit sm_90's tensor cores.

Inputs are so small that every sum is exact, even in fp16. Tensors are named for what `judge.arguments` puts in them.
"""

from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from tests.fuzz.writer import Writer

TYPES = (
    *[("float16", "float32")] * 5,
    *[("bfloat16", "float32")] * 2,
    ("float16", "float16"),
    ("int8", "int32"),
    ("float8_e4m3fn", "float32"),
    ("float8_e5m2", "float32"),
    ("float32", "float32"),
)
WIDTHS = (64, 64, 64, 32, 32, 128, 128, 16, 24, 40, 48, 80, 96, 112)
MOST_TRIPS = 6


class Tile(NamedTuple):
    name: str
    shape: tuple
    dtype: str

    def __str__(self):
        return self.name


class Window(NamedTuple):
    """A tile's place in a tensor. `pattern` has a gap for the index of its rows, and one for that of its columns."""

    pattern: str
    origin: tuple
    shape: tuple

    def at(self, i="i", j="j"):
        return self.pattern.format(f"{self.origin[0]} + {i}", f"{self.origin[1]} + {j}")

    def __str__(self):
        return self.pattern.format(*(f"{x} : {x} + {n}" for x, n in zip(self.origin, self.shape, strict=True)))


def turned(pair, flipped):
    return tuple(pair[:: -1 if flipped else 1])


class TileWriter(Writer):
    def __init__(self, random):
        super().__init__(random)
        self.is_wide = self.chance(0.06)
        """Whether there are more blocks than an H100 has multiprocessors, each with little to do."""
        self.is_plain = self.is_wide or self.chance(0.25)
        """Whether to keep to the usual ways, which the compiler does the most with."""
        self.grid = self.pick((133, 1), (67, 2)) if self.is_wide else self.pick((1, 1), (2, 1), (2, 1), (3, 1), (1, 2))
        self.threads = self.pick(128, 256)
        self.dtype, self.total = self.pick(*TYPES)
        self.rows = 64 if self.is_wide else self.pick(64, 64, 64, 128, 128, 128, 192, 32)
        self.columns = 16 if self.is_wide else self.pick(*WIDTHS)
        self.depth = 32 if self.is_wide else self.pick(32, 64, *(() if self.dtype == "float32" else (64, 96, 128)))
        self.trips = self.pick(1, 2) if self.is_wide else self.pick(1, 2, 3, 3, 4, 5)
        self.policy = self.pick("", "", *(f", policy=T.GemmWarpPolicy.{x}" for x in ("FullRow", "FullRow", "FullCol")))
        self.declared = 0
        self.params.append(f'Table: T.Tensor(({self.grid[0] * self.grid[1] + 16},), "int32")')
        if self.chance(0.1):
            self.declare(f'T.use_swizzle(2, order="{self.pick("row", "column")}")')

    def rarely(self, odds):
        return not self.is_plain and self.chance(odds)

    def declare(self, line):
        """Adds a line before all the loops and branches."""
        self.lines.insert(self.declared, " " * 8 + line)
        self.declared += 1

    def tile(self, shape, dtype=None, space="shared"):
        tile = Tile(self.name(space[0]), tuple(shape), dtype or self.dtype)
        self.declare(f'{tile} = T.alloc_{space}({tile.shape}, "{tile.dtype}")')
        return tile

    def sums(self, shape):
        return self.tile(shape, self.total, "fragment")

    def parameter(self, stem, shape, dtype):
        name = self.name(stem) + "_offset" * self.rarely(0.03)
        self.params.append(f'{name}: T.Tensor(({", ".join(map(str, shape))},), "{dtype}")')
        return name

    def span(self, tile, count):
        """The extent of a tensor that `count` tiles cover exactly, overhang or fall short of."""
        return max(tile * count + (-3 if self.rarely(0.06) else self.pick(0, 0, 0, 0, -16, 16)), 16)

    def shifted(self, origin):
        """Moves an origin alike in every block, perhaps below zero."""
        shifts = ("- 8 * step", "+ Table[1] % 3 * 16", "- Table[2] % 3 * 16", "+ 1", "+ Table[3] % 5")
        return f"{origin} {self.pick(*shifts)}" if self.rarely(0.08) else origin

    def window(self, shape, origin, extents, dtype, stem="Small", layer=None):
        """A place in a new tensor of two to four axes. `layer` is the index and the extent of a leading one."""
        before = [layer] if layer else self.pick([], [], [("0", 1)], [("1", 2)], [("step - 1", 2)])
        between = self.pick([], [], [], [("0", 1)], [("1", 2)], [("Table[0] % 2", 2)])
        indices, sizes = zip(*before, ("{}", extents[0]), *between, ("{}", extents[1]), strict=True)
        return Window(f"{self.parameter(stem, sizes, dtype)}[{', '.join(indices)}]", tuple(origin), tuple(shape))

    def each(self, shape, *lines):
        with self.nested(f"for {', '.join('ij'[: len(shape)])} in T.Parallel({', '.join(map(str, shape))})"):
            self.emit(*lines)

    def test(self):
        return self.pick("k % 2 == 0", "k > 0", "k >= bx", "Table[block + k] % 3 != 0", "Table[block] > 0", "step > 1")

    def sometimes(self, odds):
        return self.nested(f"if {self.test()}") if self.rarely(odds) else nullcontext()

    def bounds(self):
        n = self.trips
        loaded = (f"Table[block] % {n + 1}", f"Table[4] % 2, {n}", f"T.min(block + 1, {n})", f"block % {n + 1}")
        return self.pick(*[n] * 8, f"1, {n + 1}", "step", "step - 1", "step - 2", *loaded)

    def steps(self):
        stages = self.pick(0, 1, 2, 2, 2, 3, 3, 4)
        return self.nested(f"for k in T.Pipelined({self.bounds()}, num_stages={stages})")

    @contextmanager
    def jobs(self):
        """Gives the index of the block's tile and their number. A block may have several, or skip its own."""
        blocks = self.grid[0] * self.grid[1]
        if not self.is_wide and blocks < 3 and self.chance(0.2):
            with self.nested(f"for job in T.serial({self.pick('2', '2', 'step', 'Table[block + 1] % 3')})"):
                yield f"(job * {blocks} + block)", 2 * blocks
        else:
            with self.nested("if Table[block + 2] % 4 != 0") if self.rarely(0.08) else nullcontext():
                yield "block", blocks

    def multiply(self, a, b, c, flips=(False, False), clear=False):
        options = f", transpose_A={flips[0]}, transpose_B={flips[1]}, clear_accum={clear}{self.policy}"
        self.emit(f"T.gemm({a}, {b}, {c}{options})")

    def fetch(self, tile, origin, extents, flipped=False, in_loop=True):
        """Fills an operand from a new tensor. A flipped one holds the transpose."""
        origin, extents = turned([self.shifted(x) for x in origin], flipped), turned(extents, flipped)
        forms = (self._gather, self._mask, self._unpack, self._scale, self._halves)
        fill = self.pick(*forms) if self.rarely(0.25) else self._copy
        if in_loop and self.rarely(0.06):
            self.declare(f"T.fill({tile}, 1)")
            with self.nested(f"if {self.test()}"):
                fill(tile, origin, extents)
        else:
            fill(tile, origin, extents)
        if self.rarely(0.07):
            change = self.pick("-{}", "T.max({}, -1)", "{} if j % 8 < 5 else 0", "{} * (i % 2)")
            self.each(tile.shape, f"{tile}[i, j] = {change.format(self.number(f'{tile}[i, j]'))}")

    def number(self, element):
        return f'T.cast({element}, "float32")'

    def _copy(self, tile, origin, extents):
        self.emit(f"T.copy({self.window(tile.shape, origin, extents, tile.dtype)}, {tile})")

    def _halves(self, tile, origin, extents):
        half = tile.shape[0] // 2
        for start in (0, half):
            source = self.window((half, tile.shape[1]), origin, extents, tile.dtype)
            self.emit(f"T.copy({source}, {tile}[{start} : {start + half}, :])")

    def _gather(self, tile, origin, extents):
        rows = f"{self.parameter('Rows', (256,), 'int32')}[({origin[0]} + i) % 256] % 90 - {self.pick(0, 0, 5)}"
        source = self.window(tile.shape, ("0", origin[1]), (self.pick(90, "n"), extents[1]), tile.dtype)
        self.each(tile.shape, f"{tile}[i, j] = {source.at(f'({rows})')}")

    def _mask(self, tile, origin, extents):
        element = self.window(tile.shape, origin, extents, tile.dtype).at()
        kept = self.pick(f"{origin[0]} + i < 50 * step", f"{origin[1]} + j < 40", "i >= j", "Table[i % 16] > 0")
        self.each(tile.shape, f'{tile}[i, j] = T.if_then_else({kept}, {element}, T.cast(0, "{tile.dtype}"))')

    def _unpack(self, tile, origin, extents):
        packed = self.tile((tile.shape[0], tile.shape[1] // 2), "uint8")
        half = extents[1] if isinstance(extents[1], str) else -(-extents[1] // 2)
        source = self.window(packed.shape, (origin[0], f"({origin[1]}) // 2"), (extents[0], half), "uint8", "Packed")
        self.emit(f"T.copy({source}, {packed})")
        self.each(tile.shape, f'{tile}[i, j] = (T.cast({packed}[i, j // 2], "int32") >> j % 2 * 2 & 3) - 1')

    def _scale(self, tile, origin, extents):
        raw, axis = self.tile(tile.shape, "int8", self.pick("shared", "fragment")), self.pick(0, 1)
        self._copy(raw, origin, extents)
        scale = f"{self.vector(tile.shape[axis], origin[axis], extents[axis])}[{'ij'[axis]}]"
        self.each(tile.shape, f"{tile}[i, j] = {self.number(f'{raw}[i, j]')} * T.min(T.max({scale}, -1), 1)")

    def vector(self, size, origin, extent):
        vector = self.tile((size,), "float32", self.pick("shared", "shared", "fragment"))
        self.emit(f"T.copy({self.parameter('Small', (extent,), 'float32')}[{origin} : {origin} + {size}], {vector})")
        return vector

    def put(self, result, origin, extents, in_loop=False, is_common=False, spare=None):
        """Writes to a new output. Blocks may only add to a common one. `spare` is a buffer that is no longer needed."""
        adds, flipped = is_common or self.chance(0.25), self.rarely(0.15)
        wide = "float32" if "float" in result.dtype else "int32"
        narrow = ("float16", "bfloat16") if wide == "float32" and not (adds and (in_loop or is_common)) else ()
        is_staged = self.chance(0.5)
        reuses = is_staged and spare and spare.dtype in (wide, *narrow) and spare.shape == turned(result.shape, flipped)
        dtype = spare.dtype if reuses else self.pick(wide, *narrow)
        layer = ("k", MOST_TRIPS) if in_loop and not is_common and not (adds and self.chance(0.5)) else None
        place = (turned(x, flipped) for x in (result.shape, [self.shifted(x) for x in origin], extents))
        output = self.window(*place, dtype, "SmallOut", layer)
        write = "T.atomic_add({1}, {0})" if adds else "T.copy({0}, {1})"
        if is_staged:
            staged = spare if reuses else self.tile(output.shape, dtype)
            if flipped:
                self.each(result.shape, f"{staged}[j, i] = {result}[i, j]")
            else:
                self.emit(f"T.copy({result}, {staged})")
            self.emit(write.format(staged, output))
        elif flipped or self.rarely(0.2):
            element, value = output.at(*turned("ij", flipped)), f"{result}[i, j]"
            self.each(result.shape, f"T.atomic_add({element}, {value})" if adds else f"{element} = {value}")
        else:
            self.emit(write.format(result, output))
