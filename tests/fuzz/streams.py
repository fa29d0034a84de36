"""Random programs that memory bounds: masked elementwise loops, staged rows, totals over steps, and long scans.

Every value is a whole number below 2**24, so sums are exact in any order.
"""

from tests.fuzz.writer import Writer

STEPS = 6
TILES = ((1, 2048), (2, 512), (64, 64), (32, 128), (16, 40), (4, 4), (1, 96), (8, 256), (128, 8))


def program(random):
    w = Writer(random)
    w.threads, w.grid = w.pick(32, 64, 128, 128, 256, 512, 1024), w.pick((1, 1), (2, 1))
    w.pick(_elementwise, _elementwise, _steps, _steps, _steps, _scan)(w)
    return w.source(w.pick({}, {"target": "sm_90"}))


def _dense(w, shape, dtype):
    extents = " ".join(f"{extent}," for extent in shape)
    w.params.append(f'{(name := w.name("X"))}: T.Tensor(({extents}), "{dtype}")')
    return name


def _each(w, shape, *lines):
    w.emit(f"for i, j in T.Parallel({shape[0]}, {shape[1]}):", *(f"    {line}" for line in lines))


def _elementwise(w):
    """Its edges and masks fall inside runs of neighbours, and it reads back what it has written."""
    shape, dtype = w.pick((1, 8), (1, 32), (4, 16), (2, 512), (8, 256)), w.pick("float32", "float16", "int16", "int64")
    width = w.pick("n", "m", 1000, 1021, 1024)
    w.threads, w.grid = w.pick(32, 64, 128), (f"T.ceildiv({width}, {shape[1]})", w.pick(1, 2))
    extents = shape[0] * w.grid[1], width
    x, y, z = (_dense(w, extents, dtype) for _ in range(3))
    w.emit(f"limit = {_dense(w, (4,), 'int32')}[by] * 9")
    own = f"[by * {shape[0]} + i, column]"
    other = f"[by * {shape[0]} + i, column + {w.pick(0, 0, 0, 1, 8, -4)}]"
    masks = ["column < limit", "column + i >= step * 3", f"{x}{own} > 3", "j % 2 == 0", f"column < {width} - 3"]
    lines = [f"{y}{own} = {x}{other} + {w.pick(1, y + own)}", f"{z}{own} += {y}{own}", f"{y}{own} = {z}{own} - 1"]
    lines = lines[: w.pick(1, 2, 3)]
    if w.chance(0.6):
        first = w.random.randrange(len(lines))
        lines[first:] = [f"if {w.pick(*masks)}:", *(f"    {line}" for line in lines[first:])]
    _each(w, shape, f"column = bx * {shape[1]} + j", *lines)


def _steps(w):
    shape, dtype, dim = w.pick(*TILES), w.pick("float32", "float32", "int32"), w.pick(0, 1)
    stored = w.pick(dtype, "float16" if dtype == "float32" else "int8")
    source = _dense(w, (STEPS, shape[0], shape[1] + w.pick(0, 0, 0, 8, 1, -4)), stored)
    scales, kept = _dense(w, (STEPS,), "int32"), (shape[1 - dim],)
    staged, tile = w.allocate(shape, stored, "shared").name, w.allocate(shape, dtype, "fragment").name
    total, part = (w.allocate(kept, dtype, "fragment") for _ in range(2))
    kind, step = w.pick("sum", "sum", "max", "min"), w.pick("k", "k", f"{scales}[k] % {STEPS}")
    w.emit(f"T.fill({total.name}, 2)", f"T.fill({part.name}, 1)", f"T.fill({staged}, 5)")
    with w.nested(f"for k in T.serial({w.pick(STEPS, STEPS, 'step + block * 3', f'{scales}[block] % {STEPS + 1}')})"):
        w.emit(f"T.copy({source}[{step}, 0, 0], {staged})", f"scale = {scales}[k] % 3")
        element = f"{staged}[{w.pick('i, j', 'i, j', f'i, {shape[1] - 1} - j')}]"
        _each(w, shape, f'{tile}[i, j] = T.cast({element}, "int32") % 16 * scale')
        if w.chance(0.3):
            w.emit(f"T.reduce_{kind}({tile}, {total.name}, dim={dim}, clear=False)")
        else:
            own, new = f"{total.name}[i]", f"{part.name}[i]"
            value = f"{own} + {new}" if kind == "sum" or w.chance(0.2) else f"T.{kind}({own}, {new})"
            w.emit(f"T.reduce_{kind}({tile}, {part.name}, dim={dim})")
            w.emit(f"for i in T.Parallel({kept[0]}):", f"    {own} = {value}")
        if w.chance(0.4):
            result = w.allocate(shape, dtype, "shared").name
            used = f"{w.pick(total, part).name}[{'ij'[1 - dim]}]"
            _each(w, shape, f"{result}[i, j] = {tile}[i, j] + {w.pick(used, 'k')}")
            w.emit(f"T.copy({result}, {w.tensor('Y', (STEPS, *shape), dtype).at(['k', ':', ':'])})")
    w.show(total)
    if w.chance(0.2):
        w.show(part)
    if w.chance(0.2):
        w.emit(f"T.copy({staged}, {w.tensor('Y', shape, stored).at([':', ':'])})")


def _scan(w):
    shape, dtype = w.pick((1, 1024), (2, 384), (3, 128), (40, 128), (2, 200)), w.pick("float32", "int32")
    source, target = (w.allocate(shape, dtype, w.pick("shared", "shared", "fragment")) for _ in range(2))
    target = w.pick(source, target)
    w.emit(f"T.copy({_dense(w, shape, dtype)}, {source.name})")
    scan = w.pick("cumsum", "cumsum", "cummax")
    w.emit(f"T.{scan}({source.name}, {target.name}, dim={w.pick(1, 1, 1, 0)}, reverse={w.chance(0.3)})")
    w.show(target)
