"""Random programs around products in pipelined loops, and near misses of what the product passes look for.

Each block owns one tile of the outputs. All sums stay whole numbers below 2**24, so they are exact in any order.
"""

from tests.fuzz.writer import Writer

TYPES = (*[("float16", "float32")] * 3, ("bfloat16", "float32"), ("int8", "int32"), ("float32", "float32"))


def program(random):
    w = ProductWriter(random)
    w.pick(_matmul, _matmul, _chain)(w)
    choices = {
        "fuse_steps": (None, 2, 2, 4),
        "merge_blocks": (None, 2, 2, 4),
        "overlap": (None, True, True),
        "access": (None, None, None, "pointers", "descriptor"),
        "persistent": (None, None, None, True),
        "num_warps": (None, None, None, 8, 2),
        "schedule": (*[None] * 7, "literal"),
    }
    options = {name: value for name, values in choices.items() if (value := w.pick(*values))}
    return w.source(options | {"target": w.pick("sm_90", "sm_90", "sm_90", "sm_80")})


class ProductWriter(Writer):
    def __init__(self, random):
        super().__init__(random)
        self.grid, self.threads = (self.pick(2, 2, 1, 3, 4), self.pick(2, 1, 1, 3)), self.pick(128, 256)
        self.rows, self.columns = (self.pick(64, 32, 16, 64, 24) for _ in range(2))
        self.trips = self.pick(4, 2, 3, 1, 5, 6)
        self.dtype, self.total = self.pick(*TYPES)
        if self.chance(0.15):
            self.emit(f'T.use_swizzle(2, order="{self.pick("row", "column")}")')

    def span(self, tile, count):
        """The extent of a tensor that `count` tiles cover exactly, overhang or fall short of."""
        return max(tile * count + self.pick(0, 0, 0, -8, -3, 16, tile), 1)

    def matrix(self, shape, dtype=None, stem="X"):
        name, dtype = self.name(stem), dtype or self.dtype
        self.params.append(f'{name}: T.Tensor(({", ".join(map(str, shape))},), "{dtype}")')
        return name

    def tile(self, shape, dtype=None, space="shared"):
        return self.allocate(shape, dtype or self.dtype, space).name

    def steps(self):
        bounds = self.pick(*[self.trips] * 6, f"1, {self.trips}", f"T.min(bx + by + 1, {self.trips})", "step", "bx")
        kind = self.pick(*[f"T.Pipelined({{}}, num_stages={self.random.randint(0, 3)})"] * 4, "T.serial({})")
        return self.nested(f"for k in {kind.format(bounds)}")

    def each(self, shape, *lines):
        with self.nested(f"for i, j in T.Parallel({shape[0]}, {shape[1]})"):
            self.emit(*lines)

    def fetch(self, tile, shape, origin, extents, flipped=False):
        """Fills an operand from a new tensor. A flipped one holds the transpose."""
        shape, origin, extents = (x[:: -1 if flipped else 1] for x in (shape, origin, extents))
        batch = self.pick((), (), (), ("1",), ("step - 1",))
        source = self.matrix([2] * len(batch) + list(extents), self.pick(*[self.dtype] * 5, "int8"))
        if self.chance(0.05):
            self.lines.insert(0, f"        T.annotate_safe_value({{{source}: 1}})")
        if self.chance(0.8):
            self.emit(f"T.copy({source}[{', '.join((*batch, *origin))}], {tile})")
            return
        element = f"{source}[{', '.join((*batch, f'{origin[0]} + i', f'{origin[1]} + j'))}]"
        changes = ("{}", "{} + 1", "-{}", "T.max({}, 0)", "{} + k", "{} + bx", "{} + i % 3", "{} if j < 9 else 0")
        self.each(shape, f"{tile}[i, j] = {self.pick(*changes).format(element)}")

    def write(self, result, shape, origin, extents):
        """Writes the block's tile of a new output."""
        output = self.matrix(extents, self.pick(self.total, self.total, "float32"), "Y")
        corner, element = f"{output}[{origin[0]}, {origin[1]}]", f"{output}[{origin[0]} + i, {origin[1]} + j]"
        form = self.pick("copy", "copy", "staged", "atomic", "loop")
        if form == "staged":
            staged = self.tile(shape, self.total)
            self.emit(f"T.copy({result}, {staged})", f"T.copy({staged}, {corner})")
        elif form == "loop":
            extra = self.pick("0", element, "bx", "by", "i", f"{self.matrix(extents[1:], 'int32')}[{origin[1]} + j]")
            self.each(shape, f"{element} = T.max({result}[i, j], -500) + {extra}")
        else:
            self.emit(f"T.copy({result}, {corner})" if form == "copy" else f"T.atomic_add({corner}, {result})")


def _matmul(w):
    depth, shape = w.pick(16, 32, 32, 64, 24), (w.rows, w.columns)
    extents = w.span(w.rows, w.grid[1]), w.span(w.columns, w.grid[0])
    inner = w.pick(*[w.span(depth, w.trips)] * 5, "m", "n")
    origin = f"by * {w.rows}", f"bx * {w.columns}"
    flips = w.chance(0.25), w.chance(0.4)
    shapes = (w.rows, depth), (depth, w.columns)
    spaces = w.pick("shared", "shared", "fragment"), "shared"
    a, b = (w.tile(x[:: -1 if flip else 1], space=s) for x, flip, s in zip(shapes, flips, spaces, strict=True))
    results = [w.tile(shape, w.total, "fragment") for _ in range(w.pick(1, 1, 1, 2))]
    for result in results:
        w.emit(w.pick(f"T.clear({result})", f"T.clear({result})", f"T.fill({result}, bx + 1)"))
    forms = (f"({w.trips - 1} - k) * {depth}", f"k * {depth} + 8", f"k * {depth // 2}", f"(k + bx) * {depth}", "0")
    along = w.pick(*[f"k * {depth}"] * 10, *forms)

    def product(result, fetches=(0, 1)):
        if 0 in fetches:
            w.fetch(a, shapes[0], (origin[0], along), (extents[0], w.pick(inner, inner, inner, 400)), flips[0])
        if 1 in fetches:
            w.fetch(b, shapes[1], (along, origin[1]), (w.pick(inner, inner, inner, 400), extents[1]), flips[1])
        clear = w.pick(*[""] * 12, ", clear_accum=k == 1", ", clear_accum=True")
        w.emit(f"T.gemm({a}, {b}, {result}, transpose_A={flips[0]}, transpose_B={flips[1]}{clear})")

    looks_back = w.chance(0.15)
    if looks_back:
        w.emit(f"T.fill({a}, 1)", f"T.fill({b}, 2)")
    with w.steps():
        if w.chance(0.1):
            with w.nested(f"if {w.pick('k % 2 == 0', 'k >= bx', f'{w.matrix((8,), w.total)}[k] > 0')}"):
                product(results[0])
        else:
            product(results[0], w.pick((0,), (1,), (0, 1)) if looks_back else (0, 1))
        if len(results) > 1 or w.chance(0.15):
            product(results[-1], (0, 1) if w.lines[-1].startswith(" " * 16) else w.pick((0,), (1,), (0, 1)))
        if w.chance(0.1):
            w.each(shape, f"{results[0]}[i, j] = {w.pick('-', 'k + ')}{results[0]}[i, j]")
        if looks_back and w.chance(0.5):
            w.fetch(a, shapes[0], (origin[0], along), (extents[0], inner), flips[0])
    if looks_back and w.chance(0.5):
        w.each(shape, f"{results[0]}[i, j] += {a}[0, {w.pick('1', 'i % 16')}]")
    if w.chance(0.15):
        largest = w.tile((w.rows,), w.total, "fragment")
        w.emit(f"T.reduce_max({results[0]}, {largest}, dim=1)")
        w.each(shape, f"{results[0]}[i, j] -= {largest}[i]")
    for result in results:
        w.write(result, shape, origin, extents)


def _chain(w):
    """Scores from one product, masked and reduced, feed a second, as in attention."""
    w.dtype, w.total = w.pick("float16", "float16", "bfloat16"), "float32"
    width, depth = w.pick(32, 64, 16, 64), w.pick(16, 32, 64)
    shape, square = (w.rows, w.columns), (w.rows, width)
    extents, length = (w.span(w.rows, w.grid[0]), w.columns * w.grid[1]), w.pick(*[w.span(width, w.trips)] * 4, "n")
    origin = f"bx * {w.rows}", f"by * {w.columns}"
    q, keys, values = w.tile((w.rows, depth)), w.tile((width, depth)), w.tile((width, w.columns))
    scores, result = (w.tile(x, "float32", "fragment") for x in (square, shape))
    weights = w.tile(square, space=w.pick("fragment", "fragment", "shared"))
    top, old, sign, count = (w.tile((w.rows,), "float32", "fragment") for _ in range(4))
    w.emit(f"T.copy({w.matrix((extents[0], depth))}[{origin[0]}, 0], {q})")
    if w.chance(0.2):
        w.each((w.rows, depth), f"{q}[i, j] = -{q}[i, j]")
    w.emit(f"T.clear({result})", f"T.fill({top}, -1000000)", f"T.clear({count})", f"T.clear({scores})")
    row, column = f"{origin[0]} + i", f"k * {width} + j"
    tests = [f"{row} >= {column}", f"{column} < {length}", f"{row} - {column} < 40", f"{column} != {row}", "k > bx"]
    first, second = w.pick(*tests), w.pick(*tests)
    kept = w.pick(first, first, f"not {first}", f"{first} and {second}", f"{first} or {second}")
    score, mask = f"{scores}[i, j]", w.pick("before", "before", "after", "branch", "none", "carried")

    def fetch_values():
        w.fetch(values, (width, w.columns), (f"k * {width}", origin[1]), (length, extents[1]))

    with w.steps():
        w.fetch(keys, (width, depth), (f"k * {width}", "0"), (length, depth))
        if early := w.chance(0.3):
            fetch_values()
        if mask == "before":
            w.each(square, f"{score} = T.if_then_else({kept}, {w.pick('0, -9999', '-77, 0', '0, i')})")
        clear = mask not in ("before", "carried")
        w.emit(f"T.gemm({q}, {keys}, {scores}, transpose_B=True, clear_accum={clear})")
        if mask == "after":
            w.each(square, f"{score} = T.if_then_else({kept}, {w.pick(score, f'{score} * 2')}, -9999)")
        elif mask == "branch":
            w.each(square, f"if {kept}:", f"    {score} = -9999")
        w.emit(f"T.copy({top}, {old})", f"T.reduce_max({scores}, {top}, dim=1, clear=False)")
        w.emit(f"for i in T.Parallel({w.rows}):", f"    {sign}[i] = T.if_then_else({top}[i] > {old}[i], -1, 1)")
        small = f'T.cast({score} - {top}[i], "int32") % 7'
        if w.chance(0.6):
            w.each(square, f"{score} = {small}")
            w.emit(f"T.reduce_sum({scores}, {count}, dim=1, clear=False)", f"T.copy({scores}, {weights})")
        else:
            w.each(square, f"{weights}[i, j] = {small}")
        rescale = w.pick("before", "before", "after", "never")
        if rescale == "before":
            w.each(shape, f"{result}[i, j] *= {sign}[i]")
        if not early:
            fetch_values()
        w.emit(f"T.gemm({weights}, {values}, {result})")
        if rescale == "after":
            w.each(shape, f"{result}[i, j] *= {sign}[i]")
        if w.chance(0.15):
            w.emit(f"for i in T.Parallel({w.rows}):", f"    {w.pick(sign, count)}[i] += k")
    w.each(shape, f"{result}[i, j] += {count}[i] + {w.pick(f'{top}[i]', f'{scores}[i, 3]')}")
    w.write(result, shape, origin, extents)
