"""Random programs that carry reductions and tiles round loops, in several passes, and sums of products by hand.

Triton moves reductions out of loops, and makes matrix products of sums. Every sum here is of whole numbers and stays
below 2**24, so it is exact in any order.
"""

from contextlib import contextmanager

from tests.fuzz.writer import Writer

STEPS = 4
TILES = ((16, 256), (16, 256), (4, 512), (8, 128), (32, 64), (1, 1024), (64, 32), (2, 256), (12, 200), (128, 16))


def program(random):
    w = Writer(random)
    w.threads, w.grid = w.pick(128, 128, 128, 64, 32, 256), w.pick((1, 1), (2, 1))
    w.pick(_passes, _passes, _passes, _carried_tile, _sum_of_products, _through_a_view)(w)
    options = w.pick({}, {}, {}, {"access": "pointers"}, {"schedule": "literal"}, {"num_warps": 4})
    return w.source(options | w.pick({}, {}, {"target": "sm_80"}))


def _each(w, shape, *lines):
    w.emit(f"for {', '.join('ijl'[: len(shape)])} in T.Parallel({', '.join(map(str, shape))}):")
    w.emit(*(f"    {line}" for line in lines))


def _small(text):
    return f"T.max(T.min({text}, 60), -60)"


def _dense(w, shape, dtype):
    w.params.append(f'{(name := w.name("X"))}: T.Tensor({shape}, "{dtype}")')
    return name


@contextmanager
def _steps(w, kinds=("for", "for", "for", "for", "for", "nested", "count", "flag")):
    """A loop of at most `STEPS` steps, which may have none. It gives the name of the step."""
    k, kind, data = w.name("k"), w.pick(*kinds), _dense(w, (8,), "int32")
    trips = w.pick(STEPS, STEPS, STEPS, 3, "step", "step + block", "block", f"{data}[block] % {STEPS + 1}")
    if kind == "for":
        heads = [*[f"T.serial({trips})"] * 3, f"T.Pipelined({trips}, num_stages={w.pick(2, 3)})", f"range(1, {trips})"]
        with w.nested(f"for {k} in {w.pick(*heads)}"):
            yield k
    elif kind == "nested":
        with w.nested(f"for {k}a in T.serial(2)"), w.nested(f"for {k}b in T.serial({w.pick(2, 'step', 'block + 1')})"):
            w.emit(f"{k} = {k}a * 2 + {k}b")
            yield k
    else:
        going = w.name("going")
        w.emit(f'{k} = T.alloc_var("int32", init=0)')
        more = f"{k} < {STEPS} and {data}[{k}] % 4 != 0"
        if kind == "flag":
            w.emit(f'{going} = T.alloc_var("bool")', f"{going} = {w.pick('True', 'True', 'step > block')}")
        with w.nested(f"while {going if kind == 'flag' else w.pick(f'{k} < {trips}', more)}"):
            yield k
            w.emit(f"{k} += 1", *[f"{going} = {more}"] * (kind == "flag"))


def _passes(w):
    """Each pass reduces the same rows, and may use what the passes before it found."""
    shape, dtype, dim = w.pick(*TILES), w.pick(*["float32"] * 6, "int32"), w.pick(*[1] * 7, 0)
    source = _dense(w, (STEPS, *shape), w.pick(*[dtype] * 5, "float16" if dtype == "float32" else "int8"))
    tile, kept = w.allocate(shape, dtype, "fragment").name, (shape[1 - dim],)
    along, known = "ij"[1 - dim], []
    for _ in range(w.pick(1, 1, 2, 3)):
        states = [w.allocate(kept, dtype, "fragment") for _ in range(w.pick(1, 1, 1, 2))]
        for state in states:
            first = w.pick(0, 0, 1, -1000, 7, f"{source}[0, 0, 0]", "i", *(_small(f"{name}[i]") for name in known))
            _each(w, kept, f"{state.name}[i] = {first}")
        with _steps(w) as k:
            earlier = [f"{name}[{along}]" for name in (*known, *known)]
            element = f'T.cast({source}[{k}, i, j], "{dtype}")'
            forms = [f"T.abs({element})", f"{element} * 2 - {k}", f"T.if_then_else(j < step * 50, {element}, 0)"]
            forms += [f"{element} - {_small(other)}" for other in earlier] * 2
            if w.chance(0.7):
                w.emit(f"T.copy({source}[{k}, :, :], {tile})")
            else:
                _each(w, shape, f"{tile}[i, j] = {w.pick(*forms)}")
            exact = [_update(w, tile, state, dim, k) for state in states]
            if known and w.chance(0.3):
                output = w.tensor("Y", (STEPS, *shape), dtype)
                _each(w, shape, f"{output.at([k, 'i', 'j'])} = {tile}[i, j] + {w.pick(*known)}[{along}]")
        known += [state.name for state, is_exact in zip(states, exact, strict=True) if is_exact]
        for state in states:
            if w.chance(0.85):
                w.show(state)
    w.show(states[0])


def _update(w, tile, state, dim, k):
    """Takes one step's reduction into `state`. Returns whether the state stays a whole number."""
    kind, own = w.pick("sum", "sum", "sum", "max", "max", "min", "absmax"), f"{state.name}[i]"
    store = f"T.copy({state.name}, {{}})"
    when, form = w.pick("before", "after", *["never"] * 4), None
    if when == "before":
        w.emit(store.format(w.tensor("Y", (STEPS, *state.shape), state.dtype).at([k, ":"])))
    if w.chance(0.35):
        w.emit(f"T.reduce_{kind}({tile}, {state.name}, dim={dim}, clear={w.chance(0.15)})")
    else:
        part = w.allocate(state.shape, state.dtype, "fragment").name
        w.emit(f"T.reduce_{kind}({tile}, {part}, dim={dim})")
        forms = ["{a} + {b}", "{b} + {a}", "{a} - {b}", "{b} - {a}", "T.max({a}, {b})", "T.min({a}, {b})", "T.abs({b})"]
        forms += ["{a} * 2 + {b}", "{a} + {b} * 2", "{b}", "-{b}", "{b} + {k}", "{a} + {b} if {k} != 1 else {a}"]
        form = w.pick(*forms, *["{a} * {b}", "{a} * 0.5 + {b}"] * 2 * (state.dtype == "float32"))
        line = f"{own} = {form.format(a=own, b=f'{part}[i]', k=k)}"
        if w.chance(0.1):
            with w.nested(f"if {w.pick(f'{k} % 2 == 0', f'{k} >= block')}"):
                _each(w, state.shape, line)
        else:
            _each(w, state.shape, line)
    if when == "after":
        w.emit(store.format(w.tensor("Y", (STEPS, *state.shape), state.dtype).at([k, ":"])))
    return form != "{a} * 0.5 + {b}"


def _carried_tile(w):
    shape, dtype = w.pick((16, 64), (32, 32), (8, 128), (4, 16), (24, 40)), w.pick("float32", "float32", "int32")
    source = _dense(w, (STEPS, *shape), w.pick(dtype, "int8"))
    total, other = (w.allocate(shape, dtype, w.pick("fragment", "fragment", "shared")) for _ in range(2))
    a, b, top = total.name, other.name, w.allocate(shape[:1], dtype, "fragment").name
    w.emit(w.pick(f"T.clear({a})", f"T.copy({source}[1, :, :], {a})"), f"T.fill({b}, 2)", f"T.clear({top})")
    with _steps(w, ("count", "flag", "flag")) as k:
        element = f"{source}[{k}, i, j]"
        for _ in range(w.pick(1, 1, 2, 3)):
            lines = [[f"{a}[i, j] += {element}"], [f"{a}[i, j] = T.max({a}[i, j], {element}) - {top}[i]"]]
            lines += [[f"old = {a}[i, j]", f"{a}[i, j] = {b}[i, j] + {element}", f"{b}[i, j] = old"]]
            lines += [[f"if {element} > {k}:", f"    {b}[i, j] -= {a}[i, j]"]]
            if w.chance(0.25):
                w.emit(f"T.reduce_max({w.pick(a, b)}, {top}, dim=1, clear={w.chance(0.5)})")
            elif w.chance(0.2):
                with _steps(w) as inner:
                    _each(w, shape, f"{a}[i, j] += {source}[{inner}, i, j]")
            else:
                _each(w, shape, *w.pick(lines[0], *lines))
    w.show(total)
    if w.chance(0.5):
        w.show(other)


def _through_a_view(w):
    """A tile that was loaded by columns, and then given another shape, lies oddly across the lanes of a warp."""
    shape = rows, columns = w.pick(16, 16, 8, 4, 32, 64), w.pick(2, 2, 4, 8, 16)
    source, tile = _dense(w, (columns, rows), w.pick("float32", "int8", "int64")), w.allocate(shape, "float32")
    _each(w, shape, f"{tile.name}[i, j] = {source}[j, i]")
    first, dim = w.pick(2, 4, 8), w.pick(0, 1, 1)
    viewed = first, rows * columns // first
    w.emit(f"view = T.reshape({tile.name}, {viewed})")
    if w.chance(0.25):
        result = w.allocate(viewed, "float32", "fragment")
        w.emit(f"T.copy(view, {result.name})", f"T.cumsum({result.name}, dim={dim}, reverse={w.chance(0.3)})")
    else:
        result = w.allocate((viewed[1 - dim],), "float32", "fragment")
        w.emit(f"T.reduce_{w.pick('sum', 'max')}(view, {result.name}, dim={dim})")
    w.show(result)


def _sum_of_products(w):
    """One factor has more digits than tf32 keeps."""
    extents = dict(zip("ijl", w.pick((32, 32, 32), (16, 16, 16), (16, 32, 16), (32, 16, 8), (16, 16, 64)), strict=True))
    dtype, axes = w.pick("float32", "float32", "float32", "int32", "float64"), w.pick(*["ijl"] * 6, "ilj", "jil")
    summed = w.pick("j", "j", "j", "i", "l")
    factors = []
    for used, value in ((w.pick(*["ij"] * 4, "ji"), "{} * 211 + 1"), (w.pick(*["jl"] * 6, "lj", "il"), "{} % 9 - 4")):
        shape = tuple(extents[axis] for axis in used)
        factor, source = w.allocate(shape, dtype), _dense(w, shape, "int32")
        _each(w, shape, f"{factor.name}[i, j] = {value.format(f'{source}[i, j]')}")
        factors.append(f"{factor.name}[{', '.join(used)}]")
    rest = [axis for axis in axes if axis != summed]
    result = w.allocate([extents[axis] for axis in rest], dtype, "fragment")
    term, own = " * ".join(factors[:: w.pick(1, 1, 1, -1)]), result.at(rest)
    every = f"for {', '.join(axes)} in T.Parallel({', '.join(str(extents[axis]) for axis in axes)}):"
    form = w.pick("reduce", "reduce", "reduce", "again", "parallel", "serial")
    w.emit(f"T.fill({result.name}, 3)")
    if form == "parallel":
        w.emit(every, f"    {own} += {term}")
    elif form == "serial":
        w.emit(f"for {', '.join(rest)} in T.Parallel({result.shape[0]}, {result.shape[1]}):")
        w.emit(f"    for {summed} in T.serial({extents[summed]}):", f"        {own} += {term}")
    else:
        terms = w.allocate([extents[axis] for axis in axes], dtype, "fragment")
        with w.nested(f"for k in T.serial({'step' if form == 'again' else 1})"):
            w.emit(every, f"    {terms.at(axes)} = {term}")
            w.emit(f"T.reduce_sum({terms.name}, {result.name}, dim={axes.index(summed)}, clear={w.chance(0.6)})")
    w.show(result)
